"""Defines a prepared data set, which has a row of labels for each face."""

import dataclasses
import functools
import math
import os
import re
from collections.abc import Iterable, Sequence

import numpy as np
from etils import epath

from faceage_jax import wording
from faceage_jax.ages import AgeScale, Ranges
from faceage_jax.data.leakage.perceptual_hash import FACE_V1
from faceage_jax.data.subjects import subject_key
from faceage_jax.errors import UserError
from faceage_jax.faces.align import Alignment
from faceage_jax.io import buckets


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    path: str  # As the source names it, with forward slashes.
    age: float | None  # Years, or where a range starts. None is a photo without a label.
    subject: str = ""
    part: str = ""  # "train", "val" or "test" where the source gives a split.
    fold: int | None = None  # Where the source gives folds.
    groups: dict[str, str] = dataclasses.field(default_factory=dict)
    digest: str = ""  # Of the source file's bytes, and of the face's box where the source gives one.
    face_found: bool = True
    age_to: float | None = None  # Where a range ends, inclusive.
    neighbour_hidden: bool = False  # Another face in the stored crop is black.

    @property
    def label(self) -> tuple[float, float]:
        low = math.nan if self.age is None else self.age
        return low, low if self.age_to is None else self.age_to

    @property
    def person(self) -> str:
        """The person's normalised id. Without a subject, each distinct photo counts as another person."""
        return subject_key(self.subject) if self.subject else self.digest


@dataclasses.dataclass(frozen=True)
class Description:
    """The properties of a whole data set."""

    kind: str
    protocol: str  # The one it is usually scored under.
    scale: AgeScale = dataclasses.field(default_factory=AgeScale)  # Always in years.
    alignment: Alignment = dataclasses.field(default_factory=Alignment)
    synthetic: bool = False
    preparation: str = ""  # A fingerprint of the code, detector and landmarks that cut the faces.
    groups: tuple[str, ...] = ()  # Where every label is one of a few ranges that don't overlap: those, youngest first.
    public: bool = True  # A published set or the demo, and not a user's own photos.


class Damaged(UserError):
    def __init__(self, path: epath.Path, cause: object) -> None:
        super().__init__(f"{path} is damaged ({cause}). Run the same `faceage prepare` again, which rebuilds it.")


@dataclasses.dataclass(frozen=True)
class Dataset:
    name: str
    description: Description
    rows: Sequence[Row]  # Row i labels face i of the shards.
    shards: epath.Path  # On a disk.
    fingerprint: str  # Of photos, labels and alignment; not of names or paths.
    hold: object = dataclasses.field(default=None, repr=False, compare=False)  # A lock that keeps the shards there.
    hash_kinds: tuple[str, ...] = (FACE_V1,)  # The hashes that find its near-copies. A stored run keeps its own.

    @functools.cached_property
    def labels(self) -> Ranges:
        return np.array([row.label for row in self.rows], np.float32)

    @property
    def is_labelled(self) -> bool:
        return not np.isnan(self.labels).all()

    @functools.cached_property
    def hidden_count(self) -> int:
        """The number of faces with a hidden neighbour."""
        return sum(row.neighbour_hidden for row in self.rows)

    def notes_on_neighbours(self, model_hides: bool) -> list[str]:
        """Returns a note if `predict` would crop these photos differently, for a model that hides neighbours or not."""
        alignment = self.description.alignment
        if model_hides and alignment.method == "auto" and not (alignment.hide_neighbours or self.description.synthetic):
            return [f"{self.name} is from an earlier release, and its crops show neighbouring faces. Prepare it again."]
        if not model_hides and self.hidden_count:
            return [
                f"A neighbouring face is hidden in {wording.count_of(self.hidden_count, 'photo')} of {self.name}. "
                "`predict` does not hide neighbours for this model, so it gives other ages for such photos."
            ]
        return []

    def count_people(self, indices: Iterable[int]) -> int:
        return len({self.rows[index].person for index in indices})


def data_root(named: str | os.PathLike[str] | None = None) -> epath.Path:
    return buckets.path(named or os.environ.get("FACEAGE_DATA_DIR") or "~/faceage_data")


def folder_of(name: str, root: epath.Path) -> epath.Path:
    if not name or name.startswith(".") or re.search(r"[/\\,]", name):
        raise UserError(
            f"{name!r} cannot name a data set: a name has no slash, comma or leading dot. "
            "`faceage prepare KIND SOURCE --name=NAME` makes a data set, and `dataset=NAME` uses it."
        )
    return root / name
