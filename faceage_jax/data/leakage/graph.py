"""Builds the graph of photos and subject ids, whose connected parts are people.

Two rows are linked if they are the same file, near-copies of each other, or have the id of one person.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import scipy
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike

from faceage_jax.data.dataset import Dataset, Row
from faceage_jax.data.leakage.near_copies import copies_among
from faceage_jax.data.leakage.search import Pairs
from faceage_jax.data.subjects import is_a_name

Codes = Int[np.ndarray, " rows"]  # Equal for rows that belong together.

OWN = "csv"  # The namespace of all of a user's own data sets.
FOLDS = 5


def namespace(dataset: Dataset) -> str:
    return dataset.description.kind if dataset.description.public else OWN


@dataclasses.dataclass(frozen=True)
class IdRule:
    """Decides where equal ids are one person.

    A name is one person everywhere. Every data set numbers its people from 1, so a number is one person only within
    its namespace, and in the namespaces that are merged with it.
    """

    merged: tuple[frozenset[str], ...] = ()

    def merging(self, namespaces: Iterable[str]) -> "IdRule":
        group = frozenset(namespaces)
        apart = [other for other in self.merged if not other & group]
        return IdRule((group.union(*(other for other in self.merged if other & group)), *apart))

    def scope(self, subject: str, namespace: str) -> str:
        """Returns the scope of an id. Two equal ids are one person if their scopes are equal too."""
        return "" if is_a_name(subject) else next((min(own) for own in self.merged if namespace in own), namespace)

    def ids(self, datasets: Iterable[Dataset]) -> list[str]:
        """Returns each row's id within its scope."""
        return [f"{self.scope(row.subject, namespace(one))}/{row.person}" for one in datasets for row in one.rows]


@dataclasses.dataclass(frozen=True)
class PhotoGraph:
    picture: Codes  # Equal for identical files and near-copies.
    subject: Codes  # Equal for equal ids. It is an index into `names`.
    person: Codes  # Equal for all rows that pictures and ids link. It is the lowest `subject` among them.
    names: list[str]
    rule: IdRule = dataclasses.field(default_factory=IdRule)

    @classmethod
    def of(cls, rows: Sequence[Row], near_copies: Sequence[Sequence[int]] | Pairs = ()) -> Self:
        names, subject = codes([row.person for row in rows])
        picture = _joined(codes([row.digest for row in rows])[1], near_copies)
        return cls(picture, subject, together(subject, picture), names)

    @classmethod
    def of_dataset(cls, dataset: Dataset) -> Self:
        return cls.of(dataset.rows, copies_among([dataset]))

    def extended(self, datasets: Sequence[Dataset], unrelated_ids: bool) -> Self:
        """Returns the graph over several data sets, where this one covers the first."""
        rows, rule = [row for one in datasets for row in one.rows], IdRule()
        # The first set's split rests on its own search, which may have found a pair that this search misses.
        picture = self.of(rows, np.concatenate([copies_among(datasets), _links(self.picture)])).picture
        if unrelated_ids:
            ids = [f"{one.name}/{row.person}" for one in datasets for row in one.rows]
        else:  # Two namespaces are one if a picture has the same id in both.
            scopes = collections.defaultdict(set)
            spaces = [namespace(one) for one in datasets for _ in one.rows]
            for row, space, shown in zip(rows, spaces, picture.tolist(), strict=True):
                if row.subject:
                    scopes[shown, row.person].add(rule.scope(row.subject, space))
            for group in set(map(frozenset, scopes.values())):
                rule = rule.merging(group)
            ids = rule.ids(datasets)
        names, subject = codes(ids)
        return type(self)(picture, subject, together(subject, picture), names, rule)

    def people_of(self, rows: ArrayLike) -> Bool[np.ndarray, " rows"]:
        """Returns all rows of the people in `rows`, which holds indices or is a mask."""
        return np.isin(self.person, self.person[np.asarray(rows)])


def person_folds(people: Codes, count: int = FOLDS) -> Int[np.ndarray, " rows"]:
    """Deals the people into `count` folds in turn, and returns each row's fold."""
    return np.unique(people, return_inverse=True)[1] % count


def codes(keys: Sequence[str]) -> tuple[list[str], Codes]:
    """Returns the sorted distinct keys, and each key's index among them. NumPy would pad all keys to the longest."""
    places = {name: place for place, name in enumerate(sorted(set(keys)))}
    return list(places), np.array([places[key] for key in keys], int)


def together(own: Codes, other: Codes) -> Codes:
    """Joins the groups of `own` wherever `other` puts two rows in one group."""
    return _joined(own, _links(other))


def _links(groups: Codes) -> Pairs:
    """Pairs each row with the first row of its group."""
    _, first, which = np.unique(groups, return_index=True, return_inverse=True)
    return np.stack([np.arange(len(groups)), first[which]], 1)


def _joined(own: Codes, pairs_of_rows: Sequence[Sequence[int]] | Pairs) -> Codes:
    """Lowers each row's code to the lowest that a chain of pairs links it with."""
    one, other = own[np.array(pairs_of_rows, int).reshape(-1, 2).T]
    links = scipy.sparse.coo_array((np.ones(len(one), bool), (one, other)), shape=(len(own), len(own)))
    component = scipy.sparse.csgraph.connected_components(links, directed=False)[1]
    return np.unique(component, return_index=True)[1][component][own]
