"""Decides whether a photo or a video shows one person who is clearly old enough."""

import dataclasses
import numbers
from typing import Any, Self

from faceage_jax.errors import UserError
from faceage_jax.inference import age_fields
from faceage_jax.inference.answers import AgeCheck, Answers
from faceage_jax.scoring.challenge import FALSE_ACCEPTS, Challenge
from faceage_jax.stored.model_info import ModelInfo


@dataclasses.dataclass(frozen=True)
class Rule:
    """The age check of one model for one limit and rate. Without a `challenge`, no check was asked for."""

    challenge: Challenge | None = None

    @classmethod
    def of(cls, model: ModelInfo, limit: int | None, false_accepts: float) -> Self:
        if not isinstance(false_accepts, numbers.Real) or not 0 < false_accepts < 1:
            raise UserError(
                f"false_accepts is {false_accepts!r:.20}, but must be a share between 0 and 1. Write 0.01 for 1%."
            )
        if limit is None:
            if false_accepts != FALSE_ACCEPTS:
                raise UserError("false_accepts needs age_check. Set that to your age limit, such as 18.")
            return cls()
        age_fields.thresholds([limit], model.scale)
        return cls(model.calibration.challenge(int(limit), float(false_accepts)))

    def decided(self, answers: Answers[Any], error: str | None = None) -> Answers[Any]:
        """Returns the faces or tracks of one file, with their `age_check` set."""
        if not self.challenge:
            return answers
        age, _, supported = self.challenge
        passes, reason = False, "unreadable" if error else _obstacle(answers)
        if not reason:
            passes = answers[0].age >= age
            reason = f"estimate {'at or above' if passes else 'below'} the {'cautious ' * (not supported)}challenge age"
        answers.age_check = AgeCheck("pass" if passes else "refer", reason, age, supported)
        return answers


def _obstacle(answers: Answers[Any]) -> str | None:
    """Returns why the estimate cannot decide, or None if it can."""
    if len(answers) > 1:
        return "several faces"
    if answers.skipped:
        return f"skipped face: {answers.skipped[0].reason}"
    if not answers:
        return "no face"
    return answers[0].doubt and f"doubted face: {answers[0].doubt}"
