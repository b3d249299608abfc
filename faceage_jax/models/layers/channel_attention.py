"""CA-XTree's local channel attention gates each channel by its neighbours' averages."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from faceage_jax.models import target
from faceage_jax.models.interface import FeatureMap
from faceage_jax.models.layers.basic import channel_means


def adaptive_kernel_size(channels: int) -> int:
    size = int((math.log2(channels) + 1) / 2)
    return size if size % 2 else size + 1


class ChannelAttention(nnx.Module):
    def __init__(self, size: int) -> None:
        self.kernel = nnx.Param(jnp.zeros(size))  # Gates by one half, which imported weights make up for.

    def __call__(self, x: FeatureMap) -> FeatureMap:
        if target.platform() == "onnx":  # One operator in place of three for each tap.
            convolved = jax.lax.conv(channel_means(x)[:, None], self.kernel[...][None, None], (1,), "SAME")
            return x * nnx.sigmoid(convolved)[:, None]
        size, channels = self.kernel.shape[0], x.shape[-1]
        means = jnp.pad(channel_means(x), ((0, 0), (size // 2, size // 2)))
        mixed = sum(self.kernel[tap] * means[:, tap : tap + channels] for tap in range(size))
        return x * nnx.sigmoid(mixed).astype(x.dtype)[:, None, None]
