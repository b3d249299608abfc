"""A finished run as a comparison needs it: its settings, and its score on each test photo. No data set is opened."""

import dataclasses
from typing import Any, Self

import numpy as np
from etils import epath

from faceage_jax import files, spreadsheet, wording
from faceage_jax.ages import Ranges, years_outside
from faceage_jax.data.leakage.graph import codes
from faceage_jax.data.subjects import subject_key
from faceage_jax.data_prep.labels import parse_age, parse_label
from faceage_jax.data_prep.source import BadLabel
from faceage_jax.data_prep.table import read_table
from faceage_jax.errors import UserError
from faceage_jax.experiments import workdir as workdirs
from faceage_jax.experiments.identity import but_for_the_seed
from faceage_jax.scoring import results
from faceage_jax.scoring.metrics import main_figure
from faceage_jax.scoring.uncertainty import People, Values

_RESTORE = "Restore it from a copy, or repeat the run in another workdir."
_TOLERANCE = 1e-3  # Of the figure that the table gives, from the one in metrics.json.


@dataclasses.dataclass(frozen=True)
class FinishedRun:
    workdir: epath.Path
    about: dict[str, Any]  # Its data set, model and cover, for people.
    test: dict[str, Any]  # As in metrics.json.
    seed: int
    settings: dict[str, Any]  # All else that makes it this run, by dotted name.
    rows: list[int]  # The test photos' places in the data set, in order.
    scores: Values  # Of the photos that the main figure covers.
    people: People

    @property
    def figure(self) -> str:
        return main_figure(self.test)

    def tested_as(self, other: Self) -> bool:
        """Results from before test sets had a fingerprint can only tell by their data set's."""
        fingerprints = [run.test.get("fingerprint") for run in (self, other)]
        if all(fingerprints):
            return fingerprints[0] == fingerprints[1]
        return (self.settings["data"], self.rows) == (other.settings["data"], other.rows)

    @classmethod
    def read(cls, workdir: epath.Path) -> Self:
        identity = workdirs.read_record(workdir)["identity"]
        if not (workdir / results.METRICS).exists():
            raise UserError(f"The run in {workdir} has not finished. Repeat its command, or leave it out.")
        metrics = results.read(workdir)
        with files.parsing(workdir / results.METRICS):
            if "test" not in metrics:
                raise UserError(
                    f"The run in {workdir} has no test score. If runtime.score_test was off, repeat it with that on."
                )
            run, test = metrics["run"], metrics["test"]
            seed, figure = run["seed"], main_figure(test)
            count, people_count, stated = test["count"], test["people"], float(test[figure])
            about = {"covers": metrics["covers"], **{key: run[key] for key in ("dataset", "synthetic", "model")}}
            settings = but_for_the_seed(identity) | {
                "dtype": run.get("dtype", "float32"),
                "accumulate": run.get("accumulate", 1),
            }
        if "scored_model" in settings and "settings" in run and "calibrated_on" not in run:
            settings["scored_model"] = run["settings"]  # So that the scores of several seeds' models form a group.

        cells = _cells(path := workdir / results.PREDICTIONS)
        try:
            cells.sort(key=_place)
            counted, scores = _scores(cells, figure)
        except (BadLabel, ValueError, KeyError) as error:
            raise UserError(f"{path} has been changed: {error}. {_RESTORE}") from error
        rows, subjects = list(map(_place, cells)), [row["subject"] for row in cells]
        people = codes([subject_key(spreadsheet.from_text(subject)) for subject in subjects])[1]
        whole = len(set(rows)) == len(rows) == count and people_count in (None, len(set(people)), len(set(subjects)))
        if not (whole and counted.any() and abs(scores[counted].mean() - stated) <= _TOLERANCE):
            raise UserError(f"{path} no longer has the photos, people and score that metrics.json gives. {_RESTORE}")
        people = people if people_count else np.arange(count)
        return cls(workdir, about, test, seed, settings, rows, scores[counted], people[counted])


def _cells(path: epath.Path) -> list[dict[str, str]]:
    """The table is the user's to open and save, so it is read as theirs are."""
    if not path.exists():
        raise UserError(f"{path} is missing. {_RESTORE}")
    columns = "dataset_row", "age", "predicted_age", "subject"
    return [line.cells for line in read_table(path, columns, remedy=_RESTORE)]


def _place(row: dict[str, str]) -> int:
    if not (number := subject_key(row["dataset_row"])).isdecimal():  # Spreadsheets respell it as they do an id.
        raise BadLabel(f"dataset_row is not a whole number ({wording.one_line(row['dataset_row'])!r})")
    return int(number)


def _scores(cells: list[dict[str, str]], figure: str) -> tuple[np.ndarray, Values]:
    """Which photos count, and each one's error in years, or 1 for a right answer."""
    labels = _ranges([row["age"] for row in cells])
    if figure == "exact":
        named = _ranges([row.get("predicted_group") or row["predicted_age"] for row in cells])
        return np.ones(len(cells), bool), (named == labels).all(1).astype(float)
    misses = np.abs(years_outside(np.array([parse_age(row["predicted_age"]) for row in cells]), labels))
    exact = labels[:, 0] == labels[:, 1]
    return (exact, misses) if figure == "mae" else (~exact, (misses == 0).astype(float))


def _ranges(texts: list[str]) -> Ranges:
    return np.array([(low, low if high is None else high) for low, high in map(parse_label, texts)]).reshape(-1, 2)
