"""The defaults that follow the machine: the batch of `recipe=tuned`, and the processes that feed it."""

import logging
import math
import shutil
import sys
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
from ml_collections import ConfigDict

from faceage_jax import parallel
from faceage_jax.data.input_processes import BATCHES_HELD
from faceage_jax.distributed import hosts

_MOST_PER_DEVICE = 64
_MOST_IN_ALL = 512  # The rate grows with the batch's root, and is four times the tuned one here.
_LEAST_STEPS = 1000  # A shorter run would lose more accuracy than the time is worth.
# ABC-Swin base in float32, the hungriest of ours, from benchmarks/scaling.py.
_STATE_BYTES, _BYTES_PER_PIXEL = 2e9, 7000

_PROCESSES_PER_DEVICE = 6  # Each makes about 1,000 images a second at 224 px.
_WORTH_PROCESSES = 200_000  # Images for one host. Threads make fewer in about the time that processes take to start.

log = logging.getLogger(__name__)


class Machine(NamedTuple):
    devices: int  # On all hosts.
    local_devices: int
    accelerator_bytes: int  # Of each. 0 on a CPU.
    cores: int

    @classmethod
    def here(cls) -> Self:
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        return cls(jax.device_count(), jax.local_device_count(), min(hosts.gather(memory)), parallel.core_count())


def batch(config: ConfigDict, count_photos: Callable[[], int]) -> int:
    """The recipe's, rounded up to divide over the devices, then doubled while accelerators gain and the run can."""
    machine = Machine.here()
    multiple = machine.devices * max(1, config.runtime.accumulate)
    size = multiple * math.ceil(config.batch / multiple)
    if machine.accelerator_bytes and config.train_blocks == "all":
        fitting = (machine.accelerator_bytes - _STATE_BYTES) / (_BYTES_PER_PIXEL * config.res**2)
        per_device, images = min(_MOST_PER_DEVICE, fitting), count_photos() * config.epochs
        while 2 * size <= min(machine.devices * per_device, _MOST_IN_ALL, images / _LEAST_STEPS):
            size *= 2
    return size


def input_processes(config: ConfigDict, images: int) -> int:
    """For a run over so many `images`. 0 leaves the input to threads."""
    machine, wanted = Machine.here(), config.runtime.input_processes
    share = machine.local_devices / machine.devices
    if wanted is None:
        spare = min(_PROCESSES_PER_DEVICE * machine.local_devices, machine.cores - machine.local_devices)
        worthwhile = machine.accelerator_bytes and spare > 1 and images * share >= _WORTH_PROCESSES
        wanted = spare if worthwhile and not config.runtime.workers else 0
    if not wanted or config.train_blocks != "all" or sys.platform != "linux":
        return 0
    # A process that writes to full shared memory dies, and a container has 64 MB unless it is given more.
    needed = (wanted + 1) * BATCHES_HELD * config.batch * share * 3 * config.res**2
    if shutil.disk_usage("/dev/shm").free < needed:
        log.warning("Threads make the input. Processes are faster, and need %.1f GB free in /dev/shm.", needed / 1e9)
        return 0
    return wanted
