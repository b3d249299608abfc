"""What the estimator returns."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Float

from faceage_jax.faces.align import Landmarks
from faceage_jax.faces.decode import Rgb
from faceage_jax.faces.sightings import Box

NO_FACE, POOR, UNLIKE = "no face found", "little detail or light", "unlike its calibration"
UNSTEADY = "its frames disagree"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Age:
    """A model that was trained on age groups sets `group`. One with those as classes leaves the years None."""

    probabilities: Float[np.ndarray, " bins"] = dataclasses.field(repr=False)  # The head's, over its range.
    age: float | None = None
    low: float | None = None  # With `high`, the 90% interval.
    high: float | None = None
    calibrated: bool = False
    doubt: str | None = None  # Why the model's calibration does not hold for this face.
    p_at_least: float | dict[int, float] | None = None  # Of the age given as `at_least`, or of each of several.
    group: str | None = None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Face(Age):
    box: Box
    aligned: Rgb = dataclasses.field(repr=False)  # What the model saw.
    face_found: bool | None = None  # None for a model that takes photos whole, and so never looks.
    score: float | None = None  # The detector's.
    landmarks: Landmarks | None = dataclasses.field(default=None, repr=False)
    embedding: Float[np.ndarray, " width"] | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Track(Age):
    """One face, followed through a video."""

    first_second: float
    last_second: float
    frames: int  # That its age rests on.
    boxes: Float[np.ndarray, "sightings 5"] = dataclasses.field(repr=False)  # The second, then the box.

    @property
    def box(self) -> Box:
        """Where it came in."""
        x, y, width, height = self.boxes[0, 1:].astype(int).tolist()
        return x, y, width, height


class Skipped(NamedTuple):
    """What was detected, but cannot be judged. In a video, the box is the last."""

    box: Box
    reason: str
    first_second: float | None = None
    last_second: float | None = None


Answer = TypeVar("Answer", bound=Age)


class Answers(list[Answer]):
    """A list of what got an age, which also knows what was `skipped`."""

    def __init__(self, answers: Iterable[Answer] = (), skipped: Iterable[Skipped] = ()) -> None:
        super().__init__(answers)
        self.skipped = list(skipped)


class Result(NamedTuple):
    path: str | None  # None for a photo that was not given by its path.
    faces: Answers[Face]
    error: str | None = None

    @property
    def skipped(self) -> list[Skipped]:
        return self.faces.skipped
