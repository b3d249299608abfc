"""Writes and reads what a run leaves on disk.

Read `model_info`, `model_folder` and `card` for a model, and then `results`, `split_file` and `estimates_file` for a
run. `onnx_file` reads an export. `feature_cache` is shared between runs. `migrations` and `run_migrations` read the
formats of earlier releases.
"""
