"""Attention-based convolution (ABC) is a shallow convolution, followed by two layers of window attention."""

import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from faceage_jax.models import target
from faceage_jax.models.interface import FeatureMap, Table
from faceage_jax.models.layers import padded_attention
from faceage_jax.models.layers.attention import Heads, Logits, attend, split_heads
from faceage_jax.models.layers.basic import Dense, convolution
from faceage_jax.models.layers.norms import LayerNorm
from faceage_jax.models.layers.windows import WINDOW, Windows

HeadMaps = Float[Array, "batch height width heads"]


class ShallowConvolution(nnx.Module):
    """Eight 3x3 convolutions with ReLU, and a 2x2 max-pool after the second and the fourth."""

    def __init__(self, width: int, dtype: str, rngs: nnx.Rngs) -> None:
        widths = (3, *[width // 4] * 2, *[width // 2] * 2, *[width] * 4)
        self.convs = nnx.List([convolution(*pair, 3, dtype, rngs) for pair in itertools.pairwise(widths)])

    def __call__(self, x: FeatureMap) -> FeatureMap:
        for number, conv in enumerate(self.convs, start=1):
            x = nnx.relu(conv(x))
            if number in (2, 4):
                side = x.shape[1] // 2
                x = x.reshape(-1, side, 2, side, 2, x.shape[-1]).max((2, 4))
        return x


class RelativeAttention(nnx.Module):
    """Window attention whose position logits depend on the query.

    The logits are q_i . (k_j + r_w[jx - ix] + r_h[jy - iy]) / sqrt(d). The heads are returned without a projection.
    """

    def __init__(self, width: int, heads: int, dim: int, windows: Windows, dtype: str, rngs: nnx.Rngs) -> None:
        self.heads, self.windows = heads, windows
        self.norm = LayerNorm(width)
        self.qkv = Dense(width, 3 * heads * dim, dtype, rngs, std=width**-0.5)
        self.row_offsets, self.column_offsets = (
            Table(jax.random.normal(rngs.params(), (2 * WINDOW - 1, dim)) * dim**-0.5) for _ in range(2)
        )

    def __call__(self, x: FeatureMap) -> FeatureMap:
        if target.platform() == "gpu":
            rows, columns = self._offset_vectors()
            offsets = jnp.concatenate([rows.repeat(len(rows), 0), jnp.tile(columns, (len(rows), 1, 1))], 1)
            return padded_attention.attend(self.norm.then(self.qkv, x), self.heads, self.windows, offsets=offsets)
        q, k, v = split_heads(self.qkv(self.windows.partition(self.norm(x))), self.heads)
        return self.windows.merge(attend(q, k, v, self._position_logits(q), self.windows.mask()))

    def _offset_vectors(self) -> tuple[Float[Array, "size size dim"], Float[Array, "size size dim"]]:
        """Returns a vector for each pair of rows of a window, and one for each pair of columns."""
        offsets = self.windows.offsets() + WINDOW - self.windows.size
        return self.row_offsets[offsets], self.column_offsets[offsets]

    def _position_logits(self, q: Heads) -> Logits:
        size, (rows, columns) = self.windows.size, self._offset_vectors()
        vectors = rows[:, None, :, None] + columns[None, :, None, :]
        return jnp.einsum("bwhid,ijd->bwhij", q, vectors.reshape(size**2, size**2, -1).astype(q.dtype))


class AbcBranch(nnx.Module):
    """The ABC branch. With no heads, it is only the convolution."""

    def __init__(self, width: int, outputs: int, heads: int, side: int, dtype: str, rngs: nnx.Rngs) -> None:
        dim = width // 2
        self.heads = heads
        self.convolution = ShallowConvolution(width, dtype, rngs)
        if heads:
            self.regular = RelativeAttention(width, heads, dim, Windows.over(side, False), dtype, rngs)
            self.regular_proj = Dense(heads * dim, width, dtype, rngs)
            self.shifted = RelativeAttention(width, heads, dim, Windows.over(side, True), dtype, rngs)
        # It starts small, so that a pretrained Swin starts near what it computed alone.
        self.proj = Dense(heads * dim or width, outputs, dtype, rngs)

    def __call__(self, images: FeatureMap) -> tuple[FeatureMap, HeadMaps | None]:
        """Returns the branch's output, and each head's energy per pixel in the last layer."""
        x = self.convolution(images)
        if not self.heads:
            return self.proj(x), None
        x = self.shifted(x + self.regular_proj(self.regular(x)))
        by_head = x.astype(jnp.float32).reshape(*x.shape[:3], self.heads, -1)
        return self.proj(x), jnp.square(by_head).sum(-1)


def head_overlap(energy: HeadMaps | None) -> Float[Array, ""]:
    """Returns the diversity loss, the mean cosine between two heads' maps. It is 0 if disjoint, and 1 if equal."""
    if energy is None or (heads := energy.shape[-1]) < 2:
        return jnp.zeros(())
    # Dividing by the peak first keeps a faint map from underflowing, and so from looking disjoint.
    energy /= jax.lax.stop_gradient(energy.max((1, 2), keepdims=True)) + 1e-30
    unit = energy * jax.lax.rsqrt(jnp.square(energy).sum((1, 2), keepdims=True) + 1e-12)
    cross_terms = jnp.square(unit.sum(-1)) - jnp.square(unit).sum(-1)
    return cross_terms.sum((1, 2)).mean() / (heads * (heads - 1))
