"""Runs the `faceage` command. It imports only the chosen subcommand, runs it, and sets the exit status."""

import importlib
import io
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Sequence

from faceage_jax.commands import ctrl_c, flags
from faceage_jax.errors import Unavailable, UserError
from faceage_jax.runtime import allocator
from faceage_jax.runtime.library_call import library_call, run_user_file, unlogged

_EXIT_PATIENCE_SECONDS = 20
_LEAD_LEAVES_LAST_SECONDS = 3


def run(argv: Sequence[str]) -> int:
    """Runs a command, and returns its exit status."""
    args = flags.parse(argv)
    _log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names need not be valid text.
    try:
        with library_call(), unlogged("asyncio"):  # Orbax's tasks would log a failed save again.
            if getattr(args, "parts", None):
                run_user_file(args.parts)
            module = "train" if args.command in ("evaluate", "calibrate") else args.command
            return importlib.import_module(f"faceage_jax.commands.{module}").run(args)
    except UserError as error:
        if not ctrl_c.pressed.is_set():
            print(f"faceage: {error}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def main(argv: Sequence[str] | None = None) -> None:
    allocator.keep_freed_memory()
    sys.unraisablehook = _on_unraisable
    try:
        with ctrl_c.handled():
            status = run(sys.argv[1:] if argv is None else argv)
    except Exception:
        traceback.print_exc()
        status = 1
    if status and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        # An orderly exit waits for the other hosts, which may not know of this failure.
        sys.stderr.flush()
        watchdog = threading.Timer(0 if status == 1 else _EXIT_PATIENCE_SECONDS, os._exit, [status])
        watchdog.daemon = True
        watchdog.start()
        if status == Unavailable.exit_status:  # A host may be gone, and JAX would abort on finding that out.
            time.sleep(_LEAD_LEAVES_LAST_SECONDS if sys.modules["jax"].process_index() == 0 else 0)
            os._exit(status)
    sys.exit(status)


def _on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    if unraisable.exc_type is KeyboardInterrupt:  # Python would drop it and go on.
        ctrl_c.leave()
    # After a failed save, each of Orbax's unfinished transfers would print a traceback.
    if str(unraisable.exc_value) != "Event loop is closed" and not ctrl_c.pressed.is_set():
        sys.__unraisablehook__(unraisable)


def _log_to_stderr() -> None:
    logger = logging.getLogger("faceage_jax")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
