"""Defines the model, which joins a backbone and a head, and the architecture from which it is built."""

import dataclasses
import logging
from typing import Any, Self

import jax.numpy as jnp
import msgspec
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, UInt8

from faceage_jax import distribution
from faceage_jax.ages import AgeScale
from faceage_jax.distribution import Estimate, ModelOutput
from faceage_jax.errors import UserError
from faceage_jax.models import registry
from faceage_jax.models.code_digest import code_digest
from faceage_jax.models.interface import BackboneSpec, Compute, Features, HeadSpec, Keys, Link, Outputs, fold_in, follow
from faceage_jax.models.layers.basic import Dense

Images = UInt8[Array, "batch res res 3"]
Frozen = Float[Array, "batch ..."]  # The output of the frozen part of the backbone.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Architecture:
    backbone: BackboneSpec
    head: HeadSpec
    res: int
    scale: AgeScale = dataclasses.field(default_factory=AgeScale)
    flip_average: bool = False  # Estimate from the face and its mirror image.
    median: bool = False  # Answer with the distribution's median, not the head's own estimate.
    train_blocks: int | None = None  # How many of the last blocks are trained. None trains the whole backbone.
    # Hashes of the code of a user's parts. They count in equality, so that an edited part is compiled again.
    code: tuple[str, ...] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        digests = ("" if registry.is_ours(spec) else code_digest(type(spec)) for spec in (self.backbone, self.head))
        object.__setattr__(self, "code", tuple(digests))
        if self.res % 4 or not 28 <= self.res <= 512:
            raise UserError(f"res is {self.res}. Set it to a multiple of 4 from 28 to 512, such as 112 or 224.")
        if self.flip_average and self.train_blocks is not None:
            raise UserError("model.flip_average needs train_blocks=all, since frozen features are of one view.")

    def to_json(self) -> dict[str, Any]:
        stored = dataclasses.asdict(self)
        for kind, code in zip(("backbone", "head"), stored.pop("code"), strict=True):
            stored[kind] = {"name": getattr(self, kind).name, **stored[kind], **({"(code)": code} if code else {})}
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        parts: Any = {kind: _spec_from_json(kind, stored[kind]) for kind in ("backbone", "head")}
        return cls(**stored | parts | {"scale": msgspec.convert(stored["scale"], AgeScale)})

    def __str__(self) -> str:
        backbone = f"{self.backbone.name} {getattr(self.backbone, 'size', '')}".strip()
        return f"{backbone} with {'an' if self.head.name[0] in 'aeio' else 'a'} {self.head.name} head, {self.res} px"


def _spec_from_json(kind: str, stored: dict[str, Any]) -> Any:
    fields: Any = {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
    name, code = fields.pop("name"), fields.pop("(code)", None)
    spec = registry.specs(kind).get(name)
    if spec is None or (code and fields.keys() - {field.name for field in dataclasses.fields(spec)}):
        raise UserError(
            f"This model's {kind}, {name!r}, is not {'as it is ' * bool(spec)}registered. A model folder holds no "
            "code, so name the file that defined it with --parts=FILE.py, or in Python import that file first."
        )
    if code and code != code_digest(spec):
        log.warning("The %s %r may have been trained with other code than is registered now.", kind, name)
    return spec(**fields)


class AgeModel(nnx.Module):
    def __init__(self, architecture: Architecture, compute: Compute, rngs: nnx.Rngs) -> None:
        self.architecture, self.dtype = architecture, compute.dtype
        self.backbone = architecture.backbone.build(architecture.res, compute, rngs)
        self.head = architecture.head.build(self.backbone.width, architecture.scale, rngs)
        if compute.bfloat16_products:
            self.backbone.set_attributes(Dense, bfloat16_product=True, raise_if_not_found=False)

    def __call__(self, inputs: Images | Frozen, keys: Keys = None) -> tuple[Outputs, Features]:
        if inputs.dtype == jnp.uint8:
            features = self.backbone(self._normalised(inputs), fold_in(keys, 0))
        else:
            learning = self.frozen_and_learning()[1]
            features = Features(follow(learning, inputs.astype(self.dtype), fold_in(keys, 0)) if learning else inputs)
        return self.head(features.pooled.astype(jnp.float32), fold_in(keys, 1)), features

    def frozen_part(self, images: Images) -> Frozen:
        return follow(self.frozen_and_learning()[0], self._normalised(images), None).astype(jnp.float32)

    def frozen_and_learning(self) -> tuple[list[Link], list[Link]]:
        links, blocks = self.backbone.links(), self.architecture.train_blocks
        if blocks and blocks > (most := max(0, len(links) - 2)):
            raise UserError(f"train_blocks is {blocks}. Set it from 0 to {most} for this backbone, or to all.")
        cut = 0 if blocks is None else len(links) - (blocks and blocks + 1)  # The pooling learns with the blocks.
        return links[:cut], links[cut:]

    def _normalised(self, images: Images) -> Float[Array, "batch res res 3"]:
        spec = self.architecture.backbone
        mean, std = (255 * np.array([[[values]]], np.float32) for values in (spec.input_mean, spec.input_std))
        return ((images.astype(jnp.float32) - mean) / std).astype(self.dtype)

    def predict(self, images: Images | Frozen) -> ModelOutput:
        """Returns ages in years, or for age groups the index of the most probable group."""
        scale = self.architecture.scale
        if self.architecture.flip_average:
            # Each image sits next to its mirror, so the pair stays on one device.
            pairs = jnp.stack([images, images[:, :, ::-1]], 1).reshape(-1, *images.shape[1:])
            outputs, features = self(pairs)
            both = (*self.head.estimate(outputs), features.pooled)
            age, probabilities, embedding = (part.reshape(-1, 2, *part.shape[1:]).mean(1) for part in both)
        else:
            outputs, features = self(images)
            (age, probabilities), embedding = self.head.estimate(outputs), features.pooled
        if scale.groups:
            age = distribution.likeliest_group(probabilities, scale, scale.groups).astype(jnp.float32)
        elif self.architecture.median:
            age = distribution.median(probabilities, scale)
        return ModelOutput(Estimate(age, probabilities), embedding.astype(jnp.float32))
