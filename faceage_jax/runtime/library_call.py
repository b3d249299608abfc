"""Wraps every public function, so that a failure of the environment is explained and libraries stay quiet.

An error that the user's own code raises, such as a callback or a config file, is passed on unchanged.
"""

import collections
import contextlib
import functools
import logging
import re
import runpy
import threading
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

from faceage_jax.errors import Unavailable, UserError, first_line

_FROM_USER_CODE = "This error was raised by your own code, which faceage-jax called."
_NOT_ON_WINDOWS = ("fcntl", "array_record", "grain", "tensorflow_datasets")
# XLA's failures have no types of their own. They arrive as JaxRuntimeError or ValueError, with a status in the text.
_LOST_HOST = re.compile(
    r"[A-Z_]+: .*(Gloo|CoordinationService|GetKeyValue|NCCL.*(remote process|Connection (closed|reset)))", re.DOTALL
)
_OUT_OF_MEMORY = re.compile(r"([A-Z_]+: .*)?RESOURCE_EXHAUSTED: |[A-Z_]+: .*Out of memory", re.DOTALL)

Change = Callable[..., contextlib.AbstractContextManager[object]]


@contextlib.contextmanager
def library_call() -> Iterator[None]:
    """Turns a failure of the environment into a `UserError`, and leaves the caller's logging as it was."""
    with unlogged("absl"), unlogged("gcsfs"), _root_logger_kept():
        try:
            yield
        except Exception as error:
            if _FROM_USER_CODE in getattr(error, "__notes__", ()) or not (explained := _explained(error)):
                raise
            raise explained from error


@contextlib.contextmanager
def calling_user_code() -> Iterator[None]:
    """Marks the errors of the user's own code, so that they reach the user unchanged."""
    try:
        yield
    except Exception as error:
        error.add_note(_FROM_USER_CODE)
        raise


def run_user_file(path: str) -> dict[str, Any]:
    """Runs a config file or a parts file, and returns its global names."""
    if not Path(path).is_file():
        raise UserError(f"There is no file {path}. Name the Python file that registers the model's parts.")
    Path(path).read_bytes()  # A file that cannot be read is a storage error, and not an error in the user's code.
    with calling_user_code():
        return runpy.run_path(path)


def shared(change: Change) -> Change:
    """Lets overlapping calls share a temporary change to the process. The first makes it, and the last undoes it."""
    lock, users = threading.Lock(), collections.Counter[Hashable]()
    undo = collections.defaultdict[Hashable, contextlib.ExitStack](contextlib.ExitStack)

    @functools.wraps(change)
    @contextlib.contextmanager
    def use(*args: Hashable) -> Iterator[None]:
        with lock:
            if not users[args]:
                undo[args].enter_context(change(*args))
            users[args] += 1
        try:
            yield
        finally:
            with lock:
                users[args] -= 1
                if not users[args]:
                    undo[args].close()

    return use


@shared
@contextlib.contextmanager
def unlogged(name: str) -> Iterator[None]:
    """Silences a library that logs the errors that it also raises."""
    logger = logging.getLogger(name)
    with contextlib.ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        yield


@shared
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
