"""Estimates to calibrate on that the choice of the epoch has not flattered.

The kept epoch is the one that the validation photos liked best, so their errors there are too low. Each fifth of
the people is therefore taken at the epoch that the other four fifths would have kept.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from faceage_jax.data.leakage.graph import FOLDS, person_folds
from faceage_jax.distribution import Spread


class CrossSelected(NamedTuple):
    lowest: Float[np.ndarray, " parts"]  # For each fifth, the others' lowest error so far.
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
