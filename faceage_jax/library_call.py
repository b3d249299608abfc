"""What every public function promises its caller."""

import contextlib
import logging
import re
from collections.abc import Iterator

from faceage_jax.errors import Unavailable, UserError, first_line, unlogged

_NOISY = ("absl", "asyncio", "gcsfs")  # TFDS and Orbax log to the first two.
_NOT_ON_WINDOWS = ("fcntl", "array_record", "grain", "tensorflow_datasets")
# JAX has one error type for all that goes wrong in XLA, and at times raises ValueError in its place.
_LOST_HOST = re.compile(
    r"[A-Z_]+: .*(Gloo|CoordinationService|GetKeyValue|NCCL.*(remote process|Connection (closed|reset)))", re.DOTALL
)
_OUT_OF_MEMORY = re.compile(r"([A-Z_]+: .*)?RESOURCE_EXHAUSTED: |[A-Z_]+: .*Out of memory", re.DOTALL)


@contextlib.contextmanager
def library_call() -> Iterator[None]:
    """A failure of the surroundings is a `UserError`, and the caller's logging ends as it began."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(unlogged(*_NOISY))
        if not logging.root.handlers and logging.lastResort:  # Or absl would configure the root logger.
            undo.callback(logging.root.removeHandler, logging.lastResort)
            logging.root.addHandler(logging.lastResort)
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise UserError.of_storage(error) from error
        except ModuleNotFoundError as error:
            if (name := (error.name or "").partition(".")[0]) not in _NOT_ON_WINDOWS:
                raise
            raise UserError(
                f"Preparing, training and scoring need {name}, which this Python lacks. Run them on Linux, or under "
                "WSL on Windows. `predict` and `export` work without it."
            ) from error
        except (RuntimeError, ValueError) as error:
            if _OUT_OF_MEMORY.match(str(error)):
                raise UserError(
                    f"The device ran out of memory ({first_line(error)}). Check that no other program is using it. "
                    "For training, run `faceage plan` with the same --config. It names settings that fit, such as "
                    "--config.runtime.remat=true or a higher --config.runtime.accumulate."
                ) from error
            if not _LOST_HOST.match(str(error)):
                raise
            raise Unavailable(
                f"Another host has stopped or is out of reach ({first_line(error).rpartition(': ')[2]}). "
                "The same command, on every host, resumes from the newest checkpoint."
            ) from error
