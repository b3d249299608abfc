"""Reports the progress of training as log lines, TensorBoard events, calls of a callback and a profiler trace."""

import contextlib
import datetime
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from faceage_jax.data.pipeline import Batch
from faceage_jax.distributed import hosts
from faceage_jax.runtime.library_call import calling_user_code
from faceage_jax.training.events import Events

Callback = Callable[[int, dict[str, float]], object]  # Receives a step and its scalars.

_SECONDS_BETWEEN_LINES = 30
_STEPS_BEFORE_PROFILE = 3  # The first steps include compilation.

log = logging.getLogger(__name__)


def labelled(callback: Callback | None, **labels: int) -> Callback | None:
    """Wraps a callback so that its scalars also include the fold or the seed."""
    return callback and (lambda step, scalars: callback(step, scalars | labels))


def send_scores(callback: Callback | None, metrics: dict[str, Any], **sections: dict[str, Any]) -> None:
    """Passes the numbers in `sections` to a callback, as in `test/mae`, at the last step of the run in `metrics`."""
    scalars = {
        f"{section}/{name}": float(value)
        for section, values in sections.items()
        for name, value in values.items()
        if isinstance(value, int | float)
    }
    if callback and hosts.is_lead():
        step = max((record["step"] for fold in metrics["folds"] for record in fold["history"]), default=0)
        with calling_user_code():
            callback(step, scalars)


class Monitor:
    def __init__(self, workdir: epath.Path, steps: range, config: ConfigDict, callback: Callback | None) -> None:
        self._workdir, self._steps, self._config, self._callback = workdir, steps, config, callback
        self._profiled = steps[_STEPS_BEFORE_PROFILE:][: config.runtime.profile_steps] if hosts.is_lead() else range(0)
        self._trace = contextlib.ExitStack()
        self._events = Events(workdir, steps.start + 1) if hosts.is_lead() else None
        self._step = steps.start
        self._created = self._clock_started = self._last_line = time.monotonic()
        self._seconds = dict.fromkeys(("input", "refit", "validation", "checkpoint"), 0.0)
        self._first_step_seconds = 0.0

    def close(self) -> None:
        if self._events:
            self._events.close()
        self._trace.close()

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._seconds[activity] += time.monotonic() - start

    def timed_input(self, batches: Iterator[Batch]) -> Iterator[tuple[int, Batch]]:
        for step in self._steps:
            if self._profiled and step == self._profiled.start:
                self._trace.enter_context(jax.profiler.trace(str(self._workdir)))
            elif step == self._profiled.stop:
                self._trace.close()
            with self.timing("input"):
                batch = next(batches)
            yield step, batch

    def step_done(self, step: int, logs: dict[str, float]) -> None:
        """Records that the devices have finished `step` steps."""
        self._step, now = step, time.monotonic()
        if step == self._steps.start + 1:  # The first step includes compilation, so timing starts after it.
            self._first_step_seconds, self._clock_started = now - self._created, now
            self._seconds = dict.fromkeys(self._seconds, 0.0)
        if step % max(1, self._config.runtime.log_steps) == 0:
            values = {f"train/{name}": value for name, value in logs.items()}
            if step > self._steps.start + 1:
                values["speed/images_per_second"] = self.speed()["images_per_second"]
            self._write(step, values)
        if step == self._steps.start + 1 or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._line(f"loss {logs['loss']:.4f}")

    def epoch_done(self, record: dict[str, float], error_name: str) -> None:
        epochs = self._config.epochs
        self._write(self._step, {f"epoch/{name}": record[name] for name in record.keys() - {"epoch", "step"}})
        if time.monotonic() - self._last_line < 1 and record["epoch"] < epochs:  # Epochs on frozen features are short.
            return
        error = f", validation {error_name} {record['validation_error']:.3f}" if "validation_error" in record else ""
        self._line(f"epoch {record['epoch']}/{epochs}, loss {record['loss']:.4f}{error}")

    def speed(self) -> dict[str, float]:
        """Returns timings since this process resumed. Images per second excludes refits, validation and saves."""
        steps, elapsed = self._step - self._steps.start - 1, time.monotonic() - self._clock_started
        training = elapsed - sum(self._seconds.values()) + self._seconds["input"]
        return {
            "images_per_second": max(0, steps) * self._config.batch / training,
            "first_step_seconds": self._first_step_seconds,
            "later_seconds": elapsed,
            **{f"{activity}_seconds": seconds for activity, seconds in self._seconds.items()},
        }

    def _line(self, text: str) -> None:
        self._last_line = time.monotonic()
        if (timed := self._step - self._steps.start - 1) > 0:
            speed = self.speed()
            left = datetime.timedelta(seconds=round(speed["later_seconds"] / timed * (self._steps.stop - self._step)))
            text += f", {speed['images_per_second']:.1f} images/s, {left} left"
        log.info("Step %d/%d: %s", self._step, self._steps.stop, text)

    def _write(self, step: int, values: dict[str, float]) -> None:
        if self._events:
            self._events.scalars(step, values)
            if self._callback:
                with calling_user_code():
                    self._callback(step, values)
