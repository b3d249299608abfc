"""Calibrates prediction intervals, P(age >= t) and challenge ages on validation data."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
import scipy  # It loads each of its parts on first use, and so prediction starts without them.
from jaxtyping import Float

from faceage_jax import distribution
from faceage_jax.ages import AgeScale, Ranges
from faceage_jax.distribution import COVERAGE, Estimate, Spread, Years
from faceage_jax.scoring.age_limits import AgeLimited
from faceage_jax.scoring.challenge import Challenge, Counts, ages_near, cautious_age, challenge_for, count_estimates
from faceage_jax.scoring.correction import Correction
from faceage_jax.scoring.uncertainty import People, effective_count

ADULT = 18
CHALLENGE_AGES = (18, 21, 25)  # An age check accepts a person whose estimate is at or above its challenge age.
MIN_PEOPLE = 10  # A 90% conformal interval is undefined on fewer than nine independent errors.
_PLAIN_SLOPE = 2.8  # This is about right for a head whose Gaussian is exact.


@dataclasses.dataclass(frozen=True)
class Calibration(AgeLimited):
    """The parameters of intervals and probabilities. The defaults leave the head's distribution as it is."""

    calibrated: bool = False
    people: int = 0
    images: int = 0
    stretch: float = 1.0  # Multiplies the distances from the estimate to the 5% and 95% quantiles.
    slope: float = _PLAIN_SLOPE  # With `offset`, it maps a margin (see `_margins`) to log-odds.
    offset: float = 0.0
    estimates_by_age: Counts = dataclasses.field(default_factory=dict)  # What an age check rests on.
    moved: Correction = dataclasses.field(default_factory=Correction)  # From the estimates of `elsewhere` to its own.
    # Only older models have these, for each share of all minors. Toddlers made them too low, so they are lower bounds.
    challenge_ages: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return dataclasses.replace(
            cls(**{name: value for name, value in stored.items() if name != "minors"}),
            ages=tuple(map(tuple, stored.get("ages", ()))),
            elsewhere=cls.from_json(stored["elsewhere"]) if stored.get("elsewhere") else None,
            moved=Correction(**{name: tuple(values) for name, values in stored.get("moved", {}).items()}),
        )

    @classmethod
    def fit(cls, spread: Spread, labels: Ranges, people: People, scale: AgeScale, named: bool = True) -> Self:
        """Fits to photos that were estimated by weights that were neither trained nor chosen on their people.

        Unless the people are `named` by subject ids, the result counts photos in place of people.
        """
        if scale.groups:
            return cls()
        exact = labels[:, 0] == labels[:, 1]  # A range cannot show whether an interval contains the age.
        ages, people = labels[exact, 0], people[exact]
        plain = cls(
            people=len(np.unique(people)) if named else len(ages),
            images=len(ages),
            estimates_by_age=count_estimates(spread.age[exact], ages, people),
        )
        if len(np.unique(people)) < MIN_PEOPLE:
            return plain
        spread = Spread(*(part[exact] for part in spread))
        slope, offset = _platt(_margins(spread, scale), ages, scale)
        return dataclasses.replace(
            plain, calibrated=True, stretch=_stretch(spread, ages, people), slope=slope, offset=offset
        )

    def interval(self, estimate: Estimate, scale: AgeScale) -> tuple[Years, Years]:
        age, below, above = distribution.spread(estimate, scale)
        low = age - self.for_each(age, lambda layer: layer.stretch * below)
        high = age + self.for_each(age, lambda layer: layer.stretch * above)
        return low.clip(scale.first, scale.last), high.clip(scale.first, scale.last)

    def at_least(self, age: int, estimate: Estimate, scale: AgeScale) -> Years:
        if not scale.first < age <= scale.last:
            return estimate.age.__array_namespace__().full_like(estimate.age, age <= scale.first)
        return self.at_least_each(estimate, scale)[:, age - scale.first]

    def at_least_each(self, estimate: Estimate, scale: AgeScale) -> Float[Any, "faces bins"]:
        """Returns P(age >= t) for every t of the scale."""
        xp = estimate.age.__array_namespace__()

        def probabilities(layer: Self) -> Float[Any, "faces bins-1"]:
            if not layer.calibrated:
                return xp.flip(xp.flip(estimate.probabilities[:, 1:], 1).cumsum(1), 1).clip(0, 1)
            margins = _margins(distribution.spread(estimate, scale), scale)
            return xp.exp(-xp.logaddexp(0, -layer.slope * margins - layer.offset))

        return xp.concatenate([xp.ones_like(estimate.age)[:, None], self.for_each(estimate.age, probabilities)], axis=1)

    def challenge(self, limit: int, false_accepts: float) -> Challenge:
        """Returns the challenge age from the newest layer that has enough people near the limit, or a cautious one."""
        own = challenge_for(self.estimates_by_age, limit, false_accepts)
        if own.supported:
            return own
        if not self.elsewhere:
            stored = self.challenge_ages if limit >= ADULT else {}
            bounds = [age for share, age in stored.items() if false_accepts <= float(share)]
            return own._replace(age=max(own.age, cautious_age(limit, false_accepts), *bounds))
        earlier = self.elsewhere.challenge(limit, false_accepts)
        # The correction was not fitted to people near the limit, so it may raise the age but not lower it.
        age = max(own.age, earlier.age, math.ceil(self.moved.corrected(np.array(float(earlier.age)))))
        return Challenge(age, max(own.people, earlier.people), earlier.supported)

    def near(self, limit: int) -> Self:
        """Returns a smaller copy, whose age check holds for this limit only."""
        rows = {age: row for age, row in self.estimates_by_age.items() if int(age) in ages_near(limit)}
        return dataclasses.replace(self, estimates_by_age=rows, elsewhere=self.elsewhere and self.elsewhere.near(limit))


