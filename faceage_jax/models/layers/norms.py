"""Defines LayerNorm and BatchNorm so that training stores and rereads as little as possible.

Statistics are float32 whatever the compute type.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from faceage_jax.models import target
from faceage_jax.models.interface import FeatureMap
from faceage_jax.models.layers.basic import Dense, cpu_barrier

_EPSILON = 1e-5
_MOMENTUM = 0.1

Tokens = Float[Array, "tokens width"]
Vector = Float[Array, " width"]
Kept = tuple[Tokens, Float[Array, "tokens 1"], Vector]


class LayerNorm(nnx.Module):
    def __init__(self, width: int, epsilon: float = _EPSILON) -> None:
        self.epsilon = epsilon
        self.scale, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return _layer_norm(x.reshape(-1, x.shape[-1]), self.scale[...], self.bias[...], self.epsilon).reshape(x.shape)

    def then(self, dense: Dense, x: Float[Array, "... width"]) -> Float[Array, "... outputs"]:
        """Computes `dense(self(x))`. A GPU applies the scale and bias to the small kernel, and not to every token."""
        if target.platform() != "gpu" or dense.bfloat16_product:
            return dense(self(x))
        kernel, normal = dense.kernel[...], jax.checkpoint(self._standardised)(x)
        bias = (self.bias[...][:, None] * kernel).sum(0) + (0 if dense.bias is None else dense.bias[...])
        kernel = (self.scale[...][:, None] * kernel).astype(x.dtype)
        return (normal.reshape(-1, len(kernel)) @ kernel + bias.astype(x.dtype)[None]).reshape(*x.shape[:-1], -1)

    def _standardised(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        centred = x.astype(jnp.float32) - x.mean(-1, jnp.float32, keepdims=True)
        return (centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + self.epsilon)).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _layer_norm(x: Tokens, scale: Vector, bias: Vector, epsilon: float) -> Tokens:
    return _layer_norm_forward(x, scale, bias, epsilon)[0]


def _layer_norm_forward(x: Tokens, scale: Vector, bias: Vector, epsilon: float) -> tuple[Tokens, Kept]:
    exact = x.astype(jnp.float32)
    mean = exact.mean(-1, keepdims=True)
    inverse_spread = jax.lax.rsqrt(jnp.square(exact - mean).mean(-1, keepdims=True) + epsilon)
    normal = (exact - mean) * inverse_spread
    return (normal * scale[None] + bias[None]).astype(x.dtype), (normal.astype(x.dtype), inverse_spread, scale)


def _layer_norm_backward(epsilon: float, kept: Kept, d_output: Tokens) -> tuple[Tokens, Vector, Vector]:
    # Without the barrier XLA spreads `inverse_spread` over the width once for both passes, and stores that.
    (normal, inverse_spread, scale), d_output = cpu_barrier((kept, d_output))
    normal, exact = normal.astype(jnp.float32), d_output.astype(jnp.float32)
    d_normal = exact * scale[None]
    removed = d_normal.mean(-1, keepdims=True) + normal * (d_normal * normal).mean(-1, keepdims=True)
    return (inverse_spread * (d_normal - removed)).astype(d_output.dtype), (exact * normal).sum(0), exact.sum(0)


_layer_norm.defvjp(_layer_norm_forward, _layer_norm_backward)


class BatchNorm(nnx.Module):
    """Batch normalisation. Under jit, the mean of a sharded batch is global, so no device axis is named."""

    def __init__(self, width: int) -> None:
        self.scale, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))
        self.mean, self.var = nnx.BatchStat(jnp.zeros(width)), nnx.BatchStat(jnp.ones(width))

    def __call__(self, x: FeatureMap, frozen: bool) -> FeatureMap:
        return self.fitted_to(x, frozen)(x)

    def fitted_to(self, x: FeatureMap, frozen: bool) -> Callable[[FeatureMap], FeatureMap]:
        """Computes the statistics, and returns the function that applies them."""
        pixels = _pixels(x)
        mean, var = self.mean[...], self.var[...]
        if not frozen:
            mean = pixels.mean(0)
            var = jnp.maximum(jnp.square(pixels).mean(0) - jnp.square(mean), 0)
            self.mean[...] += _MOMENTUM * (mean - self.mean[...])
            self.var[...] += _MOMENTUM * (var - self.var[...])
        # As one multiply-add per pixel, the backward pass needs the input and nothing else of its size.
        gain = self.scale[...] * jax.lax.rsqrt(var + _EPSILON)
        shift = self.bias[...] - mean * gain
        if target.platform() == "onnx":  # Without a reshape between them, it folds into the convolution before it.
            return lambda x: x * gain + shift
        return lambda x: (_pixels(x) * gain[None] + shift[None]).astype(x.dtype).reshape(x.shape)


def _pixels(x: FeatureMap) -> Tokens:
    return x.reshape(-1, x.shape[-1]).astype(jnp.float32)
