"""Which rows show the same picture, and which the same person."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
from jaxtyping import Int

from faceage_jax.data.dataset import Dataset, Row
from faceage_jax.data.leakage.near_copies import copies_among

Codes = Int[np.ndarray, " rows"]  # Equal for rows that belong together.


@dataclasses.dataclass(frozen=True)
class PhotoGraph:
    picture: Codes  # Identical files and near-copies.
    subject: Codes  # By id alone. A place in `names`.
    person: Codes  # Two ids on one picture are likely one person, who goes by the first of them.
    names: list[str]

    @classmethod
    def of(cls, rows: Sequence[Row], near_copies: Sequence[Sequence[int]] | np.ndarray = ()) -> Self:
        names, subject = codes([row.person for row in rows])
        picture = _joined(codes([row.digest for row in rows])[1], near_copies)
        return cls(picture, subject, together(subject, picture), names)

    @classmethod
    def of_dataset(cls, dataset: Dataset) -> Self:
        return cls.of(dataset.rows, copies_among([dataset]))


def codes(keys: Sequence[str]) -> tuple[list[str], Codes]:
    """The distinct keys in order, and each key's place among them. NumPy would pad every key to the longest."""
    places = {name: place for place, name in enumerate(sorted(set(keys)))}
    return list(places), np.array([places[key] for key in keys], int)


def together(own: Codes, other: Codes) -> Codes:
    """`own`, with its groups joined wherever `other` puts two rows in one."""
    _, first, which = np.unique(other, return_index=True, return_inverse=True)
    return _joined(own, np.stack([np.arange(len(own)), first[which]], 1))


def _joined(own: Codes, pairs_of_rows: Sequence[Sequence[int]] | np.ndarray) -> Codes:
    """Each row's code, lowered to the lowest that a chain of pairs links it with."""
    one, other = own[np.array(pairs_of_rows, int).reshape(-1, 2).T]
    links = scipy.sparse.coo_array((np.ones(len(one), bool), (one, other)), shape=(len(own), len(own)))
    component = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    return np.unique(component, return_index=True)[1][component][own]