def _stretch(spread: Spread, ages: Years, people: People) -> float:
    """Returns the split-conformal factor with which the interval of a new face holds its age 90% of the time.

    With fewer independent errors, the factor is taken at a higher quantile.
    """
    needed = np.maximum((spread.age - ages) / spread.below, (ages - spread.age) / spread.above)
    independent = effective_count(1.0 * (needed > np.quantile(needed, COVERAGE)), people)
    rank = math.ceil(round(len(ages) * COVERAGE * (1 + 1 / independent), 9))
    return float(np.sort(needed)[:rank][-1])


def _margins(spread: Spread, scale: AgeScale) -> Float[Any, "faces bins-1"]:
    """Returns how far the estimate is above each age but the first, in half-widths of its uncalibrated interval.

    The head's own tail probabilities are less useful, because an overconfident head makes them exactly 0 or 1.
    """
    years = spread.age[:, None] - (scale.bins[None, 1:] - 0.5)
    return years.clip(0) / spread.below[:, None] + years.clip(None, 0) / spread.above[:, None]


def _platt(margins: Float[np.ndarray, "faces bins-1"], ages: Years, scale: AgeScale) -> tuple[float, float]:
    """Fits one logistic curve for all thresholds (Platt scaling), so that P(age >= t) still falls as t rises."""
    truth = ages[:, None] >= np.arange(scale.first + 1, scale.last + 1)[None]

    def loss(line: np.ndarray) -> float:
        fitted = line[0] * margins + line[1]
        penalty = 0.5 * np.square(line - (_PLAIN_SLOPE, 0)).sum()  # It keeps the fit finite if no face is wrong.
        return float((np.logaddexp(0, fitted) - truth * fitted).sum() + penalty) / len(ages)

    slope, offset = scipy.optimize.minimize(loss, (_PLAIN_SLOPE, 0.0), bounds=((0.01, None), (None, None))).x
    return float(slope), float(offset)
