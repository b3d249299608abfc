"""Uses a trained model.

For photos and videos, read `estimator`, `answers`, `age_fields`, `age_check` and then `jax_backend` or
`onnx_backend`. For prepared data sets, read `batched` and then `frozen`. For exports, read `export` and `onnx_graph`.
"""
