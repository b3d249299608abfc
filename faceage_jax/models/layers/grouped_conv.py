"""Defines a grouped 3x3 convolution with one parameter layout and a form for each platform."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from faceage_jax.models import target
from faceage_jax.models.interface import FeatureMap

Kernel = Float[Array, "3 3 group_width channels"]

_SLICE = 16  # Channels in each dense convolution of the block-diagonal form.


class GroupedConv(nnx.Module):
    def __init__(self, channels: int, groups: int, stride: int, rngs: nnx.Rngs) -> None:
        shape = (3, 3, channels // groups, channels)
        self.stride = stride
        self.kernel = nnx.Param(jax.random.normal(rngs.params(), shape) * math.sqrt(2 / math.prod(shape[:3])))

    def __call__(self, x: FeatureMap) -> FeatureMap:
        kernel = self.kernel[...].astype(x.dtype)
        if target.platform() == "cpu":  # XLA's own grouped convolution has a very slow backward pass there.
            return block_diagonal(x, kernel, self.stride)
        if target.platform() == "onnx":  # ONNX Runtime's fast kernels need groups of whole slices.
            return native(x, widen_groups(kernel, _slice_width(kernel)), self.stride)
        # XLA does not split a grouped convolution over the batch: every device would gather and convolve all images.
        return target.on_each_device(functools.partial(native, stride=self.stride), x, kernel)


def native(x: FeatureMap, kernel: Kernel, stride: int) -> FeatureMap:
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        ((1, 1), (1, 1)),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
    )


def block_diagonal(x: FeatureMap, kernel: Kernel, stride: int) -> FeatureMap:
    """Computes the grouped convolution as dense convolutions over slices of the channels."""
    channels, width = x.shape[-1], _slice_width(kernel)
    slices = zip(
        jnp.split(x, channels // width, -1), jnp.split(widen_groups(kernel, width), channels // width, -1), strict=True
    )
    return jnp.concatenate([native(part, dense, stride) for part, dense in slices], -1)


def _slice_width(kernel: Kernel) -> int:
    group_width, channels = kernel.shape[2:]
    return math.gcd(channels, math.lcm(_SLICE, group_width))


def widen_groups(kernel: Kernel, width: int) -> Kernel:
    """Returns an equivalent kernel with groups that are `width` wide. The old groups lie on its diagonal."""
    group_width, channels = kernel.shape[2:]
    own = np.arange(width)[:, None] // group_width == np.arange(channels)[None, :] % width // group_width
    return jnp.tile(kernel, (1, 1, width // group_width, 1)) * own[None, None]
