"""Metrics, calibration, the out-of-distribution check and the report. Nothing here imports JAX."""
