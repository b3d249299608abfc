"""Defines records that hold for some ages only, and leave all other ages to an earlier record."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

from faceage_jax.distribution import Years

Spans = tuple[tuple[float, float], ...]  # Ranges of estimated ages, in rising order.


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgeLimited:
    """A record that holds for estimates in `ages`, while `elsewhere` holds for the others.

    Without `elsewhere` it holds for all ages. Each `faceage calibrate` adds one such layer to a model.
    """

    ages: Spans = ()
    elsewhere: Self | None = None

    def at(self, age: float) -> Self:
        """Returns the single layer that holds for a face with this estimate."""
        if self.elsewhere and not self._holds_for(age):
            return self.elsewhere.at(age)
        return dataclasses.replace(self, ages=(), elsewhere=None)

    def for_each(self, ages: Years, compute: Callable[[Self], Any]) -> Any:
        """Returns an array with a row for each face, which `compute` gives for the layer that holds for that face."""
        own = compute(self)
        if not self.elsewhere:
            return own
        holds, others = self._holds_for(ages), self.elsewhere.for_each(ages, compute)
        return ages.__array_namespace__().where(holds[:, None] if own.ndim > 1 else holds, own, others)

    def _holds_for(self, ages: Years) -> Any:
        return sum((low <= ages) & (ages <= high) for low, high in self.ages) > 0
