"""From what a model makes of one or several sightings of a face to an age, and how far to trust it."""

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from faceage_jax import distribution
from faceage_jax.ages import AgeScale
from faceage_jax.errors import UserError
from faceage_jax.faces.quality import CUT_OFF
from faceage_jax.faces.sightings import Sighting
from faceage_jax.inference.answers import NO_FACE, POOR, UNLIKE, UNSTEADY
from faceage_jax.models.model import Examined
from faceage_jax.scoring.familiarity import WIDEST, Looks
from faceage_jax.stored.model_folder import SavedModel

AtLeast = int | Iterable[int] | None
Thresholds = int | tuple[int, ...] | None


def thresholds(at_least: AtLeast, scale: AgeScale) -> Thresholds:
    if at_least is None:
        return None
    if scale.groups:
        raise UserError("This model names age groups, so it has no probability of being at least an age.")
    ages = tuple(at_least) if isinstance(at_least, Iterable) and not isinstance(at_least, str) else (at_least,)
    for age in ages:
        if not isinstance(age, numbers.Real) or age not in range(scale.first + 1, scale.last + 1):
            raise UserError(
                f"This model knows {scale}, so it cannot tell who is at least {age!r:.20}. "
                f"Ask about a whole age from {scale.first + 1} to {scale.last}."
            )
    return tuple(map(int, ages)) if isinstance(at_least, Iterable) else int(at_least)


def age_fields(model: SavedModel, sightings: list[Sighting], examined: Examined, ages: Thresholds) -> dict[str, Any]:
    """Those of an `Age`. Sightings of one face share most of their error, so several give no narrower interval."""
    scale, groups, estimate = model.architecture.scale, model.groups, examined.estimate
    probabilities = estimate.probabilities.mean(0, keepdims=True)
    widenings = [
        WIDEST if seen.unfit and seen.found else model.familiarity.widening(seen.quality) for seen in sightings
    ]
    doubts = {
        NO_FACE: [seen.found is False for seen in sightings],
        CUT_OFF: [seen.unfit == CUT_OFF for seen in sightings],
        POOR: np.greater(widenings, 1),
        UNLIKE: model.familiarity.unlike(Looks(examined.embedding, np.array([seen.thumbnail for seen in sightings]))),
    }
    fields = {
        "probabilities": probabilities[0],
        "doubt": next((doubt for doubt, holds in doubts.items() if np.mean(holds) >= 0.5), None),
        "group": groups[distribution.likeliest_group(probabilities, scale, groups)[0]] if groups else None,
    }
    if scale.groups:
        return fields
    own, widening = model.calibration, float(np.median(widenings))
    calibration = dataclasses.replace(own, stretch=own.stretch * widening, slope=own.slope / widening)

    def chance(age: int) -> float:
        return float(calibration.at_least(age, estimate, scale).mean())

    low, high = calibration.interval(estimate, scale)
    if low.max() > high.min():  # It may be two people.
        low, high, fields["doubt"] = low.min(), high.max(), UNSTEADY
    return fields | {
        **{name: float(years.mean()) for name, years in {"age": estimate.age, "low": low, "high": high}.items()},
        "calibrated": own.calibrated and not fields["doubt"],
        "p_at_least": {age: chance(age) for age in ages} if isinstance(ages, tuple) else ages and chance(ages),
    }
