"""Computes multi-head attention with position logits, for Swin and the ABC branch.

The backward pass is written out because XLA runs the derived one at half the speed on a CPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from faceage_jax.models.layers.basic import cpu_barrier

Heads = Float[Array, "batch windows heads tokens dim"]
Logits = Float[Array, "#batch #windows heads tokens tokens"]
Mask = Float[np.ndarray, "windows tokens tokens"] | None
Kept = tuple[Heads, Heads, Heads, Logits, Logits]


def split_heads(qkv: Float[Array, "batch windows tokens channels"], heads: int) -> tuple[Heads, Heads, Heads]:
    """Returns the scaled queries, the keys and the values."""
    q, k, v = (part.reshape(*part.shape[:3], heads, -1).swapaxes(2, 3) for part in jnp.split(qkv, 3, -1))
    return q * q.shape[-1] ** -0.5, k, v


def attend(
    q: Heads, k: Heads, v: Heads, position: Logits, mask: Mask
) -> Float[Array, "batch windows tokens heads*dim"]:
    """Computes attention. `position` has logits for each window of each image, or one table for them all."""
    mixed = _mix(q, k, v, position.astype(jnp.float32), mask).swapaxes(2, 3)
    return mixed.reshape(*mixed.shape[:3], -1)


@jax.custom_vjp
def _mix(q: Heads, k: Heads, v: Heads, position: Logits, mask: Mask) -> Heads:
    return _forward(q, k, v, position, mask)[0]


def _forward(q: Heads, k: Heads, v: Heads, position: Logits, mask: Mask) -> tuple[Heads, Kept]:
    logits = (q @ k.mT).astype(jnp.float32) + position
    if mask is not None:
        logits += mask[None, :, None]
    weights = jax.nn.softmax(logits)
    return weights.astype(v.dtype) @ v, (q, k, v, position, weights)


def _backward(kept: Kept, d_mixed: Heads) -> tuple[Heads, Heads, Heads, Logits, None]:
    q, k, v, position, weights = kept
    d_weights = (d_mixed @ v.mT).astype(jnp.float32)
    d_position = d_logits = weights * (d_weights - (d_weights * weights).sum(-1, keepdims=True))
    if position.shape != d_logits.shape:
        rows = d_logits.reshape(-1, position.size)  # A CPU sums few long rows fastest as a product.
        d_position = jnp.matmul(jnp.ones(len(rows)), rows, precision="highest").reshape(position.shape)
    d_logits, weights = d_logits.astype(q.dtype), weights.astype(v.dtype)
    return d_logits @ k, _over_queries(d_logits, q), _over_queries(weights, d_mixed), d_position, None


def _over_queries(pairs: Logits, by_query: Heads) -> Heads:
    """Computes `pairs.mT @ by_query`. A CPU's fast kernels need the summed axis last in memory on the left."""
    left = by_query.mT
    left = cpu_barrier(left.reshape(*left.shape[:2], -1, left.shape[-1])).reshape(left.shape)  # One copy, not two.
    return (left @ pairs).mT


_mix.defvjp(_forward, _backward)
