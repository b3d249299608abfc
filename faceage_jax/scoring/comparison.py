"""Means and differences of runs, as uncertain as both the test people and the seeds make them."""

from typing import Any, NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float

from faceage_jax.scoring.uncertainty import People, variance_of_mean

Scores = Float[np.ndarray, "seeds photos"]


class _Chance(NamedTuple):
    """One source's share of a figure's variance."""

    variance: float
    freedom: int


def summary(scores: Scores, people: People, most: float = np.inf) -> dict[str, Any]:
    by_seed, mean = scores.mean(1), float(scores.mean())
    interval = _interval(mean, scores.mean(0), people, [scores])
    return {
        "mean": mean,
        "sd": float(by_seed.std(ddof=1)) if len(scores) > 1 else None,
        "interval": interval and np.clip(interval, 0, most).tolist(),
    }


def difference(scores: Scores, baseline: Scores, people: People) -> dict[str, Any]:
    """Paired by photo, so that a hard person counts against neither. Seeds are not paired."""
    by_photo = scores.mean(0) - baseline.mean(0)
    mean = float(by_photo.mean())
    return {"mean": mean, "interval": _interval(mean, by_photo, people, [scores, baseline])}


def _interval(mean: float, by_photo: np.ndarray, people: People, groups: list[Scores]) -> list[float] | None:
    """Student's 95% interval, with Satterthwaite's degrees of freedom. A bootstrap of three seeds is too narrow."""
    if (count := len(np.unique(people))) < 2:
        return None
    sources = [_Chance(variance_of_mean(by_photo, people), count - 1)]
    sources += [_Chance(own.mean(1).var(ddof=1) / len(own), len(own) - 1) for own in groups if len(own) > 1]
    if not (variance := sum(source.variance for source in sources)):
        return [mean, mean]
    freedom = 1 / sum((source.variance / variance) ** 2 / source.freedom for source in sources)
    reach = float(scipy.special.stdtrit(freedom, 0.975) * variance**0.5)
    return [mean - reach, mean + reach]
