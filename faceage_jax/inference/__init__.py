"""Uses a trained model.

For photos and videos, read `estimator`, `answers`, `age_fields`, `age_check` and `jax_backend` in that order. For
prepared data sets, read `batched` and then `frozen`. `export` is independent of both groups.
"""
