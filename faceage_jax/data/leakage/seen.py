"""What a model has trained and validated on, so that later runs and scores can leave it out."""

import base64
import dataclasses
import unicodedata
from typing import Any, Self

import numpy as np

from faceage_jax import files, wording
from faceage_jax.data.dataset import Dataset, Row
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.leakage.near_copies import likenesses
from faceage_jax.data.leakage.search import near_pairs
from faceage_jax.data.protocols import Indices, Known, Mask, Split
from faceage_jax.data.subjects import is_a_name

_OWN = "csv"  # Ids from any set of a user's own are kept under this one kind.


@dataclasses.dataclass(frozen=True)
class Traces:
    """Enough to recognise some photos and their people, and too little to show them."""

    photos: frozenset[str] = frozenset()  # Digests of the source files.
    likenesses: frozenset[str] = frozenset()  # In base 64.
    people: dict[str, frozenset[str]] = dataclasses.field(default_factory=dict)  # Hashed ids, by kind of data set.

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        people = {kind: frozenset(ids) for kind, ids in stored["people"].items()}
        return cls(frozenset(stored["photos"]), frozenset(stored["likenesses"]), people)

    def to_json(self) -> dict[str, Any]:
        people = {kind: sorted(ids) for kind, ids in self.people.items()}
        return {"photos": sorted(self.photos), "likenesses": sorted(self.likenesses), "people": people}

    def plus(self, dataset: Dataset, indices: Indices) -> "Traces":
        rows, kind = [dataset.rows[index] for index in indices], id_space(dataset)
        looks = [] if dataset.description.synthetic else likenesses(dataset.shards, len(dataset.rows))[indices]
        ids = frozenset(files.fingerprint(row.person) for row in rows if row.subject)
        encoded = frozenset(base64.b64encode(look.tobytes()).decode() for look in looks)
        return self | Traces(frozenset(row.digest for row in rows), encoded, {kind: ids})

    def __or__(self, other: "Traces") -> "Traces":
        kinds, nobody = sorted(self.people | other.people), frozenset[str]()
        people = {kind: self.people.get(kind, nobody) | other.people.get(kind, nobody) for kind in kinds}
        return Traces(self.photos | other.photos, self.likenesses | other.likenesses, people)

    def shown_in(self, dataset: Dataset) -> Mask:
        shown = np.array([row.digest in self.photos for row in dataset.rows])
        if self.likenesses and not dataset.description.synthetic:
            ours = np.array([np.frombuffer(base64.b64decode(look), np.uint8) for look in sorted(self.likenesses)])
            shown[near_pairs(likenesses(dataset.shards, len(dataset.rows)), ours)[:, 0]] = True
        return shown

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


def _hashed_ids(row: Row) -> set[str]:
    """Also as it is spelt: a stored hash cannot be made again under a later rule for ids."""
    spelt = " ".join(unicodedata.normalize("NFKC", row.subject).casefold().split())
    return {files.fingerprint(row.person), files.fingerprint(spelt)}
