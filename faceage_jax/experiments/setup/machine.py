"""Describes the devices that a run is for, and chooses the batch and the input processes that suit them."""

import dataclasses
import functools
import logging
import math
import os
import shutil
import sys
import time
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict

from faceage_jax import wording
from faceage_jax.data.input_processes import BATCHES_HELD
from faceage_jax.distributed import gpus, hosts, mesh
from faceage_jax.errors import UserError
from faceage_jax.models import target
from faceage_jax.models.interface import Compute
from faceage_jax.runtime import parallel

_MAX_BATCH_PER_DEVICE = 64
_MAX_BATCH = 512  # The learning rate grows with the batch's square root, and is four times the tuned one here.
_MIN_STEPS = 1000  # A shorter run would lose more accuracy than the time is worth.
_MAX_DEVICES = 1024

_PROCESSES_PER_DEVICE = 6  # Each makes about 1,000 images a second at 224 px.
_WORTH_PROCESSES = 200_000  # Images for one host. For fewer, starting the processes takes too long.
_FILES_PER_PROCESS, _FILES_PER_DEVICE = 16, 128  # File descriptors. NCCL and CUDA need the second.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Machine:
    platform: str
    devices: int  # On all hosts.
    local_devices: int
    memory_bytes: int  # What a program may use on each device.
    cores: int
    described: gpus.Gpu | None = None  # Set if the devices are not here, so that nothing can run on them.

    @classmethod
    def here(cls) -> Self:
        local = jax.local_device_count()
        memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        memory = memory or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // local
        return cls(jax.default_backend(), jax.device_count(), local, min(hosts.gather(memory)), parallel.core_count())

    @classmethod
    def of_gpus(cls, name: str, devices: int) -> Self:
        if not (gpu := gpus.GPUS.get(name.lower())):
            raise UserError(f"There is no description of the device {name!r}. Choose from {', '.join(gpus.GPUS)}.")
        if not 1 <= devices <= _MAX_DEVICES:
            raise UserError(f"--devices is {devices}. Set it from 1 to {_MAX_DEVICES}.")
        return cls("gpu", devices, min(devices, gpus.DEVICES_PER_HOST), gpu.usable_bytes, 0, gpu)

    @functools.cached_property
    def mesh(self) -> Mesh:
        return self.described.mesh(self.devices) if self.described else mesh.all_devices()

    def __str__(self) -> str:
        kind = self.described.name if self.described else jax.devices()[0].device_kind
        return f"{self.devices} x {kind} on {wording.count_of(math.ceil(self.devices / self.local_devices), 'host')}"

    def flops_per_second(self, compute: Compute) -> float:
        """Returns one device's peak rate. It is the maker's figure, or is measured with a large matrix product."""
        dtype = "float32" if compute.name == "float32" else "bfloat16"
        if self.described:
            return self.described.float32_flops if dtype == "float32" else self.described.bfloat16_flops
        matrix = jnp.ones((2048, 2048) if self.platform == "cpu" else (8192, 8192), dtype)
        square, seconds = target.jit(lambda x: jnp.matmul(x, x, preferred_element_type="float32")), []
        for _ in range(4):
            start = time.perf_counter()
            square(matrix).block_until_ready()
            seconds.append(time.perf_counter() - start)
        sharing_cores = self.local_devices if self.platform == "cpu" else 1
        return 2 * len(matrix) ** 3 / min(seconds) / sharing_cores

    def batch_sizes(self, config: ConfigDict, count_photos: Callable[[], int]) -> list[int]:
        """Lists the batches to try, largest first. They are doubles of the recipe's, rounded up for the devices."""
        if config.recipe != "tuned" or "batch" in config.set_by_user:
            return [config.batch]
        multiple = self.devices * config.runtime.accumulate
        sizes = [multiple * math.ceil(config.batch / multiple)]
        if self.platform != "cpu" and config.train_blocks == "all":
            most = min(self.devices * _MAX_BATCH_PER_DEVICE, _MAX_BATCH, count_photos() * config.epochs / _MIN_STEPS)
            while 2 * sizes[0] <= most:
                sizes.insert(0, 2 * sizes[0])
        return sizes


def input_processes(config: ConfigDict, images: int) -> int:
    """Chooses how many processes load a run's `images`. With 0, threads load them."""
    machine, wanted = Machine.here(), config.runtime.input_processes
    share = machine.local_devices / machine.devices
    if wanted is None:
        spare = min(_PROCESSES_PER_DEVICE * machine.local_devices, machine.cores - machine.local_devices)
        worthwhile = machine.platform != "cpu" and spare > 1 and images * share >= _WORTH_PROCESSES
        wanted = spare if worthwhile and not config.runtime.workers else 0
    if not wanted or config.train_blocks != "all" or sys.platform != "linux":
        return 0
    # A process that writes to full shared memory dies, and a container has 64 MB unless it is given more.
    needed = (wanted + 1) * BATCHES_HELD * config.batch * share * 3 * config.res**2
    if shutil.disk_usage("/dev/shm").free < needed:
        log.warning("Threads load the input. Processes are faster, but need %.1f GB free in /dev/shm.", needed / 1e9)
        return 0
    return _within_file_limit(wanted, _FILES_PER_DEVICE * machine.local_devices)


def _within_file_limit(processes: int, other_files: int) -> int:
    """Raises the soft limit on open files as far as `processes` need. Returns how many of them it allows."""
    import resource  # Only Unix has it.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = other_files + _FILES_PER_PROCESS * processes
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * needed, hard)), hard))
    if hard >= needed:
        return processes
    allowed = max(0, hard - other_files) // _FILES_PER_PROCESS
    log.warning("Only %d input processes fit in the limit on open files. Raise `ulimit -Hn` to %d.", allowed, needed)
    return allowed
