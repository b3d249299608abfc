"""Any backbone with any head, and the description from which the pair is built."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from faceage_jax.ages import AgeScale
from faceage_jax.errors import UserError
from faceage_jax.models.abc_swin import AbcSwinSpec
from faceage_jax.models.forest import ForestSpec
from faceage_jax.models.interface import Compute, Estimate, FeatureMap, Features, Keys, Outputs, fold_in
from faceage_jax.models.resnext import ResNeXtSpec
from faceage_jax.models.softmax_head import SoftmaxSpec

Images = UInt8[Array, "batch res res 3"]
BackboneSpec = AbcSwinSpec | ResNeXtSpec
HeadSpec = SoftmaxSpec | ForestSpec

BACKBONES: dict[str, type[BackboneSpec]] = {"abc_swin": AbcSwinSpec, "resnext": ResNeXtSpec}
HEADS: dict[str, type[HeadSpec]] = {"softmax": SoftmaxSpec, "forest": ForestSpec}
_NAMES = {spec: name for name, spec in [*BACKBONES.items(), *HEADS.items()]}

_IMAGENET_MEAN = 255 * np.array([[[[0.485, 0.456, 0.406]]]], np.float32)
_IMAGENET_STD = 255 * np.array([[[[0.229, 0.224, 0.225]]]], np.float32)


@dataclasses.dataclass(frozen=True)
class Architecture:
    backbone: BackboneSpec
    head: HeadSpec
    res: int
    scale: AgeScale = dataclasses.field(default_factory=AgeScale)
    flip_average: bool = False  # Estimate from the face and its mirror image.
    median: bool = False  # Answer with the distribution's median, not its mean.

    def __post_init__(self) -> None:
        if self.res % 4 or not 28 <= self.res <= 512:
            raise UserError(f"res is {self.res}. Set it to a multiple of 4 from 28 to 512, such as 112 or 224.")

    def to_json(self) -> dict[str, Any]:
        stored = dataclasses.asdict(self)
        for part in ("backbone", "head"):
            stored[part] = {"name": _NAMES[type(getattr(self, part))], **stored[part]}
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        backbone, head = dict(stored["backbone"]), dict(stored["head"])
        return cls(
            BACKBONES[backbone.pop("name")](**backbone),
            HEADS[head.pop("name")](**head),
            stored["res"],
            AgeScale.from_json(stored["scale"]),
            stored["flip_average"],
            stored.get("median", False),
        )

    def __str__(self) -> str:
        backbone, head = _NAMES[type(self.backbone)], _NAMES[type(self.head)]
        return f"{backbone} {self.backbone.size} with a {head} head, {self.res} px"


class AgeModel(nnx.Module):
    def __init__(self, architecture: Architecture, compute: Compute, rngs: nnx.Rngs) -> None:
        self.architecture, self.dtype = architecture, compute.dtype
        self.backbone = architecture.backbone.build(architecture.res, compute, rngs)
        self.head = architecture.head.build(self.backbone.width, architecture.scale, rngs)

    def __call__(self, images: Images, keys: Keys = None) -> tuple[Outputs, Features]:
        features = self.backbone(normalise(images).astype(self.dtype), fold_in(keys, 0))
        return self.head(features.pooled.astype(jnp.float32), fold_in(keys, 1)), features

    def estimate(self, images: Images) -> Estimate:
        """Years, or for age groups the index of the most probable one."""
        if self.architecture.flip_average:
            # Each image sits next to its mirror, so the pair stays on one device.
            pairs = jnp.stack([images, images[:, :, ::-1]], 1).reshape(-1, *images.shape[1:])
            both = self.head.estimate(self(pairs)[0])
            age, probabilities = (part.reshape(-1, 2, *part.shape[1:]).mean(1) for part in both)
        else:
            age, probabilities = self.head.estimate(self(images)[0])
        if self.architecture.scale.groups:
            age = probabilities.argmax(-1).astype(jnp.float32)
        elif self.architecture.median:
            age = _median(probabilities, self.architecture.scale)
        return Estimate(age, probabilities)


def _median(probabilities: Float[Array, "batch bins"], scale: AgeScale) -> Float[Array, " batch"]:
    """With each age's mass spread evenly from half a year below it to half a year above."""
    before = jnp.cumsum(probabilities, axis=-1) - probabilities
    passed = jnp.clip((0.5 - before) / jnp.maximum(probabilities, 1e-9), 0, 1).sum(-1)
    return jnp.clip(scale.first + passed - 0.5, scale.first, scale.last)


def normalise(images: Images) -> FeatureMap:
    return (images.astype(jnp.float32) - _IMAGENET_MEAN) / _IMAGENET_STD
