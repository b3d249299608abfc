"""Implements data parallelism, in which every device holds the weights and takes a share of the batch."""

import collections
import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from faceage_jax import wording
from faceage_jax.errors import UserError
from faceage_jax.models import target


@functools.cache
def all_devices() -> Mesh:
    # The devices are ordered by host, so that host h holds the h-th slice of a batch.
    return over(sorted(jax.devices(), key=lambda device: (device.process_index, device.id)))


def over(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), (target.BATCH_AXIS,))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_batch(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(target.BATCH_AXIS))


def jit(
    function: Callable[..., Any],
    mesh: Mesh,
    inputs: tuple[bool, ...] = (),
    outputs: tuple[bool, ...] = (),
    **options: Any,
) -> Any:
    """Compiles for a mesh. `inputs` and `outputs` mark the arguments and results that are sharded by batch."""

    def shardings(marks: tuple[bool, ...]) -> Any:
        return tuple(by_batch(mesh) if sharded else replicated(mesh) for sharded in marks) or replicated(mesh)

    return target.jit(function, mesh, in_shardings=shardings(inputs), out_shardings=shardings(outputs), **options)


def replicate[Tree](tree: Tree) -> Tree:
    """Copies host arrays, the same on every host, to every device."""
    # A CPU device may adopt a host array's memory, which a donating step would then overwrite.
    return jax.make_array_from_process_local_data(replicated(all_devices()), to_host(tree))


def shard[Tree](tree: Tree) -> Tree:
    """Joins each host's share into one global batch."""
    return jax.make_array_from_process_local_data(by_batch(all_devices()), tree)


def sent_ahead[Tree](shares: Iterator[Tree], ahead: int) -> Generator[Tree, None, None]:
    """Shards each of `shares`. A thread keeps `ahead` batches ready on the devices."""
    if not ahead:
        yield from map(shard, shares)
        return

    def send() -> Any:
        return shard(next(shares, None))

    with ThreadPoolExecutor(1) as sender:
        pending = collections.deque(sender.submit(send) for _ in range(ahead))
        while (batch := pending.popleft().result()) is not None:
            pending.append(sender.submit(send))
            yield batch


def to_host[Tree](tree: Tree) -> Tree:
    """Copies arrays to the host, where later steps cannot change them."""
    return jax.tree.map(np.array, tree)


def check_batch(batch: int, devices: int, accumulate: int, resuming: bool) -> None:
    multiple = devices * accumulate
    if batch % multiple:
        below = batch - batch % multiple
        over = wording.count_of(devices, "device")
        over += f" and {accumulate} micro-batches" if accumulate > 1 else ""
        sizes = " or ".join(f"batch={size}" for size in (below, below + multiple) if size)
        remedy = f"Use a multiple of {multiple}: {sizes}."
        if resuming:
            remedy = "A run keeps its batch, so resume it on a number that divides it."
        raise UserError(f"A batch of {batch} does not divide over {over}. {remedy}")
