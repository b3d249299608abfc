"""Other ways to attend within windows, for `accelerator.py` to time beside the one that ships.

Neither cuDNN's nor the Pallas kernel has ever run on a GPU, and so the package uses neither. On a CPU a test checks
the padding that they share, and the kernel in Pallas's interpreter.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jaxtyping import Array, Float

from faceage_jax.models.interface import FeatureMap
from faceage_jax.models.layers import padded_attention
from faceage_jax.models.layers.attention import Logits, Mask, attend, split_heads
from faceage_jax.models.layers.windows import Windows

Windowed = Float[Array, "batch windows tokens channels"]
Padded = Float[Array, "batch windows padded heads dim"]
Bias = Float[Array, "windows heads padded padded"]

_PADDED = 64  # cuDNN needs an even number of tokens, and Triton a power of two.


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


@jax.custom_vjp
def fused(q: Padded, k: Padded, v: Padded, bias: Bias) -> Padded:
    """One program for each head of each window. The backward pass computes the weights again."""
    return _launch(_forward_kernel, (q,), (bias, q, k, v))[0]


def _fused_backward(kept: tuple[Padded, Padded, Padded, Bias], d_mixed: Padded) -> tuple[Array, ...]:
    q, k, v, bias = kept
    logits = jax.ShapeDtypeStruct((*q.shape[:-1], _PADDED), q.dtype)
    *d_heads, d_logits = _launch(_backward_kernel, (q, k, v, logits), (bias, q, k, v, d_mixed))
    return *d_heads, d_logits.sum(0, dtype=bias.dtype).swapaxes(1, 2)


fused.defvjp(lambda *inputs: (fused(*inputs), inputs), _fused_backward)


def _launch(kernel: Callable[..., None], outputs: tuple[Any, ...], inputs: tuple[Array, ...]) -> Any:
    from jax.experimental.pallas import triton

    def one_head(like: Any) -> pallas.BlockSpec:
        return pallas.BlockSpec((None, None, _PADDED, None, like.shape[-1]), lambda b, w, h: (b, w, 0, h, 0))

    batch, windows, _, heads, _ = inputs[1].shape
    its_bias = pallas.BlockSpec((None, None, _PADDED, _PADDED), lambda b, w, h: (w, h, 0, 0))
    return pallas.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in outputs],
        grid=(batch, windows, heads),
        in_specs=[its_bias, *map(one_head, inputs[1:])],
        out_specs=list(map(one_head, outputs)),
        compiler_params=triton.CompilerParams(),
        interpret=jax.default_backend() == "cpu",
    )(*inputs)


_product = functools.partial(jnp.dot, preferred_element_type=jnp.float32)


def _weights(bias: Any, q: Any, k: Any) -> Array:
    logits = _product(q[...], k[...].T) * q.shape[-1] ** -0.5 + bias[...]
    raised = jnp.exp(logits - logits.max(-1, keepdims=True))
    return raised / raised.sum(-1, keepdims=True)


def _forward_kernel(bias: Any, q: Any, k: Any, v: Any, mixed: Any) -> None:
    mixed[...] = _product(_weights(bias, q, k).astype(v.dtype), v[...]).astype(v.dtype)


def _backward_kernel(bias: Any, q: Any, k: Any, v: Any, d_mixed: Any, *results: Any) -> None:
    weights, d_weights, scale = _weights(bias, q, k), _product(d_mixed[...], v[...].T), q.shape[-1] ** -0.5
    d_logits = (weights * (d_weights - (d_weights * weights).sum(-1, keepdims=True))).astype(q.dtype)
    d_q, d_k = _product(d_logits, k[...]) * scale, _product(d_logits.T, q[...]) * scale
    d_v = _product(weights.astype(v.dtype).T, d_mixed[...])
    for result, value in zip(results, (d_q, d_k, d_v, d_logits), strict=True):
        result[...] = value.astype(result.dtype)


ATTENTION: dict[str, Callable[..., FeatureMap]] = {
    "shipped for GPUs": shipped,
    "shipped for CPUs and TPUs": unpadded,
    "padded": functools.partial(padded, functools.partial(library, "xla")),
    "padded, cuDNN (never run before)": functools.partial(padded, functools.partial(library, "cudnn")),
    "padded, Pallas (never run on a GPU before)": functools.partial(padded, fused),
}
