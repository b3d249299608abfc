"""Sets the challenge age of an age check: the estimate from which a person passes."""

import collections

import numpy as np

from faceage_jax.distribution import Years
from faceage_jax.scoring.uncertainty import People

Counts = dict[str, dict[str, int]]  # For each true age, how many people got each estimate. Both are completed years.


def count(estimates: Years, ages: Years, people: People) -> Counts:
    """Counts each person once for each year of age. Whole years keep the table small, and hard to link to a photo."""
    once = np.unique(np.c_[people, np.floor(ages)], axis=0, return_index=True)[1]
    counts: Counts = collections.defaultdict(collections.Counter)
    for age, estimate in sorted(np.c_[ages, estimates][once].astype(int).tolist()):
        counts[str(age)][str(estimate)] += 1
    return {age: dict(row) for age, row in counts.items()}
