"""The `faceage` command. It imports a command's code only to run it, and turns how that ends into a status."""

import importlib
import io
import logging
import os
import sys
import threading
import traceback
from collections.abc import Sequence

from faceage_jax import allocator, user_code
from faceage_jax.commands import flags
from faceage_jax.errors import UserError

_EXIT_PATIENCE_SECONDS = 20


def run(argv: Sequence[str]) -> int:
    """Runs a command, and returns its exit status."""
    args = flags.parse(argv)
    _log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names need not be valid text.
    try:
        if getattr(args, "parts", None):
            user_code.run_file(args.parts)
        return importlib.import_module(f"faceage_jax.commands.{args.command}").run(args)
    except UserError as error:
        print(f"faceage: {error}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print(f"faceage: {UserError.of_storage(error)}", file=sys.stderr)
        return UserError.exit_status
    except KeyboardInterrupt:
        print("faceage: interrupted.", file=sys.stderr)
        return 130


def main(argv: Sequence[str] | None = None) -> None:
    allocator.keep_freed_memory()
    sys.unraisablehook = _unless_loop_closed
    try:
        status = run(sys.argv[1:] if argv is None else argv)
    except Exception:
        traceback.print_exc()
        status = 1
    if status and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        # An orderly exit waits for the other hosts, which may not know of this failure.
        sys.stderr.flush()
        watchdog = threading.Timer(0 if status in (1, 130) else _EXIT_PATIENCE_SECONDS, os._exit, [status])
        watchdog.daemon = True
        watchdog.start()
    sys.exit(status)


def _unless_loop_closed(unraisable: "sys.UnraisableHookArgs") -> None:
    """When Orbax gives up on a checkpoint, each transfer still in flight would print a traceback."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _log_to_stderr() -> None:
    logger = logging.getLogger("faceage_jax")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
