"""The devices that a program is being traced for. Layers choose their form by these, not by the machine that traces."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from faceage_jax.runtime import xla

BATCH_AXIS = "data"


class Target(NamedTuple):
    platform: str  # "cpu", "gpu" or "tpu", or "portable" for a runtime that is not XLA's.
    mesh: Mesh | None = None  # The batch is sharded over it.


_current = jax.make_user_context()  # JAX includes it in the keys of its caches.


def platform() -> str:
    """Outside `tracing_for`, the platform that a plain `jax.jit` compiles for."""
    return _current.value.platform if _current.value else jax.default_backend()


def tracing_for(platform: str, mesh: Mesh | None = None) -> contextlib.AbstractContextManager[Any]:
    return _current(Target(platform, mesh))


def traced_for(function: Callable[..., Any], platform: str, mesh: Mesh | None = None) -> Callable[..., Any]:
    """`function` with the layers' forms for `platform`, and with float32 products computed in full float32.

    By default a GPU would round their inputs to TF32 and a TPU to bfloat16, which moves ages by up to 0.25 years.
    """

    @functools.wraps(function)
    def traced(*arguments: Any) -> Any:
        with tracing_for(platform, mesh), jax.default_matmul_precision(None if platform == "cpu" else "highest"):
            return function(*arguments)

    return traced


def jit(function: Callable[..., Any], mesh: Mesh | None = None, **options: Any) -> Any:
    """`jax.jit` with our forms, precision and compiler options, for `mesh` or else for the default device."""
    platform = platform_of(mesh) if mesh else jax.default_backend()
    return jax.jit(traced_for(function, platform, mesh), compiler_options=xla.compiler_options(platform), **options)


def platform_of(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


def on_each_device(function: Callable[[Array, Array], Array], batch: Array, weights: Array) -> Array:
    """Runs `function` on each device's own images, for operations that XLA would run on the whole batch everywhere."""
    mesh = _current.value and _current.value.mesh
    if mesh is None or mesh.size == 1:
        return function(batch, weights)
    sharded = PartitionSpec(BATCH_AXIS)
    return jax.shard_map(function, mesh=mesh, in_specs=(sharded, PartitionSpec()), out_specs=sharded)(batch, weights)
