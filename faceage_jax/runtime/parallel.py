"""Maps a function over many items on all cores, in order and in bounded memory."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], bulk: Callable[[Item], float] = lambda _: 0
) -> Iterator[Result]:
    """Works like `Executor.map`, but submits only a few items at a time. Their total `bulk` stays near 1."""
    threads = core_count()
    pending: collections.deque[tuple[Future[Result], float]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append((pool.submit(function, item), bulk(item)))
            while len(pending) > 4 * threads or sum(size for _, size in pending) > 1:
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
