"""The main data set and those in `also`, as one table whose rows are numbered on from the main set's.

Only the main set validates and tests. A row of another set trains unless something ties it to someone who does.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Shaped

from faceage_jax import files
from faceage_jax.ages import AgeScale, Ranges
from faceage_jax.data import protocols
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.leakage.near_copies import copies_among
from faceage_jax.data.leakage.seen import Seen, id_space
from faceage_jax.data.protocols import Indices, Known, Split
from faceage_jax.data.subjects import is_a_name
from faceage_jax.errors import UserError

# Why a photo of a further set is in no part, beside the reasons that the main set has too.
HELD_OUT = "person is validated or tested"
OWN_TEST = "in its own set's test part"
OUT_OF_RANGE = "label outside the model's range"

_HELD_PARTS = ("val", "test", protocols.SEEN, protocols.PERSON_TESTED)


@dataclasses.dataclass(frozen=True)
class TrainingSets:
    main: Dataset
    main_same: PhotoGraph
    also: Sequence[Dataset] = ()
    scale: AgeScale = dataclasses.field(default_factory=AgeScale)
    taught: bool = False  # With a teacher, a photo needs no label.
    unrelated_ids: bool = False

    def __post_init__(self) -> None:
        method = self.main.description.alignment.method
        for dataset in self.also:
            drawn = dataset.description.synthetic or self.main.description.synthetic
            if dataset.description.alignment.method != method and not drawn:  # Near-copies would go unseen.
                raise UserError(
                    f"{dataset.name} is not aligned as {self.main.name} is. Prepare it with --align={method}."
                )
            if not (dataset.is_labelled or self.taught):
                raise UserError(f"{dataset.name} has no ages. Name a model to learn them from, as in teacher=builtin.")

    def __iter__(self) -> Iterator[Dataset]:
        return iter((self.main, *self.also))

    @functools.cached_property
    def labels(self) -> Ranges:
        return np.concatenate([dataset.labels for dataset in self])

    @functools.cached_property
    def same(self) -> PhotoGraph:
        """Over all sets, so that a chain of copies and ids counts wherever it leads."""
        if not self.also:
            return self.main_same
        pairs, spaces = copies_among(list(self)), self._id_spaces()
        rows = [row for dataset in self for row in dataset.rows]
        # The main set's split rests on its own search, which may have found a pair that this one did not.
        _, first, which = np.unique(self.main_same.picture, return_index=True, return_inverse=True)
        pairs = np.concatenate([pairs, np.stack([np.arange(len(which)), first[which]], 1)])
        if not self.unrelated_ids:
            spaces = _merged(spaces, [row.subject and row.person for row in rows], PhotoGraph.of(rows, pairs))
        apart = [
            dataclasses.replace(row, subject=row.subject and "id " + files.fingerprint([space, row.person]))
            for row, space in zip(rows, spaces, strict=True)
        ]
        return PhotoGraph.of(apart, pairs)

    def known_to(self, seen: Seen) -> Known:
        """The main set's rows, also where only a further set's photos tie their person to what was seen."""
        others = [seen.recognises(dataset, PhotoGraph.of(dataset.rows), self.unrelated_ids) for dataset in self.also]
        alike = [
            own.tied for dataset, own in zip(self.also, others, strict=True) if id_space(dataset) == id_space(self.main)
        ]
        known = seen.recognises(self.main, self.main_same, self.unrelated_ids, frozenset[str]().union(*alike))
        trained, met = (
            self._of_people(np.flatnonzero(np.concatenate([getattr(own, side) for own in (known, *others)])))
            for side in ("trained", "seen")
        )
        return Known(trained[: len(self.main.rows)], met[: len(self.main.rows)], known.notes)

    def extended(self, split: Split) -> Split:
        """The main set's `split`, and after it the part of each further row. The test part never changes."""
        if not self.also:
            return split
        parts = np.concatenate([self._parted_again(split).parts, self._unusable])
        further = np.arange(len(parts)) >= len(split.parts)
        parts[further & self._maybe_of_people(np.flatnonzero(np.isin(split.parts, _HELD_PARTS)))] = HELD_OUT
        if self.main.is_labelled:  # Where it has a picture, it has decided on it.
            parts[(parts == "") & np.isin(self.same.picture, self.same.picture[~further])] = protocols.COPY
        else:
            parts[parts == "train"] = ""
        free = np.flatnonzero(parts == "")
        parts[free] = np.where(protocols.surplus(self.same.picture[free], self.labels[free]), protocols.COPY, "train")
        return Split(parts)

    def without(self, split: Split, rows: Indices) -> Split:
        """`split`, less some training rows of the main set, and their people's further rows."""
        parts, gone = split.parts.copy(), self._maybe_of_people(rows)
        gone[: len(self.main.rows)] = self._of_people(rows)[: len(self.main.rows)]
        parts[gone] = parts[rows] = HELD_OUT
        return Split(parts)

    def each(self, split: Split) -> list[tuple[Dataset, Split]]:
        """Each set with its own piece of an extended split."""
        ends = np.cumsum([len(dataset.rows) for dataset in self])[:-1]
        return list(zip(self, map(Split, np.split(split.parts, ends)), strict=True))

    def added_to(self, seen: Seen, split: Split) -> Seen:
        """A photo that is in no part counts with its person, since it may have an id or a look that the rest lack."""
        parts, spare = split.parts.copy(), ~np.isin(split.parts, ("train", "val", "test"))
        for part in ("val", "train"):
            parts[spare & self._of_people(split[part])] = part
        for dataset, own in self.each(Split(parts)):
            seen = seen.plus(dataset, own)
        return seen

    def counts(self, split: Split) -> dict[str, dict[str, int]]:
        """For each further set, its photos in each part."""
        return {dataset.name: dict(collections.Counter(own.parts.tolist())) for dataset, own in self.each(split)[1:]}

    def _parted_again(self, split: Split) -> Split:
        """The main set's, where a further set shows that two of its people are one."""
        parts, own = split.parts.copy(), self.main_same.person
        for held, used, reason in (("test", ("train", "val"), protocols.PERSON_TESTED), ("val", "train", HELD_OUT)):
            rows = Split(parts)[held]
            parts[self._of_people(rows)[: len(own)] & ~np.isin(own, own[rows]) & np.isin(parts, used)] = reason
        if "train" not in parts:
            raise UserError(
                f"The sets in also tie everyone in {self.main.name} to someone who is validated or tested, so nobody "
                "is left to train on. Prepare it with their subject ids."
            )
        return Split(parts)

    def _of_people(self, rows: Indices) -> protocols.Mask:
        return np.isin(self.same.person, self.same.person[rows])

    def _maybe_of_people(self, rows: Indices) -> protocols.Mask:
        """Also by an id that a public set and a user's own share. That may be chance, but costs only some photos."""
        ids = set() if self.unrelated_ids else {self.main.rows[row].person for row in rows.tolist()}
        named = [
            row.person in ids and not (dataset.description.public and self.main.description.public)
            for dataset in self.also
            for row in dataset.rows
        ]
        return self._of_people(np.concatenate([rows, len(self.main.rows) + np.flatnonzero(named)]))

    @functools.cached_property
    def _unusable(self) -> Shaped[np.ndarray, " rows"]:
        """For each further row, why no fold can use it, or ""."""
        rows, first = [row for dataset in self.also for row in dataset.rows], len(self.main.rows)
        reasons = np.array(["" if row.face_found else protocols.NO_FACE for row in rows], object)
        reasons[self.scale.excludes(self.labels[first:])] = OUT_OF_RANGE
        tested = first + np.flatnonzero([row.part == "test" for row in rows])
        reasons[self._of_people(tested)[first:]] = OWN_TEST
        return reasons

    def _id_spaces(self) -> list[str]:
        """For each row, the sets among which its id means one person."""
        if self.unrelated_ids:
            return [dataset.name for dataset in self for _ in dataset.rows]
        return ["" if is_a_name(row.subject) else id_space(dataset) for dataset in self for row in dataset.rows]


def _merged(spaces: list[str], ids: list[str], same: PhotoGraph) -> list[str]:
    """Two spaces are one if a picture has the same id in both."""
    homes, met = {space: space for space in spaces}, collections.defaultdict(set)
    for space, person, picture in zip(spaces, ids, same.picture.tolist(), strict=True):
        if person:
            met[picture, person].add(space)
    for tied in set(map(frozenset, met.values())):
        for one, other in itertools.pairwise(sorted(tied)):
            old, new = homes[other], homes[one]
            homes = {space: new if home == old else home for space, home in homes.items()}
    return [homes[space] for space in spaces]
