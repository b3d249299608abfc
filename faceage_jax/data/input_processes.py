"""Loading in Grain's processes, which no interpreter lock holds back. Batches arrive through shared memory."""

import contextlib
import itertools
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import TypeVar

import cv2
import grain

from faceage_jax.errors import UserError

Loaded = TypeVar("Loaded")

BATCHES_HELD = 5  # By each process at most, in shared memory: in its hands, in Grain's queues, and being freed.


@contextlib.contextmanager
def loaded(load: Callable[[int], Loaded], steps: range, processes: int) -> Iterator[Iterator[Loaded]]:
    """`load` of each step, in order."""

    def attempt(step: int) -> Loaded | None:
        try:
            return load(step)
        except (UserError, OSError):  # Not all survive pickling, so the trainer repeats the step and gets its own.
            return None

    processes = min(processes, len(steps))
    in_turn = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    source = grain.MapDataset.range(steps.start, steps.stop).map(lambda step: [attempt(step)]).to_iter_dataset(in_turn)
    options = grain.MultiprocessingOptions(num_workers=processes, per_worker_buffer_size=1)
    with contextlib.ExitStack() as undo:
        with _spawning():
            results = undo.enter_context(contextlib.closing(iter(source.mp_prefetch(options, _begin_work))))
            started = iter(list(itertools.islice(results, processes)))  # One from each.
        yield (batch or load(step) for step, (batch,) in zip(steps, itertools.chain(started, results), strict=True))


@contextlib.contextmanager
def _spawning() -> Iterator[None]:
    """Processes that start meanwhile don't run the user's script again, and leave stop signals to the trainer.

    Schedulers and terminals signal a whole group, and the trainer needs a few more batches before it saves.
    """
    multiprocessing.resource_tracker.ensure_running()  # Starting later, it would unblock the signals.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _begin_work(index: int, count: int) -> None:
    cv2.setNumThreads(1)
    threading.Thread(target=_end_with_trainer, daemon=True).start()


def _end_with_trainer() -> None:
    """Grain's processes would outlive one that is killed."""
    if trainer := multiprocessing.parent_process():
        trainer.join()
        os._exit(1)
