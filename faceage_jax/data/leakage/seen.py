"""Records what a model has trained and validated on, so that later runs and scores can leave it out."""

import base64
import dataclasses
import unicodedata
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from faceage_jax import wording
from faceage_jax.data.dataset import Dataset, Row
from faceage_jax.data.leakage import near_copies
from faceage_jax.data.leakage.graph import OWN, PhotoGraph, namespace
from faceage_jax.data.leakage.perceptual_hash import FACE, FACE_V1, PHOTO, SCENE
from faceage_jax.data.protocols import Indices, Known, Mask, Split
from faceage_jax.io import files

_HASH_KEYS = {FACE_V1: "likenesses", FACE: "v2_face_hashes", PHOTO: "v2_photo_hashes", SCENE: "v2_scene_hashes"}

Sets = dict[str, frozenset[str]]


@dataclasses.dataclass(frozen=True)
class Fingerprints:
    """Hashes that recognise some photos and their people."""

    photos: frozenset[str] = frozenset()  # Digests of the source files.
    hashes: Sets = dataclasses.field(default_factory=dict)  # Perceptual hashes in base 64, by kind.
    people: Sets = dataclasses.field(default_factory=dict)  # Hashed ids, by namespace.

    @classmethod
    def of(cls, dataset: Dataset, indices: Indices) -> Self:
        rows, hashes = [dataset.rows[index] for index in indices], {}
        for kind in dataset.hash_kinds:
            own = near_copies.hashes_of(dataset, kind)[indices]
            hashes[kind] = frozenset(base64.b64encode(one.tobytes()).decode() for one in own[own.any(1)])
        ids = frozenset(files.fingerprint(row.person) for row in rows if row.subject)
        return cls(frozenset(row.digest for row in rows), hashes, {namespace(dataset): ids})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        hashes = {kind: frozenset(stored[key]) for kind, key in _HASH_KEYS.items() if stored.get(key)}
        people = {space: frozenset(ids) for space, ids in stored["people"].items()}
        return cls(frozenset(stored["photos"]), hashes, people)

    def to_json(self) -> dict[str, Any]:
        hashes = {key: sorted(self.hashes.get(kind, ())) for kind, key in _HASH_KEYS.items()}
        people = {space: sorted(ids) for space, ids in self.people.items()}
        return {"photos": sorted(self.photos), **hashes, "people": people}

    def __or__(self, other: Self) -> Self:
        hashes, people = _union(self.hashes, other.hashes), _union(self.people, other.people)
        return type(self)(self.photos | other.photos, hashes, people)

    def shown_in(self, dataset: Dataset) -> Mask:
        """Tells which rows of `dataset` are one of these photos, or a near-copy of one."""
        shown = np.array([row.digest in self.photos for row in dataset.rows])
        ours = {kind: near_copies.as_hashes([*map(base64.b64decode, sorted(own))]) for kind, own in self.hashes.items()}
        theirs = {kind: near_copies.hashes_of(dataset, kind) for kind, other in near_copies.THRESHOLDS if other in ours}
        shown[near_copies.matches(theirs, ours)[:, 0]] = True
        return shown

    def has_id_of(self, row: Row, space: str) -> bool:
        """Tells whether a row's subject is one of these people."""
        if not (row.subject and (ids := self.people.get(space))):
            return False
        # The id is also tried as it is spelt, because a stored hash cannot follow a later rule for spellings.
        spelt = " ".join(unicodedata.normalize("NFKC", row.subject).casefold().split())
        return files.fingerprint(row.person) in ids or files.fingerprint(spelt) in ids

    def needs_same_alignment(self, dataset: Dataset) -> bool:
        """Tells whether only face hashes can recognise many of these photos, as in earlier releases."""
        faces, photos, scenes = (len(self.hashes.get(kind, ())) for kind in (FACE_V1, PHOTO, SCENE))
        return 0.95 * faces > (photos + scenes if PHOTO in dataset.hash_kinds else 0)


@dataclasses.dataclass(frozen=True)
class Seen:
    """What a model, its ancestors and their teachers have seen. It is stored as seen.json."""

    trained: Fingerprints = Fingerprints()
    validated: Fingerprints = Fingerprints()
    notes: tuple[str, ...] = ()  # Warnings about what cannot be recognised.

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        trained, validated = (Fingerprints.from_json(stored[side]) for side in ("trained", "validated"))
        return cls(trained, validated, tuple(stored["notes"]))

    def to_json(self) -> dict[str, Any]:
        return {"trained": self.trained.to_json(), "validated": self.validated.to_json(), "notes": self.notes}

    def plus(self, dataset: Dataset, split: Split) -> "Seen":
        return self | Seen(Fingerprints.of(dataset, split["train"]), Fingerprints.of(dataset, split["val"]))

    def __or__(self, other: "Seen") -> "Seen":
        notes = tuple(dict.fromkeys(self.notes + other.notes))
        return Seen(self.trained | other.trained, self.validated | other.validated, notes)

    def recognises(
        self, dataset: Dataset, graph: PhotoGraph, unrelated_ids: bool = False, also: Sequence[Dataset] = ()
    ) -> Known:
        """Finds the rows of `dataset` whose person is in a seen photo or has a seen id. `graph` covers `also` too."""
        sides, sets, main = (self.trained, self.validated), (dataset, *also), slice(len(dataset.rows))
        rows = [(row, namespace(one)) for one in sets for row in one.rows]
        shown = np.array([np.concatenate([side.shown_in(one) for one in sets]) for side in sides])
        rule, named, found, notes = graph.rule, {}, shown.copy(), list(self.notes)
        for space in () if unrelated_ids else sorted(self.trained.people):
            named[space] = np.array([[side.has_id_of(row, space) for row, _ in rows] for side in sides])
            # A seen photo with a seen id shows that two namespaces number their people alike.
            rule = rule.merging({space, *(rows[index][1] for index in np.flatnonzero((shown & named[space]).any(0)))})
        for space, has_id in named.items():
            counts = np.array([rule.scope(row.subject, own) == rule.scope(row.subject, space) for row, own in rows])
            found |= has_id & counts
            if (strangers := int((has_id & ~counts).any(0)[main].sum())) and OWN in (space, namespace(dataset)):
                notes.append(
                    f"The source model knows the subject ids of {wording.count_of(strangers, 'photo')} from another "
                    "data set. They count as different people, because the two data sets share no photo."
                )
        trained, seen, by_photo = (graph.people_of(own)[main] for own in (found[0], found.any(0), shown.any(0)))
        if by_id := int((seen & ~by_photo).sum()):
            notes.append(
                f"The source model knows the people in {wording.count_of(by_id, 'photo')} by their subject ids alone. "
                "If equal ids stand for other people, pass --unrelated_ids, or --config.unrelated_ids=true to train."
            )
        return Known(trained, seen, tuple(notes))


def _union(one: Sets, other: Sets) -> Sets:
    return {key: one.get(key, frozenset()) | other.get(key, frozenset()) for key in sorted(one | other)}
