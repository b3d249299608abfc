"""ABC-Swin (Shi et al., 2023) adds the ABC branch's channels to Swin's after the patch embedding."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx

from faceage_jax.errors import UserError
from faceage_jax.io.hub import Published
from faceage_jax.models.backbones import swin, swin_weights
from faceage_jax.models.backbones.abc_branch import AbcBranch, head_overlap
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
)
from faceage_jax.models.registry import register

MAX_HEADS = 32
_IMAGENET = {
    "tiny": Published("timm/swin_tiny_patch4_window7_224.ms_in1k"),
    "base": Published("timm/swin_base_patch4_window7_224.ms_in22k_ft_in1k"),
}


@register("abc_swin")
@dataclasses.dataclass(frozen=True)
class AbcSwinSpec(BackboneSpec):
    size: str
    branch: bool = True  # False is plain Swin.
    heads: int = 4
    diversity_weight: float = 0.0
    drop_path: float = 0.0

    def __post_init__(self) -> None:
        if self.size not in swin.SIZES:
            raise UserError(f"ABC-Swin has no size {self.size!r}. Choose from {', '.join(swin.SIZES)}.")
        if not 0 <= self.heads <= MAX_HEADS:
            raise UserError(f"model.abc_swin.heads is {self.heads}. Set it from 0 to {MAX_HEADS}.")
        if not 0 <= self.drop_path < 1:
            raise UserError(f"model.abc_swin.drop_path is {self.drop_path}. Set it from 0 to below 1.")

    def build(self, res: int, compute: Compute, rngs: nnx.Rngs) -> "AbcSwin":
        return AbcSwin(self, res, compute, rngs)

    def published(self) -> Published | None:
        return _IMAGENET.get(self.size)

    def convert(self, fresh: NamedArrays, stored: NamedArrays, published: bool) -> NamedArrays:
        return swin_weights.convert(swin.SIZES[self.size], self.branch, fresh, stored)

    def resize(self, name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return swin_weights.resize_position_bias(array, shape[0]) if name.endswith("position_bias") else array


class AbcSwin(Backbone):
    def __init__(self, spec: AbcSwinSpec, res: int, compute: Compute, rngs: nnx.Rngs) -> None:
        size, side = swin.SIZES[spec.size], res // swin.PATCH
        added = size.embed // 8 if spec.branch else 0
        branch_width = 16 if spec.size == "nano" else 32
        self.diversity_weight = spec.diversity_weight
        self.embedding = swin.PatchEmbedding(size.embed, compute.dtype, rngs)
        self.branch = AbcBranch(branch_width, added, spec.heads, side, compute.dtype, rngs) if added else None
        self.trunk = swin.SwinTrunk(size, size.embed + added, side, spec.drop_path, compute, rngs)
        self.width = self.trunk.width

    def __call__(self, images: FeatureMap, keys: Keys) -> Features:
        tokens = self.embedding(images)
        if self.branch is None:
            return Features(self.trunk(tokens, keys))
        added, energy = self.branch(images)
        overlap = head_overlap(energy)
        pooled = self.trunk(jnp.concatenate([tokens, added], -1), keys)
        return Features(pooled, self.diversity_weight * overlap, {"head_overlap": overlap}, energy)

    def stages_in_order(self) -> Stages:
        return [[self.embedding], *([stage] for stage in self.trunk.stages)]

    def links(self) -> list[Link]:
        def stem(images: FeatureMap, keys: Keys) -> FeatureMap:
            return jnp.concatenate([self.embedding(images), *(self.branch(images)[:1] if self.branch else ())], -1)

        stem_modules = [self.embedding, *([self.branch] if self.branch else ())]
        blocks = [link for stage in self.trunk.stages for link in stage.links()]
        return [Link(stem_modules, stem), *blocks, Link([self.trunk.norm], self.trunk.pool)]
