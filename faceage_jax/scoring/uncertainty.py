"""Computes 95% confidence intervals for scores, which allow for the choice of test people and of seeds.

One person's photos tend to be right or wrong together, so the unit of every computation here is the person.
"""

import math

import numpy as np
import scipy
from jaxtyping import Float, Int, Shaped

from faceage_jax.ages import OLDEST

People = Int[np.ndarray, " photos"]  # Photos of one person have the same number.
Values = Float[np.ndarray, " photos"]
Scores = Shaped[np.ndarray, "*seeds photos"]  # A score for each photo, with a row for each seed if there are several.


def mae_interval(errors: Scores, people: People) -> list[float] | None:
    """Returns Student's interval on the log scale, which suits the skew of absolute errors. It needs two people."""
    if (half_width := _half_width(people, errors)) is None:
        return None
    mae = float(errors.mean())
    factor = math.exp(min(half_width / mae, 50)) if mae else 1
    return [mae / factor, min(mae * factor, max(mae, OLDEST))]


def share_interval(hits: Scores, people: People) -> list[float]:
    """Returns the Clopper-Pearson interval at the sample size that gives Student's width (Korn and Graubard, 1998).

    Unlike Student's own interval, it also holds near 0 and 1.
    """
    share, count = float(hits.mean()), _effective_people(people)
    if half_width := _half_width(people, hits):
        least = count if hits.size == len(people) else 0  # Only the seeds can add to the uncertainty of the people.
        count = np.clip(share * (1 - share) * (1.96 / half_width) ** 2, least, len(people))
    yes, no = count * share, count * (1 - share)
    low = scipy.special.betaincinv(yes, no + 1, 0.025) if yes else 0
    high = scipy.special.betaincinv(yes + 1, no, 0.975) if no else 1
    return [float(low), float(high)]


def difference_interval(scores: Scores, baseline: Scores, people: People) -> list[float] | None:
    """Returns Student's interval for the difference of the means. Photos are paired, and seeds are not."""
    mean, half_width = float(scores.mean() - baseline.mean()), _half_width(people, scores, -baseline)
    return None if half_width is None else [mean - half_width, mean + half_width]


def effective_count(values: Values, people: People) -> float:
    """Returns how many photos of different people would determine the mean as precisely as these photos do."""
    if (count := len(np.unique(people))) in (1, len(values)) or not values.var():
        return count
    deviations, _ = _by_person(values - values.mean(), people)
    variance = np.square(deviations).sum() / len(values) ** 2 * count / (count - 1)
    return float(np.clip(values.var(ddof=1) / max(variance, 1e-30), count, len(values)))


def _half_width(people: People, *terms: Scores) -> float | None:
    """Returns the half-width of Student's interval for the sum of the terms' means.

    The people's variance is a jackknife that leaves out one person at a time. Each term with several seeds adds the
    variance between them. The degrees of freedom are combined by Satterthwaite's formula.
    """
    tables = [np.atleast_2d(term).astype(float) for term in terms]
    by_photo = np.sum([table.mean(0) for table in tables], axis=0)
    deviations, photos = _by_person(by_photo - by_photo.mean(), people)
    if (count := len(photos)) < 2:
        return None
    jackknife = np.square(deviations / (len(people) - photos)).sum() * (count - 1) / count
    sources = [(jackknife, max(1, _effective_people(people) - 1))]
    sources += [(table.mean(1).var(ddof=1) / len(table), len(table) - 1) for table in tables if len(table) > 1]
    variances, freedoms = np.array(sources).T
    if (variance := variances.sum()) < 1e-20:  # Equal scores leave only rounding errors.
        return 0.0
    freedom = 1 / (np.square(variances / variance) / freedoms).sum()
    return float(scipy.special.stdtrit(freedom, 0.975) * variance**0.5)


def _effective_people(people: People) -> float:
    """Returns Kish's effective sample size, which is below the number of people if some have more photos."""
    return float(len(people) ** 2 / np.square(np.unique(people, return_counts=True)[1]).sum())


def _by_person(values: Values, people: People) -> tuple[Float[np.ndarray, " people"], Int[np.ndarray, " people"]]:
    """Returns the sum of each person's values, and the number of their photos."""
    numbers = np.unique(people, return_inverse=True)[1]
    return np.bincount(numbers, values), np.bincount(numbers)
