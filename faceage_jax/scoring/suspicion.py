"""Measures how far each label is from an out-of-fold estimate, which is a robust ridge regression on features.

It works on the square root of age. On that scale, errors have about the same size for children and adults.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from faceage_jax.ages import OLDEST, Ranges, years_outside
from faceage_jax.data.leakage.graph import FOLDS, Codes, person_folds
from faceage_jax.data.protocols import Mask

Features = Float[np.ndarray, "rows width"]
Values = Float[np.ndarray, " rows"]

_OFFSET = 5  # Years that are added before the root, which is too steep near 0.
_WIDEST = 30  # Years. Most people in a wider range, such as 18 and over, are near its start.
_PENALTIES = np.geomspace(1e-4, 1e3, 29)  # For each feature.
_OUTLIER = 2.5  # Standard deviations.
_ROUNDS = 3
_LEAST_DEVIATION = 0.05  # About half a year for an adult, since ages are rounded.
_MOST_FITTED = 20_000  # Rows. More would take longer, and hardly change the estimates.


class Suspicion(NamedTuple):
    age: Values  # The estimate, in years.
    score: Values  # Its distance from the label, in standard deviations of the fit's errors.


def out_of_fold(features: Features, labels: Ranges, people: Codes, fitted: Mask) -> Suspicion:
    """Checks each label with a fit to other people's labels. Only the rows in `fitted` are ever fitted."""
    low, high = labels.T
    targets = np.sqrt((low + np.minimum(high, low + _WIDEST)) / 2 + _OFFSET)
    folds, estimates, deviations = np.zeros(len(labels), int), np.zeros(len(labels)), np.ones(len(labels))
    # Dealt separately, so that the fitted people are spread evenly, whoever the others are.
    for group in (known := np.isin(people, people[fitted]), ~known):
        folds[group] = person_folds(people[group])
    for fold in range(FOLDS):
        own, others = folds == fold, np.flatnonzero(fitted & (folds != fold))
        others = others[:: 1 + len(others) // _MOST_FITTED]
        estimates[own], deviations[own] = _robust_ridge(features[others], targets[others], features[own])
    ages = (estimates.clip(0) ** 2 - _OFFSET).clip(0, OLDEST)
    return Suspicion(ages, np.abs(years_outside(np.sqrt(ages + _OFFSET), np.sqrt(labels + _OFFSET))) / deviations)


def _robust_ridge(features: Features, targets: Values, new: Features) -> tuple[Values, float]:
    """Returns the estimates for `new`, and the standard deviation of the fit's leave-one-out errors.

    Each round chooses the penalty by those errors. It then replaces each target that is far off with its estimate.
    """
    mean, spread = features.mean(0), features.std(0) + 1e-6
    u, singular, vt = np.linalg.svd((features - mean) / spread, full_matrices=False)
    inverse = 1 / (singular[:, None] ** 2 + features.shape[1] * _PENALTIES[None])
    shrinkage = singular[:, None] ** 2 * inverse
    leverage, trusted = u**2 @ shrinkage + 1 / len(u), targets
    for _ in range(_ROUNDS):
        offset = trusted.mean()
        projected = u.T @ (trusted - offset)
        errors = (offset + u @ (shrinkage * projected[:, None]) - trusted[:, None]) / (1 - leverage).clip(1e-6)
        best = np.square(errors).mean(0).argmin()
        left_out = trusted + errors[:, best]
        deviation = max(1.4826 * np.median(np.abs(left_out - targets)), _LEAST_DEVIATION)  # From the median error.
        trusted = np.where(np.abs(left_out - targets) > _OUTLIER * deviation, left_out, targets)
    return offset + (new - mean) / spread @ (vt.T @ (singular * inverse[:, best] * projected)), float(deviation)
