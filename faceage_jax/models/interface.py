"""A model is a backbone (image to features) and a head (features to a distribution over ages).

Each is built from a spec: a frozen dataclass whose fields are the part's section of the config.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Key

from faceage_jax.ages import AgeScale
from faceage_jax.distribution import Estimate
from faceage_jax.io.hub import Published

# Training has one random key for each image, and evaluation has None. With a key for each image,
# dropout is the same however the batch is divided over devices and micro-batches.
Keys = Key[Array, " batch"] | None
FeatureMap = Float[Array, "batch height width channels"]
Outputs = Float[Array, "batch units"]
Ages = Float[Array, " batch"]
Labels = Float[Array, "batch 2"]  # From and to, in the units of the model's scale. Equal for an exact age.
NamedArrays = Mapping[str, np.ndarray]
Stages = Sequence[Iterable[nnx.Module]]


@dataclasses.dataclass(frozen=True)
class Compute:
    """The precision and memory settings with which a model is computed. Parameters are always float32."""

    dtype: str = "float32"
    remat: bool = False  # Recompute each block in the backward pass, to save memory.
    bfloat16_products: bool = False  # Large dense layers round their inputs, and give float32 results.

    @property
    def name(self) -> str:
        return "mixed" if self.bfloat16_products else self.dtype


class Table(nnx.Param):
    """A parameter that gets no weight decay although it has several axes, such as a table of positions."""


class Features(NamedTuple):
    pooled: Float[Array, "batch width"]
    penalty: Float[Array, ""] | float = 0.0  # Added to the loss.
    logs: dict[str, Float[Array, ""]] | None = None
    head_maps: Float[Array, "batch height width heads"] | None = None  # For explanations.


class Link(NamedTuple):
    modules: Sequence[nnx.Module]
    apply: Callable[[Any, Keys], Any]


class Backbone(nnx.Module):
    width: int

    def __call__(self, images: FeatureMap, keys: Keys) -> Features:
        raise NotImplementedError

    def stages_in_order(self) -> Stages:
        """Groups the modules for `optimizer.stage_decay`. A module that is in no stage learns at the full rate."""
        return []

    def links(self) -> list[Link]:
        """Returns the backbone as a chain of the stem, each block and the pooling, which `train_blocks` cuts."""
        return [Link([self], lambda images, keys: self(images, keys).pooled)]


class Head(nnx.Module):
    # For state that gradients do not train, `refit` is called every `refit_every` steps on `refit_samples` images.
    refit_every: int = 0
    refit_samples: int = 0

    def __call__(self, features: Float[Array, "batch width"], keys: Keys) -> Outputs:
        raise NotImplementedError

    def estimate(self, outputs: Outputs) -> Estimate:
        raise NotImplementedError

    def loss(self, outputs: Outputs, ages: Ages) -> Float[Array, " batch"]:
        raise NotImplementedError

    def range_loss(self, outputs: Outputs, inside: Bool[Array, "batch bins"]) -> Float[Array, " batch"]:
        """Takes the place of `loss` for a label that is a range."""
        return -jnp.log((self.estimate(outputs).probabilities * inside).sum(-1) + 1e-12)

    def start_from(self, ages: Float[np.ndarray, " images"]) -> None:
        """Fits a new head to the training labels, before it has seen an image."""

    def inherit(self, trained: "Head") -> bool:
        """Copies weights from a trained head of another shape or range, and returns False if none fit."""
        return False

    def refit(self, outputs: Outputs, labels: Labels, mask: Bool[Array, " batch"]) -> None:
        raise NotImplementedError


class BackboneSpec:
    """The settings of a backbone. A field named `size` takes the config's size."""

    name: ClassVar[str]
    # These apply to RGB values from 0 to 1. The defaults are ImageNet's.
    input_mean: ClassVar[tuple[float, float, float]] = (0.485, 0.456, 0.406)
    input_std: ClassVar[tuple[float, float, float]] = (0.229, 0.224, 0.225)

    def build(self, res: int, compute: Compute, rngs: nnx.Rngs) -> Backbone:
        raise NotImplementedError

    def published(self) -> Published | None:
        """Returns the weights that a run starts from by default."""
        return None

    def convert(self, fresh: NamedArrays, stored: NamedArrays, published: bool) -> NamedArrays:
        """Converts a weight file's arrays to replace those in `fresh`. `published` is true for the default file."""
        return {name: stored[name] for name in fresh}

    def resize(self, name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Fits an array that was trained at another resolution to the new shape."""
        return array


class HeadSpec:
    name: ClassVar[str]

    def build(self, width: int, scale: AgeScale, rngs: nnx.Rngs) -> Head:
        raise NotImplementedError


def fold_in(keys: Keys, salt: int) -> Keys:
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, salt)


def follow(links: Sequence[Link], x: Any, keys: Keys) -> Any:
    for index, link in enumerate(links):
        x = link.apply(x, fold_in(keys, index))
    return x
