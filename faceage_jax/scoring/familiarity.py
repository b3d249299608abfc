"""Whether a face is like those that a model's intervals were calibrated on. Only averages of them are kept."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float

from faceage_jax.faces.quality import Quality
from faceage_jax.scoring.uncertainty import People

Embeddings = Float[np.ndarray, "faces width"]

UNLIKE_SHARE = 0.05  # Of faces that are just like the calibration's, so many are taken for unlike.
MOST_PHOTOS = 1000  # More would add nothing.
WIDEST = 3.0
_POOR_SHARE = 0.02
_LEAST_PHOTOS, _DIRECTIONS, _PARTS = 20, 8, 5


class Cloud(NamedTuple):
    """A Gaussian with a few long axes, and one width in all other directions."""

    mean: Float[np.ndarray, " width"]
    deviation: Float[np.ndarray, " width"]
    axes: Float[np.ndarray, "axes width"]
    variances: Float[np.ndarray, " axes+1"]  # Along each axis, then across them.

    @classmethod
    def fit(cls, embeddings: Embeddings) -> Self:
        mean, deviation = embeddings.mean(0), embeddings.std(0)
        deviation = deviation + 0.1 * deviation.mean() + 1e-9  # A unit that is nearly dead must not decide alone.
        standard, count = (embeddings - mean) / deviation, min(_DIRECTIONS, len(embeddings) // 4, len(mean) // 2)
        squares, mixes = np.linalg.eigh(standard @ standard.T)
        squares, axes = squares[::-1].clip(1e-6), mixes.T[::-1][:count] @ standard
        variances = np.append(squares[:count], squares[count:].sum() / (len(mean) - count)) / len(embeddings)
        return cls(mean, deviation, axes / np.sqrt(squares[:count, None]), variances)

    def distances(self, embeddings: Embeddings) -> Float[np.ndarray, " faces"]:
        standard = (embeddings - self.mean) / self.deviation
        along = np.square(standard @ self.axes.T)
        return np.sqrt((np.c_[along, np.square(standard).sum(1) - along.sum(1)] / self.variances).sum(1))


@dataclasses.dataclass(frozen=True)
class Familiarity:
    """The defaults, for a model that has no such record, are those of ordinary portraits."""

    usual: Quality = Quality(0.43, 235)  # noqa: RUF009
    poor: Quality = Quality(0.23, 100)  # noqa: RUF009
    cloud: Cloud | None = None
    reach: float = 0.0  # The distance from the cloud beyond which a face is unlike.

    @classmethod
    def fit(cls, embeddings: Embeddings, qualities: list[Quality], people: People) -> Self:
        """Each face's distance is from a cloud of other people's."""
        distinct, numbers = np.unique(people, return_inverse=True)
        if len(people) < _LEAST_PHOTOS or len(distinct) < _PARTS:
            return cls()
        held = [numbers % _PARTS == part for part in range(_PARTS)]
        distances = np.concatenate([Cloud.fit(embeddings[~own]).distances(embeddings[own]) for own in held])
        usual, poor = (Quality(*np.quantile(qualities, at, 0, method="lower").tolist()) for at in (0.5, _POOR_SHARE))
        reach = np.quantile(distances, 1 - UNLIKE_SHARE, method="higher")
        return cls(usual, poor, Cloud.fit(embeddings), float(reach))

    def unlike(self, embeddings: Embeddings) -> Bool[np.ndarray, " faces"]:
        return self.cloud.distances(embeddings) > self.reach if self.cloud else np.zeros(len(embeddings), bool)

    def widening(self, quality: Quality) -> float:
        """For the interval of a face with less detail or light than nearly all had. It is a rule of thumb."""
        shortfalls = [
            usual / max(own, 1e-6)
            for own, usual, poor in zip(quality, self.usual, self.poor, strict=True)
            if own < min(poor, 0.7 * usual)
        ]
        return min(max(shortfalls, default=1.0) ** 0.75, WIDEST)


def note(unlike: int, faces: int) -> str | None:
    """Of many faces it can be told more surely than of one."""
    if unlike < 2 * UNLIKE_SHARE * faces + 2 * (UNLIKE_SHARE * faces) ** 0.5 + 2:
        return None
    return (
        f"{unlike:,} of {faces:,} faces are unlike those that the model was calibrated on, where {UNLIKE_SHARE:.0%} "
        "would be chance. The intervals of the others may be too narrow as well. `faceage calibrate` refits them."
    )
