"""A training or inference step of our bare backbones. Only JAX, Flax and Optax need to be installed."""

import importlib.util
import sys
from typing import Any
from unittest import mock

if not importlib.util.find_spec("jaxtyping"):  # The models use it in annotations alone.
    sys.modules["jaxtyping"] = mock.MagicMock()

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from timing import Step

from faceage_jax.models import target
from faceage_jax.models.backbones.abc_swin import AbcSwinSpec
from faceage_jax.models.backbones.resnext import ResNeXtSpec
from faceage_jax.models.interface import BackboneSpec, Compute
from faceage_jax.models.layers.basic import Dense
from faceage_jax.models.precision import compute_named

MODELS: dict[str, AbcSwinSpec | ResNeXtSpec] = {
    "swin_t": AbcSwinSpec("tiny", branch=False),
    "swin_b": AbcSwinSpec("base", branch=False),
    "resnext50": ResNeXtSpec("base", cardinality=32, attention="off"),
    "resnext_nano": ResNeXtSpec("nano", attention="off"),  # timm has none.
}


def normal(seed: int, *shape: int, dtype: str) -> jax.Array:
    return jax.device_put(np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype))


def with_random_weights(spec: BackboneSpec, res: int, dtype: str) -> tuple[Any, ...]:
    """The graph, the parameters and the other state. NumPy draws them, since JAX would compile for each shape."""
    random = np.random.default_rng(0)

    def draw(path: Any, like: Any) -> np.ndarray:
        noise = 2 * random.random(like.shape, np.float32) - 1
        if like.ndim > 1:
            return noise * (3 * like.shape[-1] / like.size) ** 0.5
        return noise / 10 + (path[-2].key in ("scale", "var"))

    compute = compute_named(dtype)
    blank = nnx.eval_shape(lambda: spec.build(res, compute, nnx.Rngs(0)))
    blank.set_attributes(Dense, bfloat16_product=compute.bfloat16_products)
    graph, *shapes = nnx.split(blank, nnx.Param, ...)
    return graph, *jax.tree.map_with_path(draw, shapes)


def forward_flops(name: str, res: int) -> float:
    """For one image, without the zeros that a CPU's grouped convolution multiplies."""
    graph, shapes = nnx.split(nnx.eval_shape(lambda: MODELS[name].build(res, Compute(), nnx.Rngs(0))))
    infer = jax.jit(lambda arrays, images: nnx.merge(graph, arrays)(images, None).pooled)
    with target.tracing_for("portable"), jax.default_device(jax.devices("cpu")[0]):
        costs: Any = infer.lower(shapes, jax.ShapeDtypeStruct((1, res, res, 3), "float32")).cost_analysis()
    return costs["flops"]


def our_step(name: str, mode: str, res: int, batch: int, dtype: str, calls: int = 1) -> Step:
    """A training step is taken `calls` times before the wait, as the trainer too keeps an accelerator's queue full."""
    graph, params, state = with_random_weights(MODELS[name], res, dtype)
    params, state = jax.device_put((params, state), may_alias=False)
    images = normal(0, batch, res, res, 3, dtype=compute_named(dtype).dtype)
    if mode == "inference":
        infer = target.jit(lambda params, state, images: nnx.merge(graph, params, state)(images, None).pooled)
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
        target.jit(update, donate_argnums=0),
        (params, state, jax.jit(optimiser.init)(params)),
    )

    def step() -> None:
        nonlocal carried
        for _ in range(calls):
            carried = compiled(carried, images)
        jax.block_until_ready(carried)

    return step
