"""Computes window attention on accelerators, where memory traffic and not arithmetic limits the speed.

Tensor cores need sizes that are multiples of 8. XLA would pad the operands of every product separately, and copy the
map again to shift it, to cut it into windows and to split the heads. Here one gather does all of that, and everything
stays padded until a second gather puts the result back.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from faceage_jax.models.interface import FeatureMap
from faceage_jax.models.layers.windows import MASKED, Windows

Heads = Float[Array, "batch windows heads slots dim"]  # A slot holds a token of the window, or padding.
Weights = Float[Array, "batch windows heads slots slots"]
Bias = Float[Array, "#windows #heads slots slots"]

_MULTIPLE = 8


def attend(
    qkv: FeatureMap,
    heads: int,
    windows: Windows,
    *,
    bias: Float[Array, "heads tokens tokens"] | None = None,
    offsets: Float[Array, "tokens 2*size dim"] | None = None,
) -> FeatureMap:
    """Computes attention with a position `bias`, or with each query's `offsets` for its window's rows and columns."""
    dim, slots = qkv.shape[-1] // (3 * heads), _rounded_up(windows.size**2)
    q, k, v = _to_heads(qkv, windows, (3, heads, dim))
    if offsets is not None:
        q, k = _with_offsets(q, k, _padded(offsets, slots, 2 * windows.size, q.shape[-1]), windows.size)
    bias = jnp.zeros((1, 1, 1)) if bias is None else _padded(bias, heads, slots, slots)
    mixed = _mix(q, k, v, bias, windows, dim**-0.5)
    return _to_map((mixed,), windows, (1, heads, dim))


def _with_offsets(q: Heads, k: Heads, offsets: Float[Array, "slots 2*size dim"], size: int) -> tuple[Heads, Heads]:
    """Appends each query's products with its offsets, and each key's row and column as one-hot vectors."""
    products = (q[..., None, :].astype(jnp.float32) * offsets[None, None, None]).sum(-1).astype(q.dtype)
    one_hot = np.concatenate([np.eye(size)[places] for places in np.divmod(np.arange(size**2), size)], 1)
    extra = q.shape[-2], _rounded_up(2 * size)
    places = jnp.broadcast_to(_padded(jnp.asarray(one_hot, k.dtype), *extra), (*k.shape[:3], *extra))
    return jnp.concatenate([q, _padded(products, *extra)], -1), jnp.concatenate([k, places], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _mix(q: Heads, k: Heads, v: Heads, bias: Bias, windows: Windows, scale: float) -> Heads:
    return _mix_forward(q, k, v, bias, windows, scale)[0]


def _mix_forward(q: Heads, k: Heads, v: Heads, bias: Bias, windows: Windows, scale: float) -> tuple[Heads, tuple]:
    products = q @ k.mT
    weights = _softmax(products, bias, windows, scale).astype(v.dtype)
    return weights @ v, (q, k, v, bias, products, weights)


def _softmax(products: Weights, bias: Bias, windows: Windows, scale: float) -> Weights:
    slots, tokens = products.shape[-1], windows.size**2
    mask = np.zeros((windows.across**2, 1, slots, slots), np.float32)
    mask[..., tokens:] = MASKED
    if (own := windows.mask()) is not None:
        mask[:, 0, :tokens, :tokens] = own
    return jax.nn.softmax(products.astype(jnp.float32) * scale + jax.lax.optimization_barrier(bias[None] + mask)[None])


def _mix_backward(windows: Windows, scale: float, kept: tuple, d_mixed: Heads) -> tuple[Heads, Heads, Heads, Bias]:
    q, k, v, bias, products, weights = kept
    # Computing the softmax again lets XLA do all of this in one kernel. The barriers keep it from storing float32.
    products, d_weights = jax.lax.optimization_barrier((products, d_mixed @ v.mT))
    exact, d_weights = _softmax(products, bias, windows, scale), d_weights.astype(jnp.float32)
    d_logits = exact * (d_weights - (d_weights * exact).sum(-1, keepdims=True))
    d_products = jax.lax.optimization_barrier((scale * d_logits).astype(q.dtype))
    d_bias = d_products.sum((0, 1), jnp.float32) / scale if bias.size > 1 else jnp.zeros_like(bias)
    over_queries = functools.partial(jnp.einsum, "...ij,...id->...jd")
    return d_products @ k, over_queries(d_products, q), over_queries(weights, d_mixed), d_bias


_mix.defvjp(_mix_forward, _mix_backward)

Channels = tuple[int, int, int]  # A map's channels as parts (queries, keys and values), heads and dimensions.


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _to_heads(x: FeatureMap, windows: Windows, channels: Channels) -> tuple[Heads, ...]:
    pixels = x.reshape(x.shape[0], windows.side**2, *channels)
    gathered = jnp.take(pixels, _pixel_in_slot(windows), 1, mode="fill", fill_value=0)
    parts = (gathered[:, :, :, part].swapaxes(2, 3) for part in range(channels[0]))
    return tuple(_padded(part, _rounded_up(channels[2])) for part in parts)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _to_map(parts: tuple[Heads, ...], windows: Windows, channels: Channels) -> FeatureMap:
    stacked = jnp.stack([part[..., : channels[2]].swapaxes(2, 3) for part in parts], 3)
    slot_of_pixel = np.argsort(_pixel_in_slot(windows), None)[: windows.side**2]
    pixels = jnp.take(stacked.reshape(stacked.shape[0], -1, *channels), slot_of_pixel, 1, mode="clip")
    return pixels.reshape(pixels.shape[0], windows.side, windows.side, -1)


# Each is the transpose of the other. The derived backward pass would be a scatter.
_to_heads.defvjp(lambda *inputs: (_to_heads(*inputs), None), lambda w, c, _, d_parts: (_to_map(d_parts, w, c),))
_to_map.defvjp(lambda *inputs: (_to_map(*inputs), None), lambda w, c, _, d_map: (_to_heads(d_map, w, c),))


def _pixel_in_slot(windows: Windows) -> np.ndarray:
    """Returns the number of the pixel in each slot of each window. Padding has a number beyond the map."""
    side, size, across = windows.side, windows.size, windows.across
    pixels = np.pad(np.arange(side**2).reshape(side, side), (0, across * size - side), constant_values=side**2)
    cut = np.roll(pixels, -windows.shift, (0, 1)).reshape(across, size, across, size).swapaxes(1, 2)
    return np.pad(cut.reshape(-1, size**2), ((0, 0), (0, -(size**2) % _MULTIPLE)), constant_values=side**2)


def _padded(x: Array, *sizes: int) -> Array:
    """Pads the last axes with zeros to `sizes`."""
    wanted = (*x.shape[: -len(sizes)], *sizes)
    return jnp.pad(x, [(0, size - own) for size, own in zip(wanted, x.shape, strict=True)])


def _rounded_up(size: int) -> int:
    return size + -size % _MULTIPLE
