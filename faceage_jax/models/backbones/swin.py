"""Defines the Swin Transformer (Liu et al., 2021) in two parts, so that ABC-Swin can add channels in between."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from faceage_jax.models import target
from faceage_jax.models.interface import Compute, FeatureMap, Keys, Link, Table, fold_in, follow
from faceage_jax.models.layers import padded_attention
from faceage_jax.models.layers.attention import attend, split_heads
from faceage_jax.models.layers.basic import Dense, dropout, gelu, pad_to_multiple, run_block
from faceage_jax.models.layers.norms import LayerNorm
from faceage_jax.models.layers.windows import Windows

PATCH = 4


@dataclasses.dataclass(frozen=True)
class SwinSize:
    embed: int
    depths: tuple[int, ...]
    heads: tuple[int, ...]


SIZES = {
    "nano": SwinSize(32, (2, 2), (2, 4)),
    "tiny": SwinSize(96, (2, 2, 6, 2), (3, 6, 12, 24)),
    "base": SwinSize(128, (2, 2, 18, 2), (4, 8, 16, 32)),
}


class PatchEmbedding(nnx.Module):
    def __init__(self, width: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.proj = Dense(PATCH * PATCH * 3, width, dtype, rngs, std=0.1)
        # Without a bias, the norm would make a flat dark patch and a darker one the same token.
        self.proj.bias = nnx.Param(jnp.linspace(-2, 2, width))
        self.norm = LayerNorm(width)

    def __call__(self, images: FeatureMap) -> FeatureMap:
        side = images.shape[1] // PATCH
        patches = images.reshape(-1, side, PATCH, side, PATCH * 3).swapaxes(2, 3)
        return self.norm(self.proj(patches.reshape(-1, side, side, PATCH * PATCH * 3)))


class WindowAttention(nnx.Module):
    """Window attention with a learned position bias for each head and offset, which does not depend on the query."""

    def __init__(self, width: int, heads: int, windows: Windows, dtype: str, rngs: nnx.Rngs) -> None:
        self.heads, self.windows = heads, windows
        self.qkv = Dense(width, 3 * width, dtype, rngs)
        self.proj = Dense(width, width, dtype, rngs)
        span = 2 * windows.size - 1
        self.position_bias = Table(0.02 * jax.random.normal(rngs.params(), (span, span, heads)))

    def __call__(self, x: FeatureMap, norm: LayerNorm) -> FeatureMap:
        """Attends over `norm(x)`."""
        if target.platform() == "gpu":
            qkv = norm.then(self.qkv, x)
            return self.proj(padded_attention.attend(qkv, self.heads, self.windows, bias=self._bias()[0, 0]))
        q, k, v = split_heads(self.qkv(self.windows.partition(norm(x))), self.heads)
        return self.windows.merge(self.proj(attend(q, k, v, self._bias(), self.windows.mask())))

    def _bias(self) -> Float[Array, "1 1 heads tokens tokens"]:
        # Swin's table is indexed by query minus key. Looking it up by multiplication with one-hot rows
        # spares the backward pass a scatter.
        size = self.windows.size
        pick = np.eye(2 * size - 1, dtype=np.float32)[self.windows.offsets().T]
        bias = jnp.einsum("ika,abh,jlb->hijkl", pick, self.position_bias[...], pick, precision="highest")
        return bias.reshape(1, 1, self.heads, size**2, size**2)


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, windows: Windows, drop_path: float, dtype: str, rngs: nnx.Rngs) -> None:
        self.drop_path = drop_path
        self.norm1 = LayerNorm(width)
        self.attn = WindowAttention(width, heads, windows, dtype, rngs)
        self.norm2 = LayerNorm(width)
        self.fc1 = Dense(width, 4 * width, dtype, rngs)
        self.fc2 = Dense(4 * width, width, dtype, rngs)

    def __call__(self, x: FeatureMap, keys: Keys) -> FeatureMap:
        x += dropout(self.attn(x, self.norm1), self.drop_path, fold_in(keys, 0), whole=True)
        hidden = gelu(self.norm2.then(self.fc1, x))
        return x + dropout(self.fc2(hidden), self.drop_path, fold_in(keys, 1), whole=True)


class PatchMerging(nnx.Module):
    def __init__(self, width: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.norm = LayerNorm(4 * width)
        self.reduction = Dense(4 * width, 2 * width, dtype, rngs, bias=False)

    def __call__(self, x: FeatureMap) -> FeatureMap:
        x = pad_to_multiple(x, 2)
        side, width = x.shape[1] // 2, x.shape[-1]
        # The four neighbours go column by column, as in the published weights.
        x = x.reshape(-1, side, 2, side, 2, width).transpose(0, 1, 3, 4, 2, 5)
        return self.norm.then(self.reduction, x.reshape(-1, side, side, 4 * width))


class Stage(nnx.Module):
    def __init__(self, merge: PatchMerging | None, blocks: list[Block], remat: bool) -> None:
        self.merge, self.blocks, self.remat = merge, nnx.List(blocks), remat

    def __call__(self, x: FeatureMap, keys: Keys) -> FeatureMap:
        return follow(self.links(), x, keys)

    def links(self) -> list[Link]:
        def run(block: Block, merges: bool, x: FeatureMap, keys: Keys) -> FeatureMap:
            return run_block(block, self.merge(x) if self.merge and merges else x, keys, self.remat)

        first, *rest = self.blocks
        opening = Link([first, *([self.merge] if self.merge else ())], functools.partial(run, first, True))
        return [opening, *(Link([block], functools.partial(run, block, False)) for block in rest)]


class SwinTrunk(nnx.Module):
    """Everything after the patch embedding, for tokens `width` wide on a map of `side` x `side`."""

    def __init__(
        self, size: SwinSize, width: int, side: int, drop_path: float, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        rates = iter(np.linspace(0, drop_path, sum(size.depths)).tolist())
        stages: list[Stage] = []
        for depth, heads in zip(size.depths, size.heads, strict=True):
            merge = None
            if stages:
                merge = PatchMerging(width, compute.dtype, rngs)
                width, side = 2 * width, -(-side // 2)
            blocks = [
                Block(width, heads, Windows.over(side, index % 2 == 1), next(rates), compute.dtype, rngs)
                for index in range(depth)
            ]
            stages.append(Stage(merge, blocks, compute.remat))
        self.stages = nnx.List(stages)
        self.norm = LayerNorm(width)
        self.width = width

    def __call__(self, x: FeatureMap, keys: Keys) -> Float[Array, "batch width"]:
        for index, stage in enumerate(self.stages):
            x = stage(x, fold_in(keys, index))
        return self.pool(x, keys)

    def pool(self, x: FeatureMap, keys: Keys) -> Float[Array, "batch width"]:
        return self.norm(x.astype(jnp.float32)).mean((1, 2))
