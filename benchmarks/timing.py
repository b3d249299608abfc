"""Timing several steps against each other."""

import statistics
import time
from collections.abc import Callable
from typing import Any

Step = Callable[[], Any]  # Returns once its work is done.


def seconds_in_turns(steps: dict[str, Step], repeats: int, pause: float = 0) -> dict[str, list[float]]:
    """The steps take turns, so that a drifting machine slows them all."""
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for repeat in range(-2, repeats):  # Two rounds compile and warm up.
        for name, step in steps.items():
            time.sleep(pause)
            start = time.perf_counter()
            step()
            if repeat >= 0:
                seconds[name].append(time.perf_counter() - start)
    return seconds


def median_and_range(values: list[float], digits: int = 1) -> str:
    middle, low, high = (f"{pick(values):,.{digits}f}" for pick in (statistics.median, min, max))  # type: ignore[operator]
    return f"{middle} ({low}-{high})"
