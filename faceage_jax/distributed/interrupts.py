"""Reasons from outside the step count to save or to stop: the clock, and SIGTERM."""

import enum
import signal
import threading
import time

_terminated = threading.Event()


class Request(enum.IntEnum):
    """Where hosts differ, the highest wins."""

    NONE = 0
    SAVE = 1
    STOP = 2


def stop_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: _terminated.set())


def is_terminated() -> bool:
    return _terminated.is_set()


class Requests:
    def __init__(self, checkpoint_minutes: float) -> None:
        self._interval = 60 * checkpoint_minutes or float("inf")
        self.saved()

    def saved(self) -> None:
        self._due = time.monotonic() + self._interval

    def current(self) -> Request:
        if is_terminated():
            return Request.STOP
        return Request.SAVE if time.monotonic() >= self._due else Request.NONE
