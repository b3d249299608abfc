"""Describes GPUs, so that XLA can compile for one that is not present."""

import dataclasses
import importlib.util

import jax
from jax.experimental import topologies
from jax.sharding import Mesh

from faceage_jax.distributed import mesh
from faceage_jax.errors import UserError

DEVICES_PER_HOST = 8
_JAX_MEMORY_SHARE = 0.75  # JAX reserves this much of a GPU unless XLA_CLIENT_MEM_FRACTION is set.


@dataclasses.dataclass(frozen=True)
class Gpu:
    """Holds the maker's figures for one model of GPU."""

    name: str
    compute_capability: tuple[int, int]
    cores: int
    clock_ghz: float
    float_units_per_core: int
    threads_per_core: int
    shared_kib_per_core: int
    l2_mib: int
    memory_bytes: int
    bytes_per_second: float
    bfloat16_flops: float

    @property
    def usable_bytes(self) -> int:
        return int(_JAX_MEMORY_SHARE * self.memory_bytes)

    @property
    def float32_flops(self) -> float:
        return 2e9 * self.clock_ghz * self.cores * self.float_units_per_core

    def mesh(self, devices: int) -> Mesh:
        """Returns a mesh that programs can be compiled for, but not run on."""
        if not importlib.util.find_spec("jax_plugins"):
            raise UserError('Planning for a GPU needs the extra "cuda", but no GPU. Run: pip install ".[cuda]"')
        hosts, per_host = -(-devices // DEVICES_PER_HOST), min(devices, DEVICES_PER_HOST)
        jax.devices()  # This loads the CUDA plugin.
        topology = topologies.get_topology_desc(
            self.name, "cuda", target_config=self._target_config(), topology=f"1x{hosts}x{per_host}"
        )
        return mesh.over(topology.devices[:devices])

    def _target_config(self) -> str:
        """Returns XLA's `GpuTargetConfigProto`, in text form."""
        major, minor = self.compute_capability
        return f"""
            platform_name: "CUDA"
            device_description_str: "{self.name}"
            dnn_version_info {{ major: 9 minor: 12 }}
            gpu_device_info {{
                cuda_compute_capability {{ major: {major} minor: {minor} }}
                core_count: {self.cores}
                clock_rate_ghz: {self.clock_ghz}
                fpus_per_core: {self.float_units_per_core}
                device_memory_size: {self.memory_bytes}
                memory_bandwidth: {self.bytes_per_second:.0f}
                l2_cache_size: {self.l2_mib << 20}
                shared_memory_per_core: {self.shared_kib_per_core << 10}
                shared_memory_per_block_optin: {self.shared_kib_per_core - 1 << 10}
                shared_memory_per_block: 49152
                threads_per_core_limit: {self.threads_per_core}
                threads_per_block_limit: 1024
                threads_per_warp: 32
                registers_per_core_limit: 65536
                registers_per_block_limit: 65536
                block_dim_limit_x: 2147483647
                block_dim_limit_y: 65535
                block_dim_limit_z: 65535
            }}"""


GPUS = {
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 1.98, 128, 2048, 228, 50, 84_942_979_072, 3.352e12, 989e12),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 1.41, 64, 2048, 164, 40, 85_100_068_864, 2.039e12, 312e12),
    "l4": Gpu("NVIDIA L4", (8, 9), 58, 2.04, 128, 1536, 100, 48, 23_580_000_000, 0.3e12, 121e12),
}
