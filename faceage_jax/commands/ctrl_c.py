"""What the command needs beyond Python's KeyboardInterrupt, so that Ctrl-C always ends it with status 130.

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
from types import FrameType
from typing import NoReturn

from faceage_jax.distributed import interrupts

STATUS = 130
_FLUSH_SECONDS = 5  # The reader of the output may have stopped reading.

pressed = threading.Event()
_leaving = threading.Lock()


def listen() -> None:
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # A shell's background job ignores it.
        return
    ours, pythons = socket.socketpair()  # Python writes each signal's number here, even while it is busy in C.
    pythons.setblocking(False)
    interrupts.DEFERRABLE_HANDLERS.append(_interrupt)
    signal.signal(signal.SIGINT, _interrupt)
    signal.set_wakeup_fd(pythons.fileno(), warn_on_full_buffer=False)
    threading.Thread(target=_leave_on_second_press, args=(ours, pythons), daemon=True).start()


def leave() -> NoReturn:
    """Exits without the interpreter's shutdown, which crashes a compilation that is still running."""

    def say_so() -> None:
        with contextlib.suppress(OSError, ValueError):
            os.write(2, b"faceage: interrupted.\n")
            sys.stdout.flush()

    with _leaving:
        (last_words := threading.Thread(target=say_so, daemon=True)).start()
        last_words.join(_FLUSH_SECONDS)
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
