"""Sets the challenge age of an age check, which is the estimate from which a person passes."""

import collections
import math
import statistics
from typing import NamedTuple

import numpy as np

from faceage_jax.distribution import Years
from faceage_jax.scoring.uncertainty import People

Counts = dict[str, dict[str, int]]  # For each true age, how many people got each estimate. Both are completed years.

FALSE_ACCEPTS = 0.01
YEARS_UNDER = 2  # The rate of false accepts is promised for this many years under the limit.
_NEARBY_YEARS = 3  # People up to this much younger or older than those show the same errors.
_CAUTIOUS_DEVIATION = 10  # Years. It is assumed where the errors are not known, and is about twice a good model's.


class Challenge(NamedTuple):
    age: int
    people: int  # The number of calibration people near the limit.
    supported: bool  # Whether they are enough to show the rate. If not, the age is a cautious one.


def count_estimates(estimates: Years, ages: Years, people: People) -> Counts:
    """Counts estimates in whole years, which keeps the table small and hard to link to a photo.

    One person's errors are alike, so a person is counted only once among the ages near any limit.
    """
    counts: Counts = collections.defaultdict(collections.Counter)
    last_counted: dict[int, int] = {}
    for person, age, estimate in np.c_[people, ages, estimates][np.argsort(ages, kind="stable")].astype(int).tolist():
        if age - last_counted.get(person, -math.inf) >= len(ages_near(age)):
            last_counted[person] = age
            counts[str(age)][str(estimate)] += 1
    # Sorted, so that the order tells nothing about the photos.
    return {age: {key: row[key] for key in sorted(row, key=int)} for age, row in counts.items()}


def ages_near(limit: int) -> range:
    return range(limit - YEARS_UNDER - _NEARBY_YEARS, limit + _NEARBY_YEARS)


def challenge_for(counts: Counts, limit: int, false_accepts: float) -> Challenge:
    """Returns the split-conformal quantile of the estimates, as if each person near the limit were a year under it.

    With too few people for the rate, it returns the age that refers all of them.
    """
    cells = [(age, int(key), size) for age in ages_near(limit) for key, size in counts.get(str(age), {}).items()]
    table = np.array(cells, int).reshape(-1, 3)
    ages, estimates = table[:, :2].repeat(table[:, 2], axis=0).T
    weights = np.ones(len(ages))
    for side in (ages < limit - YEARS_UNDER, ages >= limit):  # Errors drift with age, so no side may outweigh the rest.
        weights[side] = min(1, (~side).sum() / max(1, side.sum()))
    moved = estimates + 0.5 + (limit - 1 - ages)  # 0.5 is the middle of the estimate's year.
    order, people = np.argsort(moved, kind="stable"), round(weights.sum())
    if (people + 1) * false_accepts < 1:
        return Challenge(max(limit, math.ceil(moved.max(initial=0))), people, supported=False)
    quantile = np.interp((people + 1) * (1 - false_accepts), weights[order].cumsum(), moved[order])
    return Challenge(max(limit, math.ceil(quantile)), people, supported=True)


def cautious_age(limit: int, false_accepts: float) -> int:
    """Returns a challenge age for a model whose errors near the limit are not known."""
    return math.ceil(limit - _CAUTIOUS_DEVIATION * statistics.NormalDist().inv_cdf(false_accepts))
