"""Defines the evaluation protocols, which divide a data set into training, validation and test rows.

A split depends on who is in the photos, on their ages and on their bytes. It depends on no seed, name or path.
"""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int, Shaped

from faceage_jax.ages import Ranges
from faceage_jax.data.dataset import Row
from faceage_jax.data.leakage.graph import Codes, PhotoGraph
from faceage_jax.errors import UserError

Indices = Int[np.ndarray, " rows"]
Mask = Bool[np.ndarray, " rows"]

PROTOCOLS = ("holdout", "kfold", "lopo", "official", "random", "all")
K_FOLDS = 5
TEST_SHARE = 0.2
VALIDATION_SHARE = 0.1
VALIDATION_PEOPLE = 10  # Calibration needs this many. They validate if that is no more than a fifth.

# Why a photo is in no part.
COPY = "copy"
PERSON_TESTED = "person is tested"  # Where a published fold trains on someone whom it also tests.
SEEN = "seen by the source model"
NO_FACE = "no face"
NO_LABEL = "no label"


@dataclasses.dataclass(frozen=True)
class Split:
    parts: Shaped[np.ndarray, " rows"]  # For each row "train", "val", "test", or why it is in none of them.

    def __getitem__(self, part: str) -> Indices:
        return np.flatnonzero(self.parts == part)


@dataclasses.dataclass(frozen=True)
class Known:
    """The rows of the people whom a source model has seen."""

    trained: Mask  # They can neither validate nor test.
    seen: Mask  # They, and the people whom it validated on. None of them can be tested.
    notes: tuple[str, ...] = ()


