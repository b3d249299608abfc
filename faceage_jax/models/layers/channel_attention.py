"""CA-XTree's local channel attention gates each channel by its neighbours' averages."""

import math

import jax.numpy as jnp
from flax import nnx

from faceage_jax.models.interface import FeatureMap


def adaptive_kernel_size(channels: int) -> int:
    size = int((math.log2(channels) + 1) / 2)
    return size if size % 2 else size + 1


class ChannelAttention(nnx.Module):
    def __init__(self, size: int) -> None:
        self.kernel = nnx.Param(jnp.zeros(size))  # Gates by one half, which imported weights make up for.

    def __call__(self, x: FeatureMap) -> FeatureMap:
        size, channels = self.kernel.shape[0], x.shape[-1]
        means = jnp.pad(x.mean((1, 2), dtype=jnp.float32), ((0, 0), (size // 2, size // 2)))
        mixed = sum(self.kernel[tap] * means[:, tap : tap + channels] for tap in range(size))
        return x * nnx.sigmoid(mixed).astype(x.dtype)[:, None, None]
