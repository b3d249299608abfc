"""SigLIP's image encoder (Zhai et al., 2023) is a ViT without a class token, pooled by attention."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from faceage_jax.errors import UserError
from faceage_jax.io.hub import Published
from faceage_jax.models.backbones import siglip_weights
from faceage_jax.models.interface import (
    Backbone,
    BackboneSpec,
    Compute,
    FeatureMap,
    Features,
    Keys,
    Link,
    NamedArrays,
    Stages,
    Table,
    follow,
)
from faceage_jax.models.layers.attention import attend, split_heads
from faceage_jax.models.layers.basic import Dense, block_link
from faceage_jax.models.layers.norms import LayerNorm
from faceage_jax.models.registry import register

PATCH = 16
_EPSILON = 1e-6

Tokens = Float[Array, "batch tokens width"]


@dataclasses.dataclass(frozen=True)
class SiglipSize:
    width: int
    depth: int
    heads: int
    res: int  # The resolution that its weights were trained at.
    published: Published | None = None


_BASE = Published(
    "google/siglip-base-patch16-224",
    "2c63cb7d1f2e95ba501893cbb8faeb4ea9a3af295498d35097126228659c2af8",
    "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
)
_V2_BASE = Published(
    "google/siglip2-base-patch16-224",
    "612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b",
    "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
)
_V2_LARGE = Published(
    "google/siglip2-large-patch16-256",
    "fa34f822f016dbb167d8d0e3a8af99b5e199aa28573360d4295252b9ec418e2a",
    "787800c8990e6f058423089178e718139608408c",
)
SIZES = {
    "nano": SiglipSize(32, 2, 2, 64),
    "base": SiglipSize(768, 12, 12, 224, _BASE),
    "v2_base": SiglipSize(768, 12, 12, 224, _V2_BASE),  # SigLIP 2 (Tschannen et al., 2025) has the same encoder.
    "v2_large": SiglipSize(1024, 24, 16, 256, _V2_LARGE),
}


@register("siglip")
@dataclasses.dataclass(frozen=True)
class SiglipSpec(BackboneSpec):
    size: str
    input_mean = input_std = (0.5, 0.5, 0.5)

    def __post_init__(self) -> None:
        if self.size not in SIZES:
            raise UserError(f"SigLIP has no size {self.size!r}. Choose from {', '.join(SIZES)}.")

    def build(self, res: int, compute: Compute, rngs: nnx.Rngs) -> "Siglip":
        if res % PATCH:
            raise UserError(f"res is {res}. For SigLIP, set it to a multiple of {PATCH}, best {SIZES[self.size].res}.")
        return Siglip(SIZES[self.size], res, compute, rngs)

    def published(self) -> Published | None:
        return SIZES[self.size].published

    def convert(self, fresh: NamedArrays, stored: NamedArrays, published: bool) -> NamedArrays:
        arrays = siglip_weights.convert(fresh, stored)
        return {name: self.resize(name, array, fresh[name].shape) for name, array in arrays.items()}

    def resize(self, name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        resizes = name == "embedding.position" and len(array) != shape[0]
        return siglip_weights.resize_positions(array, shape[0]) if resizes else array


class PatchEmbedding(nnx.Module):
    def __init__(self, width: int, res: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.proj = Dense(PATCH * PATCH * 3, width, dtype, rngs)
        self.position = Table(0.02 * jax.random.normal(rngs.params(), ((res // PATCH) ** 2, width)))

    def __call__(self, images: FeatureMap) -> Tokens:
        side = images.shape[1] // PATCH
        patches = images.reshape(-1, side, PATCH, side, PATCH * 3).swapaxes(2, 3)
        tokens = self.proj(patches.reshape(-1, side * side, PATCH * PATCH * 3))
        return tokens + self.position[...][None].astype(tokens.dtype)


class Mlp(nnx.Module):
    def __init__(self, width: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.fc1 = Dense(width, 4 * width, dtype, rngs)
        self.fc2 = Dense(4 * width, width, dtype, rngs)

    def __call__(self, x: Tokens) -> Tokens:
        return self.fc2(jax.nn.gelu(self.fc1(x), approximate=True))


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.norm1 = LayerNorm(width, _EPSILON)
        self.qkv = Dense(width, 3 * width, dtype, rngs)
        self.proj = Dense(width, width, dtype, rngs)
        self.norm2 = LayerNorm(width, _EPSILON)
        self.mlp = Mlp(width, dtype, rngs)

    def __call__(self, x: Tokens, keys: Keys) -> Tokens:
        # The whole image is one window, and position is already in the tokens.
        q, k, v = split_heads(self.qkv(self.norm1(x))[:, None], self.heads)
        no_position = jnp.zeros((1, 1, self.heads, x.shape[1], x.shape[1]))
        x += self.proj(attend(q, k, v, no_position, None)[:, 0])
        return x + self.mlp(self.norm2(x))


class Pooling(nnx.Module):
    """Attention pooling with one learned query. It returns SigLIP's image embedding, joined to the mean token."""

    def __init__(self, width: int, heads: int, dtype: str, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.norm1 = LayerNorm(width, _EPSILON)
        self.probe = Table(jax.random.normal(rngs.params(), (1, width)))
        self.query, self.key, self.value, self.proj = (Dense(width, width, dtype, rngs) for _ in range(4))
        self.norm2 = LayerNorm(width, _EPSILON)
        self.mlp = Mlp(width, dtype, rngs)

    def __call__(self, x: Tokens) -> Float[Array, "batch 2*width"]:
        tokens = self.norm1(x)
        q = self.query(self.probe[...]).reshape(self.heads, -1)
        k, v = (part(tokens).reshape(*x.shape[:2], *q.shape) for part in (self.key, self.value))
        weights = jax.nn.softmax(jnp.einsum("hd,bthd->bht", q * q.shape[-1] ** -0.5, k).astype(jnp.float32))
        pooled = self.proj(jnp.einsum("bht,bthd->bhd", weights.astype(v.dtype), v).reshape(-1, 1, x.shape[-1]))
        pooled += self.mlp(self.norm2(pooled))
        return jnp.concatenate([pooled[:, 0].astype(jnp.float32), x.astype(jnp.float32).mean(1)], -1)


class Siglip(Backbone):
    def __init__(self, size: SiglipSize, res: int, compute: Compute, rngs: nnx.Rngs) -> None:
        self.width, self.remat = 2 * size.width, compute.remat
        self.embedding = PatchEmbedding(size.width, res, compute.dtype, rngs)
        self.blocks = nnx.List([Block(size.width, size.heads, compute.dtype, rngs) for _ in range(size.depth)])
        self.pooling = Pooling(size.width, size.heads, compute.dtype, rngs)

    def __call__(self, images: FeatureMap, keys: Keys) -> Features:
        return Features(follow(self.links(), images, keys))

    def links(self) -> list[Link]:
        stem, pooling = (
            Link([self.embedding], lambda x, _: self.embedding(x)),
            Link([self.pooling], lambda x, _: self.pooling(x)),
        )
        return [stem, *(block_link(block, self.remat) for block in self.blocks), pooling]

    def stages_in_order(self) -> Stages:
        return [link.modules for link in self.links()[:-1]]