class Protocol:
    """The folds of one protocol over one data set."""

    def __init__(
        self,
        name: str,
        rows: Sequence[Row],
        graph: PhotoGraph,
        public: bool,
        validation_share: float | None = None,
        distilled: bool = False,
    ) -> None:
        """Finds the test rows of each fold. With `distilled`, a teacher gives the targets, so photos need no label."""
        if validation_share is not None and validation_share > 0.5:
            raise UserError(f"validation_share is {validation_share}. Set it from 0 to 0.5.")
        self.name, self.graph, self.has_subjects = name, graph, all(row.subject for row in rows)
        self.people = graph.subject if name == "official" else graph.person
        self._rows, self._share = rows, validation_share
        self._ages = np.array([row.label[0] for row in rows])
        self._faceless = np.array([not row.face_found for row in rows])
        self.given_val = np.array([name == "official" and row.part == "val" for row in rows])
        self.gives_validation = bool(self.given_val.any())
        self._dropped = unusable(rows, None if name == "official" else graph, public, distilled)
        self.given_folds = sorted({row.fold for row in rows if row.fold is not None}) if name == "official" else []
        self._tests = self._test_sets(np.flatnonzero(self._dropped == ""))

    def __len__(self) -> int:
        return len(self._tests)

    def check_fold(self, fold: int) -> None:
        if not 0 <= fold < len(self):
            folds = f"folds 0 to {len(self) - 1}" if len(self) > 1 else "only fold 0"
            raise UserError(f"There is no fold {fold}: protocol {self.name} has {folds} on this data set.")

    @property
    def test_rows(self) -> Indices:
        """The rows that some fold tests."""
        return np.concatenate(self._tests)

    def tested(self, known: Known) -> Split:
        """Marks as "test" every photo that some fold tests."""
        parts, tested = np.where(self._dropped == "", "train", self._dropped), self.test_rows
        parts[tested] = np.where(known.seen[tested], SEEN, "test")
        return Split(parts)

    def split(self, fold: int, known: Known | None = None, validate: bool = True) -> Split:
        self.check_fold(fold)
        nobody = np.zeros(len(self._rows), bool)
        known, parts, test = known or Known(nobody, nobody), self._dropped.copy(), self._tests[fold]

        def mark(rows: Indices | Mask, part: str) -> None:
            parts[rows] = np.where(parts[rows] == "", part, parts[rows])

        mark(test[known.seen[test]], SEEN)
        mark(test, "test")
        mark(_in_groups_of(self.graph.picture, test), COPY)
        if self.name != "random":
            mark(_in_groups_of(self.people, test), PERSON_TESTED)
        mark(val := self._validation(np.flatnonzero(parts == ""), fold, known) if validate else test[:0], "val")
        mark(_in_groups_of(self.graph.picture, val), COPY)
        mark(self._faceless, NO_FACE)
        mark(parts == "", "train")
        if "train" not in parts:
            raise UserError(
                f"Protocol {self.name} leaves 0 photos to train on and {len(val)} to validate on. "
                "Each needs at least one person of its own: add photos, or choose another protocol."
            )
        return Split(parts)

    def leaked_share(self, split: Split) -> float | None:
        """Returns the share of test photos whose person also trains or validates, or None without subject ids."""
        used, test = np.concatenate([split["train"], split["val"]]), split["test"]
        return float(_in_groups_of(self.people, used)[test].mean()) if self.has_subjects and len(test) else None

    def _test_sets(self, usable: Indices) -> list[Indices]:
        if not len(usable):
            raise UserError(
                "This data set has no usable photo with a label. Prepare one with ages or, to train without a score, "
                "add teacher=MODEL and name no protocol."
            )
        if self.name == "official":
            return self._given_test_sets(usable)
        if self.name == "all":
            return [usable[:0]]
        if self.name == "random":
            photos = sorted(usable, key=lambda index: _shuffled("test", self._rows[index].digest))
            return [np.sort(photos[: _share(len(photos), TEST_SHARE)])]
        if self.name == "holdout":
            people = self._by_person(usable, "test")
            return [_joined(people[: _share(len(people), TEST_SHARE)])]
        if self.name == "kfold":
            return _balanced_folds(self._by_person(usable, "test"))
        if self.name == "lopo":
            if not self.has_subjects:
                raise UserError(
                    "Protocol lopo leaves one person out, and this data set does not say who is in its "
                    "photos. Add a subject column, or use holdout or kfold."
                )
            return sorted(self._by_person(usable, ""), key=lambda own: (len(self._name(own)), self._name(own)))
        raise UserError(f"There is no protocol {self.name!r}. Choose from {', '.join(PROTOCOLS)}.")

    def _given_test_sets(self, usable: Indices) -> list[Indices]:
        if self.given_folds:
            given = np.array([self._rows[index].fold for index in usable])
            return [usable[given == fold] for fold in self.given_folds]
        if not any(row.part for row in self._rows):
            raise UserError("This data set comes with no split, so it has no official protocol. Use holdout.")
        return [usable[[self._rows[index].part == "test" for index in usable]]]

    def _validation(self, rest: Indices, fold: int, known: Known) -> Indices:
        fit = rest[~known.trained[rest]]
        if self._share is None and self.given_val[fit].any():
            return fit[self.given_val[fit]]
        # Those who validated the source model do so again, which leaves more new people to learn from.
        wanted, salt = self._validation_count(len(np.unique(self.people[rest]))), f"validation {fold}"
        again, new = (self._by_person(fit[known.seen[fit] == seen], salt) for seen in (True, False))
        chosen = self._over_the_ages(again, wanted)
        return _joined(chosen + self._over_the_ages(new, min(wanted - len(chosen), self._validation_count(len(new)))))

    def _validation_count(self, people: int) -> int:
        if self._share is None:
            return max(_share(people, VALIDATION_SHARE), min(VALIDATION_PEOPLE, people // 5))
        return _share(people, self._share) if self._share else 0

    def _over_the_ages(self, shuffled: list[Indices], count: int) -> list[Indices]:
        """Draws one person from each of `count` equal strata of age."""
        if not (count := min(count, len(shuffled))):
            return []
        by_age = np.argsort([self._ages[photos].mean() for photos in shuffled], kind="stable")
        return [shuffled[places.min()] for places in np.array_split(by_age, count)]

    def _by_person(self, rows: Indices, salt: str) -> list[Indices]:
        """Groups the rows by person, in an order that only the ids and the salt decide."""
        rows = rows[np.argsort(self.people[rows], kind="stable")]
        people = np.split(rows, np.flatnonzero(np.diff(self.people[rows])) + 1) if len(rows) else []
        return sorted(people, key=lambda photos: _shuffled(salt, self._name(photos)))

    def _name(self, photos: Indices) -> str:
        return self.graph.names[self.people[photos[0]]]


def unusable(
    rows: Sequence[Row], graph: PhotoGraph | None, public: bool, distilled: bool = False
) -> Shaped[np.ndarray, " rows"]:
    """Returns for each row why no part can use it, or "". With `graph`, surplus copies are unusable too."""
    reasons = [
        NO_LABEL if row.age is None and not distilled else "" if row.face_found or public else NO_FACE for row in rows
    ]
    dropped = np.array(reasons, object)
    if graph is not None:
        usable = np.flatnonzero(dropped == "")
        labels = np.array([rows[index].label for index in usable.tolist()]).reshape(-1, 2)
        dropped[usable[surplus(graph.picture[usable], labels)]] = COPY
    return dropped


def surplus(pictures: Codes, labels: Ranges) -> Mask:
    """Marks all copies of a picture but one, preferring a labelled one. If their labels disagree, it marks all."""
    labelled = ~np.isnan(labels[:, 0])
    order = np.argsort(~labelled, kind="stable")
    distinct, first = np.unique(pictures[order], return_index=True)
    kept = order[first][np.searchsorted(distinct, pictures)]
    disputed = np.isin(pictures, pictures[labelled & (labels != labels[kept]).any(1)])
    return disputed | (kept != np.arange(len(pictures)))


def _in_groups_of(codes: Codes, rows: Indices) -> Mask:
    return np.isin(codes, codes[rows])


def _balanced_folds(people: list[Indices]) -> list[Indices]:
    if len(people) < K_FOLDS:
        raise UserError(f"Protocol kfold needs {K_FOLDS} people, and there are {len(people)}. Use holdout.")
    folds: list[list[int]] = [[] for _ in range(K_FOLDS)]
    for photos in people:
        min(folds, key=len).extend(photos)
    return [np.sort(fold) for fold in folds]


def _shuffled(salt: str, key: str) -> bytes:
    return hashlib.sha256(f"{salt}/{key}".encode(errors="surrogateescape")).digest()


def _share(count: int, share: float) -> int:
    return max(1, round(count * share))


def _joined(people: list[Indices]) -> Indices:
    return np.sort(np.concatenate([np.zeros(0, int), *people]))
