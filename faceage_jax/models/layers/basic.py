"""Defines small layers that several models share."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from faceage_jax.models import target
from faceage_jax.models.interface import FeatureMap, Keys, Link

_LARGE_KERNEL = 1 << 15  # Up to it, rounding the inputs is a large share of a product's time.
_CHEAP_TO_TRANSPOSE = 1 << 21  # Values that a CPU's cache holds.


def cpu_barrier[Tree](arrays: Tree) -> Tree:
    """On a CPU, makes XLA compute all of `arrays` as they are written before it uses any."""
    return jax.lax.optimization_barrier(arrays) if target.platform() == "cpu" else arrays


class Dense(nnx.Linear):
    """A linear layer that flattens the tokens to a matrix, whose gradient XLA computes much faster on a CPU."""

    bfloat16_product = False

    def __init__(
        self, inputs: int, outputs: int, dtype: str, rngs: nnx.Rngs, *, bias: bool = True, std: float = 0.02
    ) -> None:
        init = nnx.initializers.normal(std)
        super().__init__(inputs, outputs, use_bias=bias, dtype=dtype, kernel_init=init, dot_general=_dot, rngs=rngs)

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:  # type: ignore[override]
        tokens = x.reshape(-1, x.shape[-1])
        if self.bfloat16_product and self.kernel.size > _LARGE_KERNEL:
            y = bfloat16_product(tokens, self.kernel[...]) + (0 if self.bias is None else self.bias[...][None])
        else:
            y = super().__call__(tokens)
        return y.reshape(*x.shape[:-1], -1)


Matrix = Float[Array, "rows columns"]


def _dot(x: Matrix, kernel: Matrix, *dimensions: Any, **defaults: Any) -> Matrix:
    """Replaces Flax's `dot_general`, whose other arguments never vary here."""
    return _plain_product(x, kernel)


@jax.custom_vjp
def _plain_product(x: Matrix, kernel: Matrix) -> Matrix:
    """Multiplies with a custom gradient, because on a CPU the derived one is slow and keeps its inputs for long."""
    return x @ kernel


def _plain_backward(kept: tuple[Matrix, Matrix], d_output: Matrix) -> tuple[Matrix, Matrix]:
    (x, d_output), kernel = cpu_barrier((kept[0], d_output)), kept[1]
    # The fastest kernels need a transposed copy on the left, so the narrower factor goes there.
    if x.shape[1] > d_output.shape[1]:
        d_kernel = cpu_barrier(cpu_barrier(d_output.T) @ x).T
    else:
        d_kernel = (cpu_barrier(x.T) if x.size <= _CHEAP_TO_TRANSPOSE else x.T) @ d_output
    return cpu_barrier((d_output @ kernel.T, d_kernel))


_plain_product.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _plain_backward)


@jax.custom_vjp
def bfloat16_product(x: Matrix, kernel: Matrix) -> Matrix:
    """Multiplies in bfloat16, with a custom gradient because the derived one would multiply in float32."""
    return _forward(x, kernel)[0]


def _product(left: Matrix, right: Matrix, summed: str = "ik,kj") -> Matrix:
    return jnp.einsum(f"{summed}->ij", left, right, preferred_element_type=jnp.float32)


def _forward(x: Matrix, kernel: Matrix) -> tuple[Matrix, tuple[Matrix, Matrix]]:
    rounded = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return _product(*rounded), rounded


def _backward(rounded: tuple[Matrix, Matrix], d_output: Matrix) -> tuple[Matrix, Matrix]:
    """Computes the gradients without any factor straight from a transpose, which XLA would widen to float32."""
    (x, kernel), d_output = rounded, d_output.astype(jnp.bfloat16)
    if len(x) > x.shape[1] > d_output.shape[1]:  # Then this way transposes much less.
        d_kernel = cpu_barrier(_product(_transposed_copy(d_output), x)).T
    else:
        d_kernel = _product(_transposed_copy(x), d_output)
    return _product(d_output, kernel, "ik,jk"), d_kernel


def _transposed_copy(matrix: Matrix) -> Matrix:
    shape = matrix.shape[::-1]
    return cpu_barrier(matrix.T.reshape(1, *shape)).reshape(shape)  # Reshapes keep the rows' sharding.


bfloat16_product.defvjp(_forward, _backward)


@jax.custom_vjp
def gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Computes the exact GELU. JAX's own uses erfc, which takes longer and keeps more for the backward pass."""
    exact = x.astype(jnp.float32)
    return (0.5 * exact * (1 + jax.lax.erf(exact * 0.5**0.5))).astype(x.dtype)


def _gelu_backward(x: Float[Array, "..."], d_output: Float[Array, "..."]) -> tuple[Float[Array, "..."]]:
    exact = x.astype(jnp.float32)
    below = 0.5 * (1 - jax.lax.erf(exact * -(0.5**0.5)))  # Mirrored, or XLA would store the forward pass's erf.
    density = jnp.exp(-0.5 * jnp.square(exact)) * (2 * jnp.pi) ** -0.5
    return ((d_output * (below + exact * density)).astype(x.dtype),)


gelu.defvjp(lambda x: (gelu(x), x), _gelu_backward)


def convolution(
    inputs: int, outputs: int, size: int, dtype: str, rngs: nnx.Rngs, *, stride: int = 1, bias: bool = True
) -> nnx.Conv:
    # Padding is spelt out because SAME pads a strided convolution on one side only.
    init = nnx.initializers.variance_scaling(2.0, "fan_in", "normal")
    return nnx.Conv(
        inputs,
        outputs,
        (size, size),
        stride,
        padding=size // 2,
        use_bias=bias,
        dtype=dtype,
        kernel_init=init,
        rngs=rngs,
    )


def dropout(x: Float[Array, "batch ..."], rate: float, keys: Keys, *, whole: bool = False) -> Float[Array, "batch ..."]:
    """Drops single values, or with `whole` all of an image's (stochastic depth)."""
    if keys is None or not rate:
        return x
    shape = (1,) * (x.ndim - 1) if whole else x.shape[1:]
    kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, shape))(keys)
    return x * (kept / (1 - rate)).astype(x.dtype)


def channel_means(x: FeatureMap) -> Float[Array, "batch channels"]:
    if target.platform() == "onnx":  # Unlike a sum, a pooling lets the layers before it stay channels-first.
        return nnx.avg_pool(x, window_shape=x.shape[1:3]).reshape(-1, x.shape[-1])
    return x.mean((1, 2), dtype=jnp.float32)


def pad_to_multiple(x: FeatureMap, multiple: int) -> FeatureMap:
    below, right = -x.shape[1] % multiple, -x.shape[2] % multiple
    return jnp.pad(x, ((0, 0), (0, below), (0, right), (0, 0))) if below or right else x


def run_block(block: nnx.Module, x: FeatureMap, keys: Keys, remat: bool) -> FeatureMap:
    def run(block: nnx.Module, x: FeatureMap, keys: Keys) -> FeatureMap:
        return block(x, keys)  # type: ignore[operator]

    return (nnx.remat(run) if remat else run)(block, x, keys)


def block_link(block: nnx.Module, remat: bool) -> Link:
    return Link([block], lambda x, keys: run_block(block, x, keys, remat))
