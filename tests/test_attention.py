"""Window attention against a slow loop over pairs of pixels."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from support import normal

from faceage_jax.models import target
from faceage_jax.models.backbones.abc_branch import RelativeAttention, head_overlap
from faceage_jax.models.backbones.abc_swin import AbcSwinSpec
from faceage_jax.models.backbones.swin import WindowAttention
from faceage_jax.models.heads.softmax import SoftmaxSpec
from faceage_jax.models.interface import Compute
from faceage_jax.models.layers.attention import attend
from faceage_jax.models.layers.basic import Dense, gelu
from faceage_jax.models.layers.norms import LayerNorm
from faceage_jax.models.layers.windows import Windows
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import blank_model, expected_shapes

MAPS = [(14, False), (14, True), (7, True), (4, True), (10, False), (10, True), (12, True)]


def slow_attention(qkv, heads, shifted, position):
    """Windows are cells of a grid that starts `shift` pixels in; nothing wraps around or is padded."""
    side = len(qkv)
    shift = 3 if shifted and side > 7 else 0
    q, k, v = np.moveaxis(qkv.astype(float).reshape(side, side, 3, heads, -1), 2, 0)
    pixels = list(itertools.product(range(side), repeat=2))
    cell = {pixel: tuple((place - shift) // 7 for place in pixel) for pixel in pixels}
    out = np.zeros_like(v)
    for i, head in itertools.product(pixels, range(heads)):
        seen = [j for j in pixels if cell[j] == cell[i]]
        scaled = q[i][head] / np.sqrt(q.shape[-1])
        logits = [scaled @ k[j][head] + position(scaled, head, j[0] - i[0], j[1] - i[1]) for j in seen]
        out[i][head] = scipy.special.softmax(logits) @ np.array([v[j][head] for j in seen])
    return out.reshape(side, side, -1)


def run(platform, layer, *inputs):
    return np.asarray(jax.jit(target.traced_for(lambda layer, *inputs: layer(*inputs), platform))(layer, *inputs))


def standardised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("side", "shifted"), MAPS)
def test_swin_attention(side, shifted, platform):
    layer = WindowAttention(8, 2, Windows.over(side, shifted), "float32", nnx.Rngs(0))
    table, weights, centre = normal(0, *layer.position_bias.shape), normal(1, 8, 24) / 2, min(side, 7) - 1
    layer.position_bias.set_value(table)
    layer.qkv.kernel.set_value(weights)
    layer.proj.kernel.set_value(np.eye(8, dtype=np.float32))
    x = normal(2, 2, side, side, 8)
    qkv = standardised(x[1]) @ weights
    expected = slow_attention(qkv, 2, shifted, lambda q, head, dy, dx: table[centre - dy, centre - dx, head])
    np.testing.assert_allclose(run(platform, layer, x, LayerNorm(8))[1], expected, atol=2e-5)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize(("side", "shifted"), MAPS)
def test_abc_relative_logits(side, shifted, platform):
    layer = RelativeAttention(8, 3, 4, Windows.over(side, shifted), "float32", nnx.Rngs(0))
    rows, columns, weights = (np.asarray(p[...]) for p in (layer.row_offsets, layer.column_offsets, layer.qkv.kernel))
    x = normal(2, 2, side, side, 8)
    normed = standardised(x[1])
    expected = slow_attention(normed @ weights, 3, shifted, lambda q, _, dy, dx: q @ (rows[6 + dy] + columns[6 + dx]))
    np.testing.assert_allclose(run(platform, layer, x)[1], expected, atol=2e-5)


@given(st.integers(0, 1000), st.sampled_from([1e-20, 1.0, 1e15]))
def test_overlap_is_the_mean_cosine_at_any_scale(seed, scale):
    energy = normal(seed, 2, 3, 3, 4) ** 2
    maps = np.moveaxis(energy.reshape(2, 9, 4), 2, 1).astype(float)
    cosines = [a @ b / np.sqrt((a @ a) * (b @ b)) for image in maps for a, b in itertools.combinations(image, 2)]
    assert head_overlap(energy * np.float32(scale)) == pytest.approx(np.mean(cosines), abs=1e-5)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("shifted", [True, False])
def test_the_written_backward_pass_is_the_derived_one(shared, shifted):
    mask = Windows.over(14, shifted).mask()
    q, k, v = (normal(seed, 2, 4, 3, 49, 8) for seed in range(3))
    position, d_mixed = normal(3, *((1, 1) if shared else (2, 4)), 3, 49, 49), normal(4, 2, 4, 49, 24)

    def plain(q, k, v, position):
        logits = jnp.einsum("bwhid,bwhjd->bwhij", q, k) + position + (0 if mask is None else mask[None, :, None])
        return jnp.einsum("bwhij,bwhjd->bwihd", jax.nn.softmax(logits), v).reshape(d_mixed.shape)

    written, derived = (
        jax.vjp(function, q, k, v, position)[1](d_mixed) for function in (lambda *x: attend(*x, mask), plain)
    )
    for ours, theirs in zip(written, derived, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-5)


def test_layer_norm_and_its_written_backward_pass_are_flaxs():
    x, d_output = 3 + 2 * normal(0, 2, 5, 12), normal(1, 2, 5, 12)
    results = []
    for norm in (LayerNorm(12), nnx.LayerNorm(12, epsilon=1e-5, rngs=nnx.Rngs(0))):
        norm.scale[...], norm.bias[...] = normal(2, 12), normal(3, 12)
        gradients = nnx.grad(lambda norm, x: (norm(x) * d_output).sum(), argnums=(0, 1))(norm, x)
        results.append([norm(x), *jax.tree.leaves(gradients)])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(6, 4, 8), (6, 8, 4), (600_000, 4, 4)])
def test_a_dense_layers_written_backward_pass(tokens, inputs, outputs):
    layer, x, d_output = (
        Dense(inputs, outputs, "float32", nnx.Rngs(0)),
        normal(0, tokens, inputs),
        normal(1, tokens, outputs),
    )
    d_layer, d_x = nnx.jit(nnx.grad(lambda layer, x, d: (layer(x) * d).sum(), argnums=(0, 1)))(layer, x, d_output)
    np.testing.assert_allclose(d_layer.kernel[...], x.T.astype(float) @ d_output, atol=1e-4 * tokens**0.5)
    np.testing.assert_allclose(d_x, d_output @ np.asarray(layer.kernel[...]).T, atol=1e-6)


def test_gelu_and_its_slope_are_the_exact_ones():
    x = np.linspace(-12, 12, 999, dtype=np.float32)
    np.testing.assert_allclose(gelu(x), x * scipy.special.ndtr(x), atol=2e-6)
    slope = scipy.special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    np.testing.assert_allclose(jax.jit(jax.grad(lambda x: gelu(x).sum()))(x), slope, atol=2e-6)


def test_overlap_at_its_limits():
    assert head_overlap(np.eye(4, dtype=np.float32).reshape(1, 2, 2, 4)) == 0
    assert head_overlap(np.ones((1, 2, 2, 4), np.float32)) == pytest.approx(1)
    assert head_overlap(np.ones((1, 2, 2, 1), np.float32)) == head_overlap(None) == 0
    assert np.isfinite(jax.grad(head_overlap)(np.zeros((1, 2, 2, 4), np.float32))).all()


def test_the_papers_widths():
    architecture = Architecture(AbcSwinSpec("base"), SoftmaxSpec(), 224)
    shapes = expected_shapes(architecture)
    widths = [shapes[f"backbone.trunk.stages.{stage}.blocks.0.attn.proj.kernel"][0] for stage in range(4)]
    assert widths == [144, 288, 576, 1152]
    assert [stage.blocks[0].attn.heads for stage in blank_model(architecture).backbone.trunk.stages] == [
        4,
        8,
        16,
        32,
    ]
    assert sum("convs" in name and name.endswith("kernel") for name in shapes) == 8


@pytest.mark.parametrize(("branch", "heads", "width"), [(False, 4, 64), (True, 0, 72), (True, 1, 72), (True, 5, 72)])
def test_ablations(branch, heads, width):
    spec = AbcSwinSpec("nano", branch, heads)
    features = jax.eval_shape(lambda: spec.build(56, Compute(), nnx.Rngs(0))(np.zeros((2, 56, 56, 3), "f"), None))
    assert features.pooled.shape == (2, width)
    assert (0 if features.head_maps is None else features.head_maps.shape[-1]) == heads * branch
