"""Other ways to attend within windows, for `accelerator.py` to time beside the one that ships.

cuDNN's has never run on a GPU, and so the package does not use it. On a CPU, a test checks the padding that it needs.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from faceage_jax.models.interface import FeatureMap
from faceage_jax.models.layers import padded_attention
from faceage_jax.models.layers.attention import Logits, Mask, attend, split_heads
from faceage_jax.models.layers.windows import Windows

Windowed = Float[Array, "batch windows tokens channels"]
Padded = Float[Array, "batch windows padded heads dim"]
Bias = Float[Array, "windows heads padded padded"]

_PADDED = 64  # cuDNN needs an even number of tokens.


def shipped(qkv: FeatureMap, position: Logits, windows: Windows) -> FeatureMap:
    return padded_attention.attend(qkv, position.shape[2], windows, bias=position[0, 0])


def unpadded(qkv: FeatureMap, position: Logits, windows: Windows) -> FeatureMap:
    return windows.merge(attend(*split_heads(windows.partition(qkv), position.shape[2]), position, windows.mask()))


def padded(mix: Callable[..., Padded], qkv: FeatureMap, position: Logits, windows: Windows) -> FeatureMap:
    return windows.merge(_padded(mix, windows.partition(qkv), position, windows.mask()))


def _padded(mix: Callable[..., Padded], qkv: Windowed, position: Logits, mask: Mask) -> Windowed:
    batch, windows, tokens = qkv.shape[:3]
    heads, added = position.shape[2], (0, _PADDED - tokens)
    bias = jnp.broadcast_to(position[0] + (0 if mask is None else mask[:, None]), (windows, heads, tokens, tokens))
    bias = jnp.pad(bias, ((0, 0), (0, 0), (0, 0), added), constant_values=-1e9)  # No token attends to the padding.
    bias = jnp.pad(bias, ((0, 0), (0, 0), added, (0, 0)))
    qkv = jnp.pad(qkv, ((0, 0), (0, 0), added, (0, 0))).reshape(batch, windows, _PADDED, 3 * heads, -1)
    return mix(*jnp.split(qkv, 3, 3), bias)[:, :, :tokens].reshape(batch, windows, tokens, -1)


def library(implementation: Any, q: Padded, k: Padded, v: Padded, bias: Bias) -> Padded:
    """Each window counts as further heads, so that one bias serves the whole batch."""
    batch, windows, _, heads, dim = q.shape
    q, k, v = (part.swapaxes(1, 2).reshape(batch, _PADDED, -1, dim) for part in (q, k, v))
    bias = bias.reshape(1, -1, _PADDED, _PADDED).astype(q.dtype)
    mixed = jax.nn.dot_product_attention(q, k, v, bias, implementation=implementation)
    return mixed.reshape(batch, _PADDED, windows, heads, dim).swapaxes(1, 2)


ATTENTION: dict[str, Callable[..., FeatureMap]] = {
    "shipped for GPUs": shipped,
    "shipped for CPUs and TPUs": unpadded,
    "padded": functools.partial(padded, functools.partial(library, "xla")),
    "padded, cuDNN (never run before)": functools.partial(padded, functools.partial(library, "cudnn")),
}
