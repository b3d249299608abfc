"""Defines what the estimator returns. Boxes are x, y, width and height, in the upright photo's pixels."""

import dataclasses
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from faceage_jax.faces.align import Landmarks
from faceage_jax.faces.box import Xywh
from faceage_jax.faces.decode import Rgb

NO_FACE, POOR, OUTLIER = "no face found", "little detail or light", "unlike its calibration"
UNSTEADY = "its frames disagree"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Age:
    """An estimated age. If the model's classes are age groups, it has a `group` and no years."""

    probabilities: Float[np.ndarray, " bins"] = dataclasses.field(repr=False)  # For each age or group of the model.
    age: float | None = None
    low: float | None = None  # With `high`, the 90% interval.
    high: float | None = None
    calibrated: bool = False
    doubt: str | None = None  # Why the model's calibration does not hold for this face.
    p_at_least: float | dict[int, float] | None = None  # For the age given as `at_least`, or for each of several.
    group: str | None = None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Face(Age):
    """A face in a photo, with its age."""

    box: Xywh
    aligned: Rgb = dataclasses.field(repr=False)  # The model's input.
    face_found: bool | None = None  # None for a model that takes whole photos and so uses no detector.
    score: float | None = None  # The detector's confidence.
    landmarks: Landmarks | None = dataclasses.field(default=None, repr=False)
    embedding: Float[np.ndarray, " width"] | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Track(Age):
    """A face that was followed through a video, with its age."""

    first_second: float
    last_second: float
    frames: int  # How many frames the age was averaged over.
    boxes: Float[np.ndarray, "detections 5"] = dataclasses.field(repr=False)  # The second, then the box.

    @property
    def box(self) -> Xywh:
        """The track's first box."""
        return tuple(self.boxes[0, 1:].astype(int).tolist())


class Skipped(NamedTuple):
    """A detection that gets no age. In a video, `box` is its last box."""

    box: Xywh
    reason: str
    first_second: float | None = None
    last_second: float | None = None


@dataclasses.dataclass(frozen=True)
class AgeCheck:
    """The decision of an age check on one photo or video. `refer` means that the age must be checked in another way."""

    result: Literal["pass", "refer"]
    reason: str
    challenge_age: int  # A lower estimate is referred.
    supported: bool  # False if the calibration cannot show the rate of false accepts, so the challenge age is cautious.

    def __bool__(self) -> bool:
        """Is true only for a pass, so that `if faces.age_check:` lets nobody else through."""
        return self.result == "pass"


class Answers[Answer](list[Answer]):
    """A list of the faces or tracks that got an age. Its attribute `skipped` lists the others."""

    age_check: AgeCheck | None = None  # It is set if a check was asked for.

    def __init__(self, answers: Iterable[Answer] = (), skipped: Iterable[Skipped] = ()) -> None:
        super().__init__(answers)
        self.skipped = list(skipped)


class Result[Answer](NamedTuple):
    """The faces of one photo, or the reason why it could not be read."""

    path: str | None  # None for a photo that was not given by its path.
    faces: Answers[Answer]
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class TreePath:
    """A path from the root of one of the forest's trees to a leaf."""

    tree: int
    turns: str  # L or R for each level.
    probability: float  # Within its tree.
    leaf_age: float  # Years; for age groups, a position among the groups' indices.
    leaf_spread: float  # The leaf's standard deviation.


@dataclasses.dataclass(frozen=True)
class Explanation:
    head_maps: Float[np.ndarray, "heads height width"] | None  # Each ABC head's output energy, scaled to peak at 1.
    paths: list[TreePath]  # The most likely paths of each tree. It is empty for a model without a forest.
