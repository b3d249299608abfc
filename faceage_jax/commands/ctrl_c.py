"""Ctrl-C ends the command's process with status 130, whatever it is doing.

Python's one KeyboardInterrupt is not enough. It is dropped where it lands in a finaliser or in JAX's garbage-collection
hook, it aborts the process if it lands in an extension's import, and it never comes while XLA waits for another host.
"""

import _thread
import contextlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

STATUS = 130
_PATIENCE_SECONDS = 60  # For a checkpoint in flight.
_FLUSH_SECONDS = 5  # Whoever reads the output may have stopped reading.
_ECHO_SECONDS = 1  # A launcher may pass on the signal that the terminal has already sent.

pressed = threading.Event()
_working = threading.Event()
_leaving = threading.Lock()


def listen() -> None:
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # As in a shell's background job.
        return
    ours, pythons = socket.socketpair()  # Python writes each signal's number here, even while it is busy in C.
    pythons.setblocking(False)
    signal.signal(signal.SIGINT, _unwind)
    signal.set_wakeup_fd(pythons.fileno(), warn_on_full_buffer=False)
    threading.Thread(target=_watch, args=(ours, pythons), daemon=True).start()


@contextlib.contextmanager
def tidily() -> Iterator[None]:
    """Around work that has things to finish or remove. Elsewhere Ctrl-C ends the process on the spot."""
    _working.set()
    try:
        yield
    finally:
        _working.clear()


def leave() -> NoReturn:
    """Without the interpreter's shutdown, which crashes a compilation that is still running."""
    _working.clear()
    with _leaving:
        last_words = threading.Thread(target=_say_so, daemon=True)
        last_words.start()
        last_words.join(_FLUSH_SECONDS)
        os._exit(STATUS)


def _say_so() -> None:
    with contextlib.suppress(OSError, ValueError):
        os.write(2, b"faceage: interrupted.\n")
        sys.stdout.flush()


def _unwind(_: int, frame: FrameType | None) -> None:
    pressed.set()
    importing = any("importlib._bootstrap" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    if _working.is_set() and not importing and not error:
        raise KeyboardInterrupt


def _watch(signals: socket.socket, _kept_open: socket.socket) -> None:
    """Repeats the interrupt until the work has unwound. A second Ctrl-C does not wait for that."""
    while signals.recv(1)[0] != signal.SIGINT:
        pass
    started = time.monotonic()
    signals.setblocking(False)
    while _working.is_set() and (waited := time.monotonic() - started) < _PATIENCE_SECONDS:
        _thread.interrupt_main()
        time.sleep(0.1)
        with contextlib.suppress(BlockingIOError):
            if signals.recv(4096).count(signal.SIGINT) > 1 and waited > _ECHO_SECONDS:  # One is the repeat above.
                break
    leave()
