import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx
from support import normal

from faceage_jax.errors import UserError
from faceage_jax.models.backbones.resnext import Bottleneck, ResNeXtSpec
from faceage_jax.models.layers import grouped_conv
from faceage_jax.models.layers.channel_attention import ChannelAttention, adaptive_kernel_size
from faceage_jax.models.layers.norms import BatchNorm


@pytest.mark.parametrize(
    ("channels", "groups", "stride"), [(64, 16, 1), (64, 8, 2), (128, 2, 2), (16, 8, 1), (48, 4, 1)]
)
def test_both_grouped_convolutions_agree_with_their_gradients(channels, groups, stride):
    x, kernel = normal(0, 2, 5, 5, channels), normal(1, 3, 3, channels // groups, channels) / 8

    def results(convolve):
        out, pull_back = jax.vjp(lambda x, kernel: convolve(x, kernel, stride), x, kernel)
        return out, *pull_back(normal(2, *out.shape))

    forms = (jax.jit(results, static_argnums=0)(form) for form in (grouped_conv.block_diagonal, grouped_conv.native))
    for ours, xlas in zip(*forms, strict=True):
        np.testing.assert_allclose(ours, xlas, atol=5e-5)


def test_channel_attention_is_a_zero_padded_convolution_of_the_means():
    layer, kernel, x = ChannelAttention(5), normal(0, 5), normal(1, 2, 3, 3, 16)
    layer.kernel.set_value(kernel)
    gates = scipy.special.expit([np.correlate(means, kernel, "same") for means in x.mean((1, 2))])
    np.testing.assert_allclose(layer(x), x * gates[:, None, None], atol=1e-6)
    assert [adaptive_kernel_size(channels) for channels in (256, 512, 1024, 2048)] == [5, 5, 5, 7]


def test_batch_norm_trains_on_the_batch_and_remembers_it():
    layer, x = BatchNorm(3), 2 + 3 * normal(0, 4, 5, 5, 3)
    mean, var = x.mean((0, 1, 2)), x.var((0, 1, 2))
    np.testing.assert_allclose(layer(x, False), (x - mean) / np.sqrt(var + 1e-5), atol=1e-5)
    np.testing.assert_allclose(layer(x, True), (x - 0.1 * mean) / np.sqrt(0.9 + 0.1 * var + 1e-5), atol=1e-5)


def test_a_blocks_gradient_is_the_slope_of_its_output():
    spec, keys = ResNeXtSpec("nano", cardinality=4), jax.random.split(jax.random.key(0), 2)
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Bottleneck(spec, 8, 16, 2, "float32", nnx.Rngs(0))))
    arrays = jax.tree.map(lambda like: jax.device_put(normal(like.size, *like.shape)), shapes)

    @jax.jit
    def loss(x):
        return (nnx.merge(graph, arrays, copy=True)(x, keys) * normal(1, 2, 2, 2, 32)).sum()

    x, direction = normal(2, 2, 4, 4, 8), normal(3, 2, 4, 4, 8)
    slope = (loss(x + 1e-3 * direction) - loss(x - 1e-3 * direction)) / 2e-3
    np.testing.assert_allclose((jax.jit(jax.grad(loss))(x) * direction).sum(), slope, rtol=0.01)


@pytest.mark.parametrize("cardinality", [0, 12, 256])
def test_cardinality_must_divide_the_width(cardinality):
    with pytest.raises(UserError, match="does not divide the width 128"):
        ResNeXtSpec("base", cardinality)
