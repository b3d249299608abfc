"""Collects validation estimates for calibration that are free of the bias from choosing the best epoch.

The best epoch has the lowest validation error, so its errors on those photos are too low. The people are therefore
split into five folds, and each fold is estimated at the epoch that is best for the other four.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from faceage_jax.data.leakage.graph import FOLDS, person_folds
from faceage_jax.distribution import Spread


class CrossSelected(NamedTuple):
    lowest: Float[np.ndarray, " parts"]  # For each fold, the other folds' lowest error so far.
    spreads: Float[np.ndarray, "3 val"]  # NaN where no epoch has been picked.

    @classmethod
    def empty(cls, photos: int) -> Self:
        return cls(np.full(FOLDS, np.inf), np.full((3, photos), np.nan, np.float32))

    def after_epoch(self, spread: Spread, misses: Float[np.ndarray, " val"], people: Int[np.ndarray, " val"]) -> Self:
        part = person_folds(people)
        others = np.array([misses[part != own].mean() if (part != own).any() else np.inf for own in range(FOLDS)])
        return type(self)(np.minimum(others, self.lowest), np.where((others < self.lowest)[part], spread, self.spreads))

    def or_else(self, kept: Spread) -> Spread:
        return Spread(*np.where(np.isnan(self.spreads), kept, self.spreads))
