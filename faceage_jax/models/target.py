"""Tells layers which devices a program is traced for, so that the tracing machine does not decide their form."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from faceage_jax.runtime import xla

BATCH_AXIS = "data"

_current = jax.make_user_context()  # It holds a platform and a mesh. JAX includes it in the keys of its caches.


def platform() -> str:
    """Returns "cpu", "gpu" or "tpu", or during an export "onnx", or "portable" for any accelerator."""
    return _current.value[0] if _current.value else jax.default_backend()


def tracing_for(platform: str, mesh: Mesh | None = None) -> contextlib.AbstractContextManager[Any]:
    return _current((platform, mesh))


def traced_for(function: Callable[..., Any], platform: str, mesh: Mesh | None = None) -> Callable[..., Any]:
    """Wraps `function` to use the layers' forms for `platform`, and to compute float32 products in full float32.

    By default a GPU would round their inputs to TF32 and a TPU to bfloat16, which moves ages by up to 0.25 years.
    """

    @functools.wraps(function)
    def traced(*arguments: Any) -> Any:
        with tracing_for(platform, mesh), jax.default_matmul_precision(None if platform == "cpu" else "highest"):
            return function(*arguments)

    return traced


def jit(function: Callable[..., Any], mesh: Mesh | None = None, **options: Any) -> Any:
    """Applies `jax.jit` with our layer forms, precision and compiler options, for `mesh` or the default device."""
    platform = platform_of(mesh) if mesh else jax.default_backend()
    return jax.jit(traced_for(function, platform, mesh), compiler_options=xla.compiler_options(platform), **options)


def platform_of(mesh: Mesh) -> str:
    return mesh.devices.flat[0].platform


def on_each_device(function: Callable[[Array, Array], Array], batch: Array, weights: Array) -> Array:
    """Runs `function` on each device's own images, for operations that XLA would run on the whole batch everywhere."""
    mesh = _current.value and _current.value[1]
    if mesh is None or mesh.size == 1:
        return function(batch, weights)
    sharded = PartitionSpec(BATCH_AXIS)
    return jax.shard_map(function, mesh=mesh, in_specs=(sharded, PartitionSpec()), out_specs=sharded)(batch, weights)
