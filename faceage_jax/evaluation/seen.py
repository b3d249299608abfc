"""What a model has trained on, so that a later score can leave it out."""

import dataclasses
from typing import Any, Self

import numpy as np
from jaxtyping import Bool

from faceage_jax import files
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.protocols import Indices


@dataclasses.dataclass(frozen=True)
class Seen:
    photos: frozenset[str] = frozenset()  # Digests of the source files.
    people: dict[str, frozenset[str]] = dataclasses.field(default_factory=dict)  # Hashed ids, by kind of data set.

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(frozenset(stored["photos"]), {kind: frozenset(ids) for kind, ids in stored["people"].items()})

    def to_json(self) -> dict[str, Any]:
        return {"photos": sorted(self.photos), "people": {kind: sorted(ids) for kind, ids in self.people.items()}}

    def plus(self, dataset: Dataset, indices: Indices) -> "Seen":
        rows, kind = [dataset.rows[index] for index in indices], dataset.description.kind
        ids = self.people.get(kind, frozenset()) | {files.fingerprint(row.person) for row in rows if row.subject}
        return Seen(self.photos | {row.digest for row in rows}, self.people | {kind: ids})

    def recognises(self, dataset: Dataset, unrelated_ids: bool = False) -> Bool[np.ndarray, " rows"]:
        """Rows of a person who is in a seen photo, or whose id was seen."""
        known = {row.person for row in dataset.rows if row.digest in self.photos}
        for kind, ids in self.people.items():
            if not unrelated_ids and _may_share_ids(kind, dataset.description.kind):
                known |= {row.person for row in dataset.rows if row.subject and files.fingerprint(row.person) in ids}
        return np.array([row.person in known for row in dataset.rows])


def _may_share_ids(one: str, other: str) -> bool:
    """Two public data sets number their people apart. A CSV could list any real set's people."""
    return one == other or ("csv" in (one, other) and "demo" not in (one, other))
