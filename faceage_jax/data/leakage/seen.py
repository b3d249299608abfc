"""What a model has trained and validated on, so that later runs and scores can leave it out."""

import base64
import dataclasses
import unicodedata
from typing import Any, Self

import numpy as np

from faceage_jax import files, wording
from faceage_jax.data.dataset import Dataset, Row
from faceage_jax.data.leakage import near_copies
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.leakage.perceptual_hash import FACE, FACE_V1, PHOTO, SCENE
from faceage_jax.data.protocols import Indices, Known, Mask, Split
from faceage_jax.data.subjects import is_a_name

_OWN = "csv"  # Ids from any set of a user's own are kept under this one kind.
_HASH_KEYS = {FACE_V1: "likenesses", FACE: "v2_face_hashes", PHOTO: "v2_photo_hashes", SCENE: "v2_scene_hashes"}

Sets = dict[str, frozenset[str]]


@dataclasses.dataclass(frozen=True)
class Traces:
    """Enough to recognise some photos and their people, and too little to show them."""

    photos: frozenset[str] = frozenset()  # Digests of the source files.
    hashes: Sets = dataclasses.field(default_factory=dict)  # Perceptual hashes in base 64, by kind.
    people: Sets = dataclasses.field(default_factory=dict)  # Hashed ids, by kind of data set.

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        hashes = {kind: frozenset(stored[key]) for kind, key in _HASH_KEYS.items() if stored.get(key)}
        return cls(
            frozenset(stored["photos"]), hashes, {kind: frozenset(ids) for kind, ids in stored["people"].items()}
        )

    def to_json(self) -> dict[str, Any]:
        hashes = {key: sorted(self.hashes.get(kind, ())) for kind, key in _HASH_KEYS.items()}
        return {
            "photos": sorted(self.photos),
            **hashes,
            "people": {kind: sorted(ids) for kind, ids in self.people.items()},
        }

    def plus(self, dataset: Dataset, indices: Indices) -> "Traces":
        rows, hashes = [dataset.rows[index] for index in indices], {}
        for kind in dataset.hash_kinds:
            own = near_copies.hashes_of(dataset, kind)[indices]
            hashes[kind] = frozenset(base64.b64encode(one).decode() for one in own[own.any(1)])
        ids = frozenset(files.fingerprint(row.person) for row in rows if row.subject)
        return self | Traces(frozenset(row.digest for row in rows), hashes, {id_space(dataset): ids})

    def __or__(self, other: "Traces") -> "Traces":
        return Traces(self.photos | other.photos, _union(self.hashes, other.hashes), _union(self.people, other.people))

    def shown_in(self, dataset: Dataset) -> Mask:
        """Which rows of `dataset` are one of these photos, or a near-copy of one."""
        shown = np.array([row.digest in self.photos for row in dataset.rows])
        ours = {kind: near_copies.as_hashes([*map(base64.b64decode, sorted(own))]) for kind, own in self.hashes.items()}
        theirs = {kind: near_copies.hashes_of(dataset, kind) for kind, other in near_copies.THRESHOLDS if other in ours}
        shown[near_copies.matches(theirs, ours)[:, 0]] = True
        return shown

    @property
    def likenesses(self) -> frozenset[str]:
        return self.hashes.get(FACE_V1, frozenset())

    def needs_same_alignment(self, dataset: Dataset) -> bool:
        """Whether only face hashes can recognise many of these photos in `dataset`, as in earlier releases."""
        faces, photos, scenes = (len(self.hashes.get(kind, ())) for kind in (FACE_V1, PHOTO, SCENE))
        return 0.95 * faces > (photos + scenes if PHOTO in dataset.hash_kinds else 0)

    def named_in(self, dataset: Dataset, kind: str) -> Mask:
        ids = self.people.get(kind, frozenset())
        return np.array([bool(ids and row.subject) and not ids.isdisjoint(_hashed_ids(row)) for row in dataset.rows])


@dataclasses.dataclass(frozen=True)
class Seen:
    """Of a model, and all its ancestors and teachers."""

    trained: Traces = Traces()
    validated: Traces = Traces()
    notes: tuple[str, ...] = ()  # On what cannot be recognised.

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(Traces.from_json(stored["trained"]), Traces.from_json(stored["validated"]), tuple(stored["notes"]))

    def to_json(self) -> dict[str, Any]:
        return {"trained": self.trained.to_json(), "validated": self.validated.to_json(), "notes": self.notes}

    def plus(self, dataset: Dataset, split: Split) -> "Seen":
        return Seen(self.trained.plus(dataset, split["train"]), self.validated.plus(dataset, split["val"]), self.notes)

    def __or__(self, other: "Seen") -> "Seen":
        notes = tuple(dict.fromkeys(self.notes + other.notes))
        return Seen(self.trained | other.trained, self.validated | other.validated, notes)

    def recognises(
        self, dataset: Dataset, same: PhotoGraph, unrelated_ids: bool = False, tied: frozenset[str] = frozenset()
    ) -> Known:
        """The rows of whoever is in a seen photo or a near-copy of one, or has a seen id."""
        sides, own, notes = (self.trained, self.validated), id_space(dataset), list(self.notes)
        shown = np.array([side.shown_in(dataset) for side in sides])
        found, is_name = shown.copy(), np.array([is_a_name(row.subject) for row in dataset.rows])
        for kind in () if unrelated_ids else sorted(self.trained.people):
            named = np.array([side.named_in(dataset, kind) for side in sides])
            # Every public set numbers its people from 1, as users do. Only a shared photo ties two kinds' numbers.
            tied |= {kind} if kind == own or (shown & named).any() else set()
            counts = named if kind in tied else named & is_name
            found |= counts
            if (named := named & ~counts).any() and _OWN in (kind, own):
                notes.append(
                    f"{wording.count_of(int(named.any(0).sum()), 'photo')} with ids that the source model knows from "
                    "another data set count as other people's, since no photo is shared."
                )
        trained, seen, by_photo = (
            np.isin(same.person, same.person[rows]) for rows in (found[0], found.any(0), shown.any(0))
        )
        if by_id := int((seen & ~by_photo).sum()):
            notes.append(
                f"The source model knows the people in {wording.count_of(by_id, 'photo')} by their subject ids alone. "
                "If equal ids stand for other people, pass --unrelated_ids, or --config.unrelated_ids=true to train."
            )
        return Known(trained, seen, tuple(notes), tied)


def id_space(dataset: Dataset) -> str:
    """The sets among which one id means one person."""
    return dataset.description.kind if dataset.description.public else _OWN


def _union(one: Sets, other: Sets) -> Sets:
    return {key: one.get(key, frozenset()) | other.get(key, frozenset()) for key in sorted(one | other)}


def _hashed_ids(row: Row) -> set[str]:
    """Also as it is spelt: a stored hash cannot be made again under a later rule for ids."""
    spelt = " ".join(unicodedata.normalize("NFKC", row.subject).casefold().split())
    return {files.fingerprint(row.person), files.fingerprint(spelt)}
