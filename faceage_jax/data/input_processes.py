"""Loads batches in Grain's processes, which share no interpreter lock. They arrive through shared memory."""

import contextlib
import itertools
import multiprocessing
import multiprocessing.resource_tracker
import operator
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import cv2
import grain

from faceage_jax.errors import UserError

BATCHES_HELD = 5  # By each process at most, and by the trainer, in shared memory.


@contextlib.contextmanager
def loaded[Loaded](load: Callable[[int], Loaded], steps: range, processes: int) -> Iterator[Iterator[Loaded]]:
    """Yields the result of `load` for each step, in order."""

    def attempt(step: int) -> list[Loaded]:
        try:
            return [load(step)]
        except (UserError, OSError):  # Not all can be pickled, so the trainer repeats the step to get the error.
            return []

    def reader(own: range) -> grain.DatasetIterator[list[Loaded]]:
        in_turn = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
        source = grain.MapDataset.range(own.start, own.stop, own.step).map(attempt).to_iter_dataset(in_turn)
        return iter(source.mp_prefetch(grain.MultiprocessingOptions(num_workers=1), _begin_work))

    # A reader for each process, since one reader would stop dozens of them in turn, at a second each.
    readers = [reader(steps[first::processes]) for first in range(min(processes, len(steps)))]
    with ThreadPoolExecutor(len(readers)) as at_once:
        try:
            with _spawning():
                started = iter(list(at_once.map(next, readers)))
            results = itertools.chain(started, map(next, itertools.cycle(readers)))
            batches = (result[0] if result else load(step) for step, result in zip(steps, results, strict=False))
            with contextlib.closing(batches):
                yield batches
        finally:
            list(at_once.map(operator.methodcaller("close"), readers))


@contextlib.contextmanager
def _spawning() -> Iterator[None]:
    """Stops new processes from running the user's script again, and from reacting to stop signals.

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
    """Ends this process when the trainer ends. Otherwise it would outlive a trainer that is killed."""
    if trainer := multiprocessing.parent_process():
        trainer.join()
        os._exit(1)
