"""How sure a figure is, given that one person's photos go right or wrong together."""

import numpy as np
import scipy.special
from jaxtyping import Bool, Float, Int

People = Int[np.ndarray, " photos"]  # Equal for one person's photos.
Values = Float[np.ndarray, " photos"]

_RESAMPLES = 2000


def bootstrap_interval(values: Values, people: People) -> list[float] | None:
    """A 95% interval for the mean. It resamples whole people."""
    sums, counts = _by_person(values, people)
    if len(sums) < 2:
        return None
    random = np.random.default_rng(0)
    draws = (random.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    return np.quantile([sums[draw].sum() / counts[draw].sum() for draw in draws], (0.025, 0.975)).tolist()


def variance_of_mean(values: Values, people: People) -> float:
    """From the spread of whole people, of whom it needs two."""
    deviations, _ = _by_person(values - values.mean(), people)
    return float(np.square(deviations).sum() / len(values) ** 2 * len(deviations) / (len(deviations) - 1))


def effective_count(values: Values, people: People) -> float:
    """How many photos of different people would fix the mean as well as these do."""
    if (count := len(np.unique(people))) in (1, len(values)) or not values.var():
        return count
    return float(np.clip(values.var(ddof=1) / max(variance_of_mean(values, people), 1e-30), count, len(values)))


def share_interval(hits: Bool[np.ndarray, " photos"], people: People) -> list[float]:
    """Clopper and Pearson's 95% interval at the effective count, which unlike a bootstrap has a width at 0 hits."""
    return clopper_pearson(float(hits.mean()), effective_count(hits.astype(float), people))


def clopper_pearson(share: float, count: float) -> list[float]:
    yes, no = count * share, count * (1 - share)
    low = scipy.special.betaincinv(yes, no + 1, 0.025) if yes else 0
    high = scipy.special.betaincinv(yes + 1, no, 0.975) if no else 1
    return [float(low), float(high)]


def _by_person(values: Values, people: People) -> tuple[Float[np.ndarray, " people"], Int[np.ndarray, " people"]]:
    numbers = np.unique(people, return_inverse=True)[1]
    return np.bincount(numbers, values), np.bincount(numbers)
