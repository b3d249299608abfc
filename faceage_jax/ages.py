"""Defines age labels, and the bins over which a model predicts.

A label is a range of years, `low` to `high` inclusive. An exact age is a range of no width.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

Ranges = Float[np.ndarray, "labels 2"]

OLDEST = 122


def range_name(low: float, high: float) -> str:
    return f"{low:g}" if low == high else f"{low:g}-{high:g}"


def group_ranges(groups: Sequence[str]) -> Ranges:
    """Returns the range of each age group, from its name, such as `25-32`."""
    return np.array([(name.split("-")[0], name.split("-")[-1]) for name in groups], np.float32)


def typical_ages(labels: Ranges) -> Float[np.ndarray, " labels"]:
    """Draws a plausible exact age for each label: uniform over a range, but mostly young for an open range."""
    low, high = labels.T
    share = (np.arange(len(labels)) * 0.618034 % 1).astype(np.float32)
    return low + (high - low) * np.where(high - low > 30, share**2 / 2, share)


def years_outside(estimates: Float[np.ndarray, " labels"], labels: Ranges) -> Float[np.ndarray, " labels"]:
    """Returns the signed error: each estimate minus the nearest age inside its label."""
    return estimates - estimates.clip(*labels.T)


@dataclasses.dataclass(frozen=True)
class AgeScale:
    """A model's bins: the whole ages `first` to `last`, or `groups`, in which case those two are indices."""

    first: int = 0
    last: int = OLDEST
    groups: tuple[str, ...] = ()

    @classmethod
    def of_groups(cls, names: tuple[str, ...]) -> Self:
        return cls(0, len(names) - 1, names)

    @property
    def bins(self) -> Float[np.ndarray, " bins"]:
        return np.arange(self.first, self.last + 1, dtype=np.float32)

    def targets(self, labels: Ranges) -> Ranges:
        """Returns the training targets for labels: clipped to this scale, or the index of their group."""
        if self.groups:
            places = np.searchsorted(group_ranges(self.groups)[:, 1], labels)
            return np.where(np.isnan(labels), np.nan, places).astype(np.float32)
        return labels.clip(self.first, self.last)

    def excludes(self, labels: Ranges) -> Bool[np.ndarray, " labels"]:
        """Tells which labels lie wholly outside the ages, or in no single group. A missing label is not excluded."""
        low, high = labels.T
        if not self.groups:
            return (high < self.first) | (low > self.last)
        starts, ends = group_ranges(self.groups).T
        return ((low[:, None] < starts) | (high[:, None] > ends)).all(1)

    def __len__(self) -> int:
        return self.last - self.first + 1

    def __str__(self) -> str:
        return f"age groups {', '.join(self.groups)}" if self.groups else f"ages {self.first}-{self.last}"
