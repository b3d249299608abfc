"""Which rows show the same picture, and which the same person."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
from jaxtyping import Int

from faceage_jax.data.dataset import Row

Codes = Int[np.ndarray, " rows"]  # Equal for rows that belong together.


@dataclasses.dataclass(frozen=True)
class Sameness:
    picture: Codes  # Identical files and near-copies.
    subject: Codes  # By id alone. A place in `names`.
    person: Codes  # Two ids on one picture are likely one person, who goes by the first of them.
    names: list[str]

    @classmethod
    def of(cls, rows: Sequence[Row], near_copies: Sequence[Sequence[int]] | np.ndarray = ()) -> Self:
        names, subject = codes([row.person for row in rows])
        picture = _joined(codes([row.digest for row in rows])[1], near_copies)
        first_with_picture = np.unique(picture, return_index=True, return_inverse=True)
        pairs = np.stack([np.arange(len(rows)), first_with_picture[1][first_with_picture[2]]], 1)
        return cls(picture, subject, _joined(subject, pairs), names)


def codes(keys: Sequence[str]) -> tuple[list[str], Codes]:
    """The distinct keys in order, and each key's place among them. NumPy would pad every key to the longest."""
    places = {name: place for place, name in enumerate(sorted(set(keys)))}
    return list(places), np.array([places[key] for key in keys], int)


def _joined(own: Codes, pairs_of_rows: Sequence[Sequence[int]] | np.ndarray) -> Codes:
    """Each row's code, lowered to the lowest that a chain of pairs links it with."""
    one, other = own[np.array(pairs_of_rows, int).reshape(-1, 2).T]
    links = scipy.sparse.coo_array((np.ones(len(one), bool), (one, other)), shape=(len(own), len(own)))
    component = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    return np.unique(component, return_index=True)[1][component][own]
