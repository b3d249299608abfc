"""Corrects a model's bias with an increasing, piecewise-linear function of its estimate."""

import dataclasses
import itertools
import math
from typing import Self

import numpy as np
import scipy

from faceage_jax import distribution
from faceage_jax.ages import AgeScale
from faceage_jax.distribution import Estimate, Years
from faceage_jax.scoring.age_limits import Spans
from faceage_jax.scoring.uncertainty import People

_STEEPEST = 2.0  # The slope of a fitted correction lies between the inverse of this and this.
_STEEPEST_FADE = 3.0  # The same limit where it fades out, which should take only a few years.
_KNOT_YEARS = 10  # The largest distance between two fitted knots.
_STIFFNESS = 2.0  # The penalty on the squared difference between neighbouring shifts, against one person's error.
_GAP_YEARS, _SPAN_PEOPLE, _MARGIN_YEARS = 10, 3, 2


@dataclasses.dataclass(frozen=True)
class Correction:
    """Adds `shifts[i]` years to an estimate of `knots[i]`. Beyond the last knot on each side, the shift is constant."""

    knots: tuple[float, ...] = ()
    shifts: tuple[float, ...] = ()

    @classmethod
    def fit(cls, estimates: Years, ages: Years, people: People, spans: Spans) -> Self:
        """Minimises the absolute error inside `spans`, and fades to no correction outside them.

        Each person has the same weight. With few people, the penalty makes the shift nearly constant.
        """
        first, last = spans[0][0], spans[-1][1]
        knots, step = np.linspace(first, last, math.ceil((last - first) / _KNOT_YEARS) + 1, retstep=True)
        _, numbers, counts = np.unique(people, return_inverse=True, return_counts=True)

        def loss(changes: np.ndarray) -> float:
            errors = estimates + np.interp(estimates, knots, changes.cumsum()) - ages
            return np.hypot(errors, 0.5) @ (1 / counts[numbers]) + _STIFFNESS * np.square(changes[1:]).sum()

        start = np.r_[np.median(ages - estimates), np.zeros(len(knots) - 1)]
        bounds = [(None, None), *[((1 / _STEEPEST - 1) * step, (_STEEPEST - 1) * step)] * (len(knots) - 1)]
        shifts = scipy.optimize.minimize(loss, start, bounds=bounds).x.cumsum()
        return cls(tuple(knots.tolist()), tuple(shifts.tolist()))._faded_outside(spans)

    def __call__(self, estimate: Estimate, scale: AgeScale) -> Estimate:
        """Moves each face's age, and its whole distribution with it. The arrays may be NumPy's or JAX's."""
        if not self.knots:
            return estimate
        shifts = self.shift_at(estimate.age)
        whole_years = range(math.floor(min(self.shifts)), math.ceil(max(self.shifts)) + 1)
        probabilities = sum(
            (1 - abs(shifts[:, None] - years)).clip(0) * distribution.shifted(estimate, years, scale).probabilities
            for years in whole_years
        )
        return Estimate((estimate.age + shifts).clip(scale.first, scale.last), probabilities)

    def shift_at(self, ages: Years) -> Years:
        """Interpolates like `np.interp`, but with operations that every export format has."""
        shifts = 0 * ages + (self.shifts[0] if self.shifts else 0)
        for (low, high), shift in zip(itertools.pairwise(self.knots), self.shifts[1:], strict=True):
            share = ((ages - low) / (high - low)).clip(0, 1)
            shifts = (1 - share) * shifts + share * shift
        return shifts

    def corrected(self, ages: Years) -> Years:
        return ages + self.shift_at(ages)

    def then(self, later: Self) -> Self:
        """Returns the correction that applies this one first, and `later` to its result."""
        if not self.knots:
            return later
        own, theirs = np.array(self.knots), np.array(later.knots)
        knots = np.union1d(own, (theirs - np.interp(theirs, self.corrected(own), self.shifts)).round(6))
        shifts = self.shift_at(knots) + later.shift_at(self.corrected(knots))
        return type(self)(tuple(knots.tolist()), tuple(shifts.round(6).tolist()))

    def _faded_outside(self, spans: Spans) -> Self:
        """Brings the shift to 0 beside each span, as quickly as the limits on the slope allow."""
        points = dict(zip(self.knots, self.shifts, strict=True))
        for (_, low), (high, _) in itertools.pairwise([(0, -math.inf), *spans, (math.inf, 0)]):
            left, right = np.interp([low, high], self.knots, self.shifts).tolist()
            if (start := low + _fade_years(-left)) < (end := high - _fade_years(right)):
                points = {knot: shift for knot, shift in points.items() if not low < knot < high}
                points |= {low: left, start: 0.0, end: 0.0, high: right}
        knots = sorted(filter(math.isfinite, points))
        return type(self)(tuple(knots), tuple(points[knot] for knot in knots))


def covered_spans(estimates: Years, ages: Years, people: People) -> Spans:
    """Returns the ranges of estimates for which these photos show the model's bias.

    A gap of over ten years ends a range, and a range needs three people. A photo with a large error counts near its
    true age, so that a child who is taken for an adult does not bring the adults into the range.
    """
    expected = ages - np.median(ages - estimates)
    places = estimates.clip(expected - _MARGIN_YEARS, expected + _MARGIN_YEARS)
    order = np.argsort(places)
    runs = np.split(order, np.flatnonzero(np.diff(places[order]) > _GAP_YEARS) + 1)
    return tuple(
        (math.floor(places[run[0]]) - 1.0, math.ceil(places[run[-1]]) + 1.0)
        for run in runs
        if len(np.unique(people[run])) >= _SPAN_PEOPLE
    )


def _fade_years(change: float) -> float:
    """Returns how many years the shift needs to change by `change`."""
    return max(1.0, change / (_STEEPEST_FADE - 1), change / (1 / _STEEPEST_FADE - 1))
