"""Estimates age from face photos, in JAX.

To follow a training run, read `api` and then `experiments`. To follow a prediction, read `inference.estimator`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from faceage_jax.errors import UserError
from faceage_jax.runtime.library_call import library_call as _library_call

if TYPE_CHECKING:
    from faceage_jax.ages import AgeScale
    from faceage_jax.api import Run, audit, calibrate, evaluate, plan, train
    from faceage_jax.data_prep.prepare import prepare
    from faceage_jax.distribution import Estimate
    from faceage_jax.experiments.comparing.compare import compare
    from faceage_jax.experiments.running.label_audit import Audit
    from faceage_jax.inference.answers import AgeCheck, Face, Skipped, Track
    from faceage_jax.inference.estimator import AgeEstimator
    from faceage_jax.models.interface import Backbone, BackboneSpec, Compute, Features, Head, HeadSpec, Link
    from faceage_jax.models.registry import register

__version__ = "0.2.0"
__all__ = [
    "AgeCheck", "AgeEstimator", "AgeScale", "Audit", "Backbone", "BackboneSpec", "Compute", "Estimate", "Face",
    "Features", "Head", "HeadSpec", "Link", "Run", "Skipped", "Track", "UserError",
    "audit", "calibrate", "compare", "evaluate", "plan", "prepare", "register", "train",
]  # fmt: skip
_HOMES = {
    "ages": ("AgeScale",),
    "api": ("Run", "audit", "calibrate", "evaluate", "plan", "train"),
    "data_prep.prepare": ("prepare",),
    "experiments.comparing.compare": ("compare",),
    "experiments.running.label_audit": ("Audit",),
    "inference.answers": ("AgeCheck", "Face", "Skipped", "Track"),
    "inference.estimator": ("AgeEstimator",),
    "models.interface": ("Backbone", "BackboneSpec", "Compute", "Estimate", "Features", "Head", "HeadSpec", "Link"),
    "models.registry": ("register",),
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `faceage --help` does not wait for JAX.
    for module, names in _HOMES.items():
        if name in names:
            with _library_call():  # Importing Grain would configure the root logger.
                return getattr(importlib.import_module(f"faceage_jax.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
