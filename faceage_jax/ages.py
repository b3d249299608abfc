"""What a label means, and the bins in which a model answers.

A label is a range of years, `low` to `high` inclusive. An exact age is a range of no width.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Float

Ranges = Float[np.ndarray, "labels 2"]

OLDEST = 122


def range_name(low: float, high: float) -> str:
    return f"{low:g}" if low == high else f"{low:g}-{high:g}"


def group_ranges(groups: Sequence[str]) -> Ranges:
    """An age group is named by its range, such as `25-32`."""
    return np.array([(name.split("-")[0], name.split("-")[-1]) for name in groups], np.float32)


def typical_ages(labels: Ranges) -> Float[np.ndarray, " labels"]:
    """Ages that such labels might stand for: spread evenly over a range, but thinning out when it is open-ended."""
    low, high = labels.T
    share = (np.arange(len(labels)) * 0.618034 % 1).astype(np.float32)
    return low + (high - low) * np.where(high - low > 30, share**2 / 2, share)


def years_outside(estimates: Float[np.ndarray, " labels"], labels: Ranges) -> Float[np.ndarray, " labels"]:
    """Predicted minus true, where the truth is the label's nearest age."""
    return estimates - estimates.clip(*labels.T)


@dataclasses.dataclass(frozen=True)
class AgeScale:
    """Whole ages `first` to `last`. With `groups`, a bin is one of those, and `first` and `last` are indices."""

    first: int = 0
    last: int = OLDEST
    groups: tuple[str, ...] = ()

    @classmethod
    def of_groups(cls, names: tuple[str, ...]) -> Self:
        return cls(0, len(names) - 1, names)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["first"], stored["last"], tuple(stored["groups"]))

    @property
    def bins(self) -> Float[np.ndarray, " bins"]:
        return np.arange(self.first, self.last + 1, dtype=np.float32)

    def targets(self, labels: Ranges) -> Ranges:
        """Labels as a head is trained on them: cut to this scale, or as the index of their group."""
        if self.groups:
            places = np.searchsorted(group_ranges(self.groups)[:, 1], labels)
            return np.where(np.isnan(labels), np.nan, places).astype(np.float32)
        return labels.clip(self.first, self.last)

    def excludes(self, labels: Ranges) -> Bool[np.ndarray, " labels"]:
        """Labels that lie wholly outside the ages, or inside no one group. A missing label is not excluded."""
        low, high = labels.T
        if not self.groups:
            return (high < self.first) | (low > self.last)
        starts, ends = group_ranges(self.groups).T
        return ((low[:, None] < starts) | (high[:, None] > ends)).all(1)

    def __len__(self) -> int:
        return self.last - self.first + 1

    def __str__(self) -> str:
        return f"age groups {', '.join(self.groups)}" if self.groups else f"ages {self.first}-{self.last}"
