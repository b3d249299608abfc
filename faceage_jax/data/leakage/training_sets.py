"""Joins the main data set and the additional ones in `also` into one table with consecutive row numbers.

Only the main set validates and tests. An additional row trains unless the graph links it to a held-out person.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Shaped

from faceage_jax.ages import AgeScale, Ranges
from faceage_jax.data import protocols
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.leakage.graph import OWN, Codes, IdRule, PhotoGraph, codes, namespace
from faceage_jax.data.leakage.seen import Seen
from faceage_jax.data.protocols import Indices, Known, Split
from faceage_jax.errors import UserError

# Why a photo of an additional set is in no part. The reasons in `protocols` apply too.
HELD_OUT = "person is validated or tested"
OWN_TEST = "in its own set's test part"
OUT_OF_RANGE = "label outside the model's range"

_HELD_PARTS = ("val", "test", protocols.SEEN, protocols.PERSON_TESTED)


@dataclasses.dataclass(frozen=True)
class TrainingSets:
    main: Dataset
    main_graph: PhotoGraph
    also: Sequence[Dataset] = ()
    scale: AgeScale = dataclasses.field(default_factory=AgeScale)
    distilled: bool = False  # With a teacher, a photo needs no label.
    unrelated_ids: bool = False

    def __post_init__(self) -> None:
        method = self.main.description.alignment.method
        for dataset in self.also:
            drawn = dataset.description.synthetic or self.main.description.synthetic
            if dataset.description.alignment.method != method and not drawn:
                raise UserError(
                    f"{dataset.name} is not aligned as {self.main.name} is. Prepare it with --align={method}."
                )
            if not (dataset.is_labelled or self.distilled):
                raise UserError(f"{dataset.name} has no ages. Name a teacher to estimate them, as in teacher=builtin.")

    def __iter__(self) -> Iterator[Dataset]:
        return iter((self.main, *self.also))

    @functools.cached_property
    def labels(self) -> Ranges:
        return np.concatenate([dataset.labels for dataset in self])

    @functools.cached_property
    def graph(self) -> PhotoGraph:
        return self.main_graph.extended(list(self), self.unrelated_ids) if self.also else self.main_graph

    def known_to(self, seen: Seen) -> Known:
        return seen.recognises(self.main, self.graph, self.unrelated_ids, self.also)

    def extended(self, split: Split) -> Split:
        """Appends the part of each additional row to the main set's `split`. The test part never changes."""
        if not self.also:
            return split
        parts = np.concatenate([self._mended(split).parts, self._unusable])
        additional = np.arange(len(parts)) >= len(split.parts)
        parts[additional & self._maybe_of_people(np.flatnonzero(np.isin(split.parts, _HELD_PARTS)))] = HELD_OUT
        if self.main.is_labelled:  # The main set's split has already decided on its own pictures.
            parts[(parts == "") & np.isin(self.graph.picture, self.graph.picture[~additional])] = protocols.COPY
        else:
            parts[parts == "train"] = ""
        free = np.flatnonzero(parts == "")
        parts[free] = np.where(protocols.surplus(self.graph.picture[free], self.labels[free]), protocols.COPY, "train")
        return Split(parts)

    def without(self, split: Split, rows: Indices) -> Split:
        """Holds out some training rows of the main set, and all other rows of their people."""
        parts, gone = split.parts.copy(), self._maybe_of_people(rows)
        gone[: len(self.main.rows)] = self.graph.people_of(rows)[: len(self.main.rows)]
        parts[gone] = parts[rows] = HELD_OUT
        return Split(parts)

    def each(self, split: Split) -> list[tuple[Dataset, Split]]:
        """Pairs each data set with its own piece of an extended split."""
        ends = np.cumsum([len(dataset.rows) for dataset in self])[:-1]
        return list(zip(self, map(Split, np.split(split.parts, ends)), strict=True))

    def added_to(self, seen: Seen, split: Split) -> Seen:
        """Adds this run's photos to `seen`. An unused photo counts with its person, as it may have another id."""
        parts, spare = split.parts.copy(), ~np.isin(split.parts, ("train", "val", "test"))
        for part in ("val", "train"):
            parts[spare & self.graph.people_of(split[part])] = part
        for dataset, own in self.each(Split(parts)):
            seen = seen.plus(dataset, own)
        return seen

    def counts(self, split: Split) -> dict[str, dict[str, int]]:
        """Counts each additional set's photos in each part."""
        return {dataset.name: dict(collections.Counter(own.parts.tolist())) for dataset, own in self.each(split)[1:]}

    def _mended(self, split: Split) -> Split:
        """Mends the main set's split where an additional set shows that two of its people are one."""
        parts, own = split.parts.copy(), self.main_graph.person
        for held, used, reason in (("test", ("train", "val"), protocols.PERSON_TESTED), ("val", "train", HELD_OUT)):
            rows = Split(parts)[held]
            parts[self.graph.people_of(rows)[: len(own)] & ~np.isin(own, own[rows]) & np.isin(parts, used)] = reason
        if "train" not in parts:
            raise UserError(
                f"The sets in also tie everyone in {self.main.name} to someone who is validated or tested, so nobody "
                "is left to train on. Prepare it with their subject ids."
            )
        return Split(parts)

    def _maybe_of_people(self, rows: Indices) -> protocols.Mask:
        """Returns all rows of the people in `rows`, also by a number that a public set and a user's set share."""
        # If the number is equal by chance, that costs only a few training photos.
        first, ids = len(self.main.rows), self._loose_ids
        return self.graph.people_of(np.concatenate([rows, first + np.flatnonzero(np.isin(ids[first:], ids[rows]))]))

    @functools.cached_property
    def _loose_ids(self) -> Codes:
        spaces = list(map(namespace, self))
        rule = IdRule().merging(spaces if spaces[0] == OWN else (spaces[0], OWN))
        return self.graph.subject if self.unrelated_ids else codes(rule.ids(self))[1]

    @functools.cached_property
    def _unusable(self) -> Shaped[np.ndarray, " rows"]:
        """The reason why no fold can use each additional row, or an empty string."""
        rows, first = [row for dataset in self.also for row in dataset.rows], len(self.main.rows)
        reasons = np.array(["" if row.face_found else protocols.NO_FACE for row in rows], object)
        reasons[self.scale.excludes(self.labels[first:])] = OUT_OF_RANGE
        tested = first + np.flatnonzero([row.part == "test" for row in rows])
        reasons[self.graph.people_of(tested)[first:]] = OWN_TEST
        return reasons
