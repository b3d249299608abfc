"""Checks whether a face is out of distribution, using only stored statistics of the calibration faces."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int

from faceage_jax.data.leakage.graph import FOLDS, person_folds
from faceage_jax.faces.quality import Quality
from faceage_jax.scoring.age_limits import AgeLimited
from faceage_jax.scoring.uncertainty import People

Points = Float[np.ndarray, "faces width"]

FALSE_ALARMS = 0.05  # The share of in-distribution faces that the check flags.
TAIL = FALSE_ALARMS / 2  # The share that each of the two Gaussians flags.
WIDEST = 3.0  # The largest factor by which a poor face widens its interval.
_POOR_SHARE = 0.02
_LEAST_PHOTOS, _DIRECTIONS = 20, 8
_STORED_NAMES = ("mean", "deviation", "axes", "variances", "reach")  # The keys of a `Gaussian` in a model folder.


class Gaussian(NamedTuple):
    """A Gaussian with a few principal axes, and one variance in all other directions (probabilistic PCA)."""

    mean: Float[np.ndarray, " width"]
    deviation: Float[np.ndarray, " width"]
    axes: Float[np.ndarray, "axes width"]
    variances: Float[np.ndarray, " axes+1"]  # Along each axis, then across them.
    threshold: Float[np.ndarray, " 1"]  # A point at a greater distance is out of distribution.

    @classmethod
    def cross_validated(cls, points: Points, folds: Int[np.ndarray, " faces"]) -> Self:
        """Fits the Gaussian, and sets its threshold by cross-validation."""
        held_out = [folds == fold for fold in np.unique(folds)]
        distances = np.concatenate([cls.fit(points[~own]).distances(points[own]) for own in held_out])
        return cls.fit(points)._replace(threshold=np.quantile(distances, [1 - TAIL], method="higher"))

    @classmethod
    def fit(cls, points: Points) -> Self:
        mean, deviation = points.mean(0), points.std(0)
        deviation = deviation + 0.1 * deviation.mean() + 1e-9  # A nearly constant feature must not dominate.
        standard, count = (points - mean) / deviation, min(_DIRECTIONS, len(points) // 4, len(mean) // 2)
        # Only the longest axes are wanted. The jitter keeps identical points from stalling the search for them.
        random = np.random.default_rng(0)
        standard = standard + 1e-6 * random.standard_normal(standard.shape)
        _, lengths, axes = scipy.sparse.linalg.svds(standard, count, v0=random.standard_normal(min(standard.shape)))
        across = (np.square(standard).sum() - np.square(lengths).sum()) / (len(mean) - count)
        return cls(mean, deviation, axes, np.append(np.square(lengths), across) / len(points), np.array([np.inf]))

    def distances(self, points: Points) -> Float[np.ndarray, " faces"]:
        standard = (points - self.mean) / self.deviation
        along = np.square(standard @ self.axes.T)
        return np.sqrt((np.c_[along, np.square(standard).sum(1) - along.sum(1)] / self.variances).sum(1))


class Probe(NamedTuple):
    """A linear classifier for one kind of photo that a model is known to get wrong, and that the Gaussians miss."""

    weights: Float[np.ndarray, " width"]
    threshold: Float[np.ndarray, " 1"]

    def flags(self, embeddings: Points) -> Bool[np.ndarray, " faces"]:
        return embeddings @ self.weights > self.threshold


class OodFeatures(NamedTuple):
    """The two descriptions of faces that the check compares."""

    embeddings: Points
    thumbnails: Points


@dataclasses.dataclass(frozen=True)
class OodRecord(AgeLimited):
    """The out-of-distribution record of a model. The defaults describe ordinary portraits."""

    usual: Quality = Quality(0.43, 235)  # noqa: RUF009
    poor: Quality = Quality(0.23, 100)  # noqa: RUF009
    gaussians: tuple[Gaussian, ...] = ()  # One for each field of `OodFeatures`, or none if there were too few photos.
    probe: Probe | None = None

    @classmethod
    def fit(cls, features: OodFeatures, qualities: list[Quality], people: People) -> Self:
        if len(people) < _LEAST_PHOTOS or len(np.unique(people)) < FOLDS:
            return cls()
        usual, poor = (Quality(*np.quantile(qualities, at, 0, method="lower").tolist()) for at in (0.5, _POOR_SHARE))
        return cls(usual, poor, tuple(Gaussian.cross_validated(points, person_folds(people)) for points in features))

    @classmethod
    def from_stored(cls, record: dict[str, Any], arrays: dict[str, np.ndarray], prefix: str = "") -> Self:
        kinds = [prefix + kind for kind in OodFeatures._fields if f"{prefix}{kind}.mean" in arrays]
        gaussians = tuple(Gaussian(*(arrays[f"{kind}.{name}"] for name in _STORED_NAMES)) for kind in kinds)
        probe = [arrays[key] for name in Probe._fields if (key := f"{prefix}probe.{name}") in arrays]
        own = cls(Quality(**record["usual"]), Quality(**record["poor"]), gaussians, Probe(*probe) if probe else None)
        if "elsewhere" not in record:
            return own
        elsewhere = cls.from_stored(record["elsewhere"], arrays, f"{prefix}elsewhere.")
        return dataclasses.replace(own, ages=tuple(map(tuple, record["ages"])), elsewhere=elsewhere)

    def to_stored(self, prefix: str = "") -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns the part for model.json, and the arrays."""
        record: dict[str, Any] = {"usual": self.usual._asdict(), "poor": self.poor._asdict()}
        arrays = {
            f"{prefix}{kind}.{name}": array.astype(np.float32)
            for kind, gaussian in zip(OodFeatures._fields, self.gaussians, strict=False)
            for name, array in zip(_STORED_NAMES, gaussian, strict=True)
        }
        if self.probe:
            arrays |= {f"{prefix}probe.{name}": own.astype(np.float32) for name, own in self.probe._asdict().items()}
        if not self.elsewhere:
            return record, arrays
        elsewhere, more = self.elsewhere.to_stored(f"{prefix}elsewhere.")
        return record | {"ages": self.ages, "elsewhere": elsewhere}, arrays | more

    def is_outlier(self, features: OodFeatures) -> Bool[np.ndarray, " faces"]:
        pairs = zip(self.gaussians, features, strict=False)
        beyond = [gaussian.distances(points) > gaussian.threshold for gaussian, points in pairs]
        known = self.probe.flags(features.embeddings) if self.probe else np.zeros(len(features.embeddings), bool)
        return np.any([known, *beyond], axis=0)

    def widening(self, quality: Quality) -> float:
        """Returns a heuristic factor for the interval of a face with unusually little detail or light."""
        shortfalls = [
            usual / max(own, 1e-6)
            for own, usual, poor in zip(quality, self.usual, self.poor, strict=True)
            if own < min(poor, 0.7 * usual)
        ]
        return min(max(shortfalls, default=1.0) ** 0.75, WIDEST)


def note(outliers: int, faces: int) -> str | None:
    """Returns a warning if clearly more faces are out of distribution than chance would explain."""
    if outliers < 2 * FALSE_ALARMS * faces + 2 * (FALSE_ALARMS * faces) ** 0.5 + 2:
        return None
    return (
        f"{outliers / faces:.0%} of the faces are out of distribution, and {FALSE_ALARMS:.0%} is normal. The intervals "
        "of the other faces may also be too narrow. Use `faceage calibrate` to fit them to your photos."
    )
