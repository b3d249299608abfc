"""Turns the clock, SIGTERM and Ctrl-C into requests to the training loop to save or to stop."""

import contextlib
import enum
import logging
import signal
import threading
import time
from collections.abc import Iterator

# A SIGINT handler of the user's own is never replaced.
DEFERRABLE_HANDLERS: list[object] = [signal.default_int_handler]
terminated = threading.Event()  # The commands set it on SIGTERM.

log = logging.getLogger(__name__)


class Request(enum.IntEnum):
    """Says what a host asks for. If hosts differ, the highest request wins."""

    NONE = 0
    SAVE = 1
    STOP = 2
    INTERRUPT = 3


def pressed_again(presses: list[float]) -> bool:
    """Signals within a second count as one Ctrl-C, because a launcher may repeat the terminal's signal."""
    return bool(presses) and presses[-1] - presses[0] > 1


class Requests:
    """Tracks this host's requests during one training loop."""

    def __init__(self, checkpoint_minutes: float) -> None:
        self._interval = 60 * checkpoint_minutes or float("inf")
        self._presses: list[float] = []
        self.saved()

    def saved(self) -> None:
        self._due = time.monotonic() + self._interval

    def current(self) -> Request:
        if self._presses:
            return Request.INTERRUPT
        if terminated.is_set():
            return Request.STOP
        return Request.SAVE if time.monotonic() >= self._due else Request.NONE

    @contextlib.contextmanager
    def deferring_ctrl_c(self) -> Iterator[None]:
        """Turns Ctrl-C into a request, so that the loop can save first. A second Ctrl-C interrupts at once."""

        def defer(*_: object) -> None:
            self._presses.append(time.monotonic())
            if len(self._presses) == 1:
                log.warning("Saving a checkpoint before stopping. Press Ctrl-C again to stop without it.")
            if pressed_again(self._presses):
                raise KeyboardInterrupt

        with contextlib.ExitStack() as undo:
            in_main_thread = threading.current_thread() is threading.main_thread()
            if in_main_thread and signal.getsignal(signal.SIGINT) in DEFERRABLE_HANDLERS:
                undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, defer))
            yield
        if self._presses:  # It came after the last step.
            raise KeyboardInterrupt
