"""Moved to step_cost."""

from faceage_jax.experiments.step_cost import warn_of_days as warn_of_days
