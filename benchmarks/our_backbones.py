"""A training or inference step of our bare backbones. Only JAX, Flax and Optax need to be installed."""

import importlib.util
import sys
from typing import Any
from unittest import mock

if not importlib.util.find_spec("jaxtyping"):  # The models use it in annotations alone.
    sys.modules["jaxtyping"] = mock.MagicMock()

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from timing import Step

from faceage_jax import xla
from faceage_jax.models.backbones.abc_swin import AbcSwinSpec
from faceage_jax.models.backbones.resnext import ResNeXtSpec
from faceage_jax.models.interface import Compute

MODELS: dict[str, AbcSwinSpec | ResNeXtSpec] = {
    "swin_t": AbcSwinSpec("tiny", branch=False),
    "swin_b": AbcSwinSpec("base", branch=False),
    "resnext50": ResNeXtSpec("base", cardinality=32, attention="off"),
}


def our_step(name: str, mode: str, res: int, batch: int, dtype: str) -> Step:
    graph, arrays = nnx.split(MODELS[name].build(res, Compute(dtype), nnx.Rngs(0)))
    params, state = nnx.split_state(arrays, nnx.Param, ...)[:2]
    images = jax.random.normal(jax.random.key(0), (batch, res, res, 3), dtype)
    if mode == "inference":
        infer = jax.jit(
            lambda params, state, images: nnx.merge(graph, params, state)(images, None).pooled,
            compiler_options=xla.compiler_options(),
        )
        return lambda: infer(params, state, images).block_until_ready()

    optimiser = optax.adamw(1e-4)

    def loss(params: Any, state: Any, images: jax.Array) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, params, state, copy=True)
        pooled = model(images, jax.random.split(jax.random.key(0), batch)).pooled
        return jnp.square(pooled).mean(), nnx.state(model, nnx.Not(nnx.Param))

    def update(carried: Any, images: jax.Array) -> Any:
        params, state, moments = carried
        gradients, state = jax.grad(loss, has_aux=True)(params, state, images)
        updates, moments = optimiser.update(gradients, moments, params)
        return optax.apply_updates(params, updates), state, moments

    compiled, carried = (
        jax.jit(update, donate_argnums=0, compiler_options=xla.compiler_options()),
        (params, state, optimiser.init(params)),
    )

    def step() -> None:
        nonlocal carried
        carried = jax.block_until_ready(compiled(carried, images))

    return step
