"""Means and differences of runs, as uncertain as both the test people and the seeds make them."""

from typing import Any, NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float

from faceage_jax.scoring.uncertainty import People, clopper_pearson, variance_of_mean

Scores = Float[np.ndarray, "seeds photos"]


class _Chance(NamedTuple):
    """One source's share of a figure's variance."""

    variance: float
    freedom: int


def summary(scores: Scores, people: People, is_share: bool = False) -> dict[str, Any]:
    by_seed, mean = scores.mean(1), float(scores.mean())
    reach, interval = _reach(scores.mean(0), people, [scores]), None
    if reach is not None and is_share:
        # Near 0 and 1 Student's is too narrow. Korn and Graubard take the count that would give its reach.
        count = mean * (1 - mean) * (1.96 / reach) ** 2 if reach else len(np.unique(people))
        interval = clopper_pearson(mean, min(count, len(people)))
    elif reach is not None:
        interval = [max(0.0, mean - reach), mean + reach]
    return {"mean": mean, "sd": float(by_seed.std(ddof=1)) if len(scores) > 1 else None, "interval": interval}


def difference(scores: Scores, baseline: Scores, people: People) -> dict[str, Any]:
    """Paired by photo, so that a hard person counts against neither. Seeds are not paired."""
    by_photo = scores.mean(0) - baseline.mean(0)
    mean, reach = float(by_photo.mean()), _reach(by_photo, people, [scores, baseline])
    return {"mean": mean, "interval": None if reach is None else [mean - reach, mean + reach]}


def _reach(by_photo: np.ndarray, people: People, groups: list[Scores]) -> float | None:
    """Of Student's 95% interval, with Satterthwaite's degrees of freedom. A bootstrap of three seeds is too narrow."""
    if (count := len(np.unique(people))) < 2:
        return None
    sources = [_Chance(variance_of_mean(by_photo, people), count - 1)]
    sources += [_Chance(own.mean(1).var(ddof=1) / len(own), len(own) - 1) for own in groups if len(own) > 1]
    if not (variance := sum(source.variance for source in sources)):
        return 0.0
    freedom = 1 / sum((source.variance / variance) ** 2 / source.freedom for source in sources)
    return float(scipy.special.stdtrit(freedom, 0.975) * variance**0.5)
