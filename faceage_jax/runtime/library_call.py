"""The wrapper around every public function. It explains failures of the environment, and keeps libraries quiet."""

import contextlib
import logging
import re
from collections.abc import Iterator

from faceage_jax import errors
from faceage_jax.errors import Unavailable, UserError, first_line

_NOT_ON_WINDOWS = ("fcntl", "array_record", "grain", "tensorflow_datasets")
# XLA's failures have no types of their own. They arrive as JaxRuntimeError or ValueError, with a status in the text.
_LOST_HOST = re.compile(
    r"[A-Z_]+: .*(Gloo|CoordinationService|GetKeyValue|NCCL.*(remote process|Connection (closed|reset)))", re.DOTALL
)
_OUT_OF_MEMORY = re.compile(r"([A-Z_]+: .*)?RESOURCE_EXHAUSTED: |[A-Z_]+: .*Out of memory", re.DOTALL)


@contextlib.contextmanager
def library_call() -> Iterator[None]:
    """Turns a failure of the environment into a `UserError`, and leaves the caller's logging as it was."""
    with errors.unlogged("absl"), errors.unlogged("gcsfs"), _root_logger_kept():
        try:
            yield
        except Exception as error:
            if errors.is_from_user_code(error) or not (explained := _explained(error)):
                raise
            raise explained from error


@errors.shared
@contextlib.contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Stops absl from configuring a root logger that has no handler."""
    with contextlib.ExitStack() as undo:
        if not logging.root.handlers and logging.lastResort:
            undo.callback(logging.root.removeHandler, logging.lastResort)
            logging.root.addHandler(logging.lastResort)
        yield


def _explained(error: Exception) -> UserError | None:
    if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
        return UserError.of_storage(error)
    if isinstance(error, ModuleNotFoundError) and (name := (error.name or "").partition(".")[0]) in _NOT_ON_WINDOWS:
        return UserError(
            f"Preparing, training and scoring need {name}, which this Python lacks. Run them on Linux, or under "
            "WSL on Windows. `predict` and `export` work without it."
        )
    status = str(error) if isinstance(error, RuntimeError | ValueError) else ""
    if _OUT_OF_MEMORY.match(status):
        return UserError(
            f"The device ran out of memory ({first_line(error)}). Check that no other program is using it. "
            "For training, run `faceage plan` with the same --config. It names settings that fit, such as "
            "--config.runtime.remat=true or a higher --config.runtime.accumulate."
        )
    if _LOST_HOST.match(status):
        return Unavailable(
            f"Another host has stopped or cannot be reached ({first_line(error).rpartition(': ')[2]}). "
            "Run the same command on every host to resume from the newest checkpoint."
        )
    return None
