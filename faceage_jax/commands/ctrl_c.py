"""Makes sure that Ctrl-C always ends a command with status 130, which KeyboardInterrupt alone does not.

Python drops a KeyboardInterrupt that is raised in a finaliser or in JAX's garbage-collection hook, and an extension
module aborts if one is raised while it is imported. None is raised at all while XLA waits for another host.
"""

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

from faceage_jax.distributed import interrupts

STATUS = 130
_FLUSH_SECONDS = 5  # The reader of the output may have stopped reading.

pressed = threading.Event()
_leaving = threading.Lock()


@contextlib.contextmanager
def handled() -> Iterator[None]:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A shell's background job ignores SIGINT.
        ours, pythons = socket.socketpair()  # Python writes each signal's number here, even while it is busy in C.
        pythons.setblocking(False)
        interrupts.DEFERRABLE_HANDLERS.append(_interrupt)
        signal.signal(signal.SIGINT, _interrupt)
        signal.set_wakeup_fd(pythons.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=_leave_on_second_press, args=(ours, pythons), daemon=True).start()
    try:
        yield
    except KeyboardInterrupt:
        pressed.set()
    finally:
        if pressed.is_set():  # A library may have turned the interrupt into an error of its own.
            leave()


def leave() -> NoReturn:
    """Exits without the interpreter's shutdown, which crashes a compilation that is still running."""
    _leaving.acquire()  # Only one thread prints the message.
    threading.Timer(_FLUSH_SECONDS, os._exit, [STATUS]).start()
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        os.write(2, b"faceage: interrupted.\n")
        sys.stdout.flush()
    os._exit(STATUS)


def _interrupt(_: int, frame: FrameType | None) -> None:
    if not pressed.is_set():  # A repeated signal must not interrupt the clean-up.
        pressed.set()
        if any("importlib._bootstrap" in each.f_code.co_filename for each, _ in traceback.walk_stack(frame)):
            leave()
        raise KeyboardInterrupt


def _leave_on_second_press(signals: socket.socket, _kept_open: socket.socket) -> None:
    presses: list[float] = []
    while not interrupts.pressed_again(presses):
        if signals.recv(1)[0] == signal.SIGINT:
            presses.append(time.monotonic())
    leave()
