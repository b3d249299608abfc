"""The layers' forms for GPUs and TPUs, run on virtual CPU devices, against the forms for a CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import normal

from faceage_jax.distributed import mesh
from faceage_jax.models import target
from faceage_jax.models.backbones.abc_branch import RelativeAttention
from faceage_jax.models.backbones.resnext import Bottleneck, ResNeXtSpec
from faceage_jax.models.backbones.swin import Block
from faceage_jax.models.layers.windows import Windows

KEYS = jax.random.split(jax.random.key(0), 2)
LAYERS = {
    "swin block": (lambda rngs: Block(12, 2, Windows.over(10, True), 0.0, "float32", rngs), (KEYS,)),
    "small swin block": (lambda rngs: Block(12, 1, Windows.over(4, False), 0.0, "float32", rngs), (KEYS,)),
    "abc attention": (lambda rngs: RelativeAttention(12, 3, 4, Windows.over(10, True), "float32", rngs), ()),
    "resnext block": (lambda rngs: Bottleneck(ResNeXtSpec("nano", 4), 12, 16, 2, "float32", rngs), (KEYS,)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_gpus_form_has_the_same_results_and_gradients(name):
    build, more = LAYERS[name]
    graph, *shapes = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))), nnx.Param, ...)
    seeds = iter(range(100))
    params, state = jax.tree.map(lambda like: normal(next(seeds), *like.shape) / 2, shapes)
    side = 4 if name.startswith("small") else 10

    def results(params, state, x):
        output, pull_back = jax.vjp(lambda params, x: nnx.merge(graph, params, state, copy=True)(x, *more), params, x)
        return output, pull_back(jnp.cos(output))

    devices, x = mesh.all_devices(), normal(0, 2, side, side, 12)
    ours = jax.jit(target.traced_for(results, "gpu", devices))(params, state, mesh.shard(x))
    expected = jax.jit(results)(params, state, x)
    for got, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4 * max(1, np.abs(wanted).max()))


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_float32_products_are_not_rounded_on_an_accelerator(platform):
    convolve = functools.partial(jax.lax.conv, window_strides=(1, 1), padding="SAME")
    x = jax.ShapeDtypeStruct((1, 1, 4, 4), "float32")
    text = jax.jit(target.traced_for(lambda x: convolve(x, x) @ x, platform)).lower(x).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line or "convolution" in line]
    assert len(products) == 2
    assert all("HIGHEST" in line for line in products)


def test_the_target_is_part_of_jaxs_cache_key():
    inner = jax.jit(lambda x: x + (target.platform() == "gpu"))
    assert [jax.jit(target.traced_for(inner, platform))(0) for platform in ("cpu", "gpu", "cpu")] == [0, 1, 0]
