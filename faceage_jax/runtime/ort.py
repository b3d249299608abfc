"""Starts ONNX Runtime. The package imports it only through this module, which turns its telemetry off."""

import os
from types import ModuleType
from typing import Any

from faceage_jax.errors import UserError
from faceage_jax.runtime import parallel


def imported() -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise it reports to its maker, from the import on.
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise UserError("An .onnx file needs ONNX Runtime. Run: pip install onnxruntime") from error
    return onnxruntime


def session(model: str | bytes, threads: int | None = None, **settings: Any) -> Any:
    """Loads a file, or its content, for the CPU. `settings` are attributes of `SessionOptions`."""
    options = imported().SessionOptions()
    options.intra_op_num_threads = threads or parallel.core_count()  # The default counts cores that we may not use.
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Between runs, detection needs the cores.
    for name, value in settings.items():
        setattr(options, name, value)
    return imported().InferenceSession(model, options, ["CPUExecutionProvider"])
