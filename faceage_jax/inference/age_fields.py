"""Turns a model's output for one face into an age, an interval and any doubt about them."""

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from faceage_jax import distribution
from faceage_jax.ages import AgeScale
from faceage_jax.distribution import ModelOutput
from faceage_jax.errors import UserError
from faceage_jax.faces.crops import FaceCrop
from faceage_jax.faces.quality import CUT_OFF
from faceage_jax.inference.answers import NO_FACE, OUTLIER, POOR, UNSTEADY
from faceage_jax.scoring.out_of_distribution import WIDEST, OodFeatures
from faceage_jax.stored.model_info import ModelInfo

AtLeast = int | Iterable[int] | None
Thresholds = int | tuple[int, ...] | None


def thresholds(at_least: AtLeast, scale: AgeScale) -> Thresholds:
    """Checks that the model can tell who is at least as old as each of the given ages."""
    if at_least is None:
        return None
    if scale.groups:
        raise UserError("This model predicts age groups, so it cannot give the probability of being at least an age.")
    ages = tuple(at_least) if isinstance(at_least, Iterable) and not isinstance(at_least, str) else (at_least,)
    for age in ages:
        is_number = isinstance(age, numbers.Real) and not isinstance(age, bool)  # True would be a limit of 1 year.
        if not is_number or age not in range(scale.first + 1, scale.last + 1):
            raise UserError(
                f"This model predicts {scale}, so it cannot tell who is at least {age!r:.20}. "
                f"Ask about a whole age from {scale.first + 1} to {scale.last}."
            )
    return tuple(map(int, ages)) if isinstance(at_least, Iterable) else int(at_least)


def age_fields(model: ModelInfo, views: list[FaceCrop], output: ModelOutput, ages: Thresholds) -> dict[str, Any]:
    """Returns the fields of an `Age`, from one view of a face or from several frames of it.

    Frames of one face share most of their error, so more frames do not narrow the interval.
    """
    scale, groups = model.scale, model.groups
    estimate = model.corrected(output)
    age, probabilities = float(estimate.age.mean()), estimate.probabilities.mean(0, keepdims=True)
    own, ood = model.calibration.at(age), model.ood.at(age)
    widenings = [WIDEST if view.skip_reason and view.found else ood.widening(view.quality) for view in views]
    doubts: dict[str, Any] = {
        NO_FACE: [view.found is False for view in views],
        CUT_OFF: [view.skip_reason == CUT_OFF for view in views],
        POOR: np.greater(widenings, 1),
        OUTLIER: ood.is_outlier(OodFeatures(output.embedding, np.array([view.thumbnail for view in views]))),
    }
    fields = {
        "probabilities": probabilities[0],
        "doubt": next((doubt for doubt, holds in doubts.items() if np.mean(holds) >= 0.5), None),
        "group": groups[distribution.likeliest_group(probabilities, scale, groups)[0]] if groups else None,
    }
    if scale.groups:
        return fields
    widening = float(np.median(widenings))
    calibration = dataclasses.replace(own, stretch=own.stretch * widening, slope=own.slope / widening)

    def p_at_least(threshold: int) -> float:
        return float(calibration.at_least(threshold, estimate, scale).mean())

    low, high = calibration.interval(estimate, scale)
    if low.max() > high.min():  # The frames may show two people.
        low, high, fields["doubt"] = low.min(), high.max(), UNSTEADY
    return fields | {
        "age": age,
        "low": float(low.mean()),
        "high": float(high.mean()),
        "calibrated": own.calibrated and not fields["doubt"],
        "p_at_least": {t: p_at_least(t) for t in ages} if isinstance(ages, tuple) else ages and p_at_least(ages),
    }
