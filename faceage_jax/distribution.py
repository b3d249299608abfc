"""Estimates, and what is computed from a distribution over ages. The functions take NumPy's arrays or JAX's."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from faceage_jax.ages import AgeScale, group_ranges

Years = Float[Any, " faces"]
Probabilities = Float[Any, "faces bins"]

COVERAGE = 0.9
_MIN_HALF_WIDTH = 0.5  # Years.


class Estimate(NamedTuple):
    """A model's answer for some faces, in the units of its scale: years, or the index of an age group."""

    age: Years
    probabilities: Probabilities


class ModelOutput(NamedTuple):
    """An estimate, with the features that the backbone gave to the head."""

    estimate: Estimate
    embedding: Float[Any, "faces width"]

    @staticmethod
    def joined(parts: Iterable["ModelOutput"]) -> "ModelOutput":
        columns = zip(*((*part.estimate, part.embedding) for part in parts), strict=True)
        age, probabilities, embedding = map(np.concatenate, columns)
        return ModelOutput(Estimate(age, probabilities), embedding)

    def at(self, faces: Any) -> "ModelOutput":
        return ModelOutput(Estimate(*(array[faces] for array in self.estimate)), self.embedding[faces])


class Spread(NamedTuple):
    """An estimate, and its distances to the 5% and 95% quantiles. Intervals are computed from these alone."""

    age: Years
    below: Years
    above: Years


def quantile(probabilities: Probabilities, level: float | Float[Any, "faces 1"], scale: AgeScale) -> Years:
    """Returns a quantile, taking each age's mass as spread evenly over the year around that age."""
    before = probabilities.cumsum(-1) - probabilities
    return scale.first - 0.5 + ((level - before) / probabilities.clip(1e-9)).clip(0, 1).sum(-1)


def median(probabilities: Probabilities, scale: AgeScale) -> Years:
    return quantile(probabilities, 0.5, scale).clip(scale.first, scale.last)


def mean(probabilities: Probabilities, scale: AgeScale) -> Years:
    return (probabilities * scale.bins[None]).sum(-1)


def shifted(estimate: Estimate, years: float, scale: AgeScale) -> Estimate:
    """Adds `years` to the estimate and its distribution. Mass that would leave the scale stays at its end."""
    if not years:
        return estimate
    moves = (1 - abs((scale.bins + years).clip(scale.first, scale.last)[:, None] - scale.bins[None])).clip(0)
    return Estimate((estimate.age + years).clip(scale.first, scale.last), estimate.probabilities @ moves)


def partly_moved(
    probabilities: Probabilities, share: Float[Any, "faces 1"], moves: Float[Any, "bins bins"]
) -> Probabilities:
    """Moves a `share` of each distribution. A row of `moves` says where the mass of one age goes."""
    return (1 - share) * probabilities + share * (probabilities @ moves)


def rescaled(probabilities: Probabilities, source: AgeScale, target: AgeScale) -> Probabilities:
    """Moves a distribution to another scale. Each age goes to the nearest age or group of `target`."""
    if source == target:
        return probabilities
    low, high = group_ranges(target.groups).T if target.groups else (target.bins, target.bins)
    nearest = abs(source.bins[:, None] - source.bins[:, None].clip(low, high)).argmin(1)
    return probabilities @ (target.bins[nearest, None] == target.bins).astype("float32")


def spread(estimate: Estimate, scale: AgeScale) -> Spread:
    age, tail = estimate.age, (1 - COVERAGE) / 2
    low, high = (quantile(estimate.probabilities, level, scale) for level in (tail, 1 - tail))
    return Spread(age, (age - low).clip(_MIN_HALF_WIDTH), (high - age).clip(_MIN_HALF_WIDTH))


def bins_inside(ranges: Float[Any, "ranges 2"], scale: AgeScale) -> Bool[Any, "ranges bins"]:
    return (ranges[:, :1] - 1 < scale.bins[None]) & (scale.bins[None] < ranges[:, 1:] + 1)


def likeliest_group(probabilities: Probabilities, scale: AgeScale, groups: tuple[str, ...]) -> Int[Any, " faces"]:
    """Returns the index of the most probable of `groups`. A model of age groups chooses among its own."""
    if scale.groups:
        return probabilities.argmax(-1)
    return (probabilities @ bins_inside(group_ranges(groups), scale).T.astype("float32")).argmax(-1)
