"""Reads a finished run's settings and its score on each test photo. The data set is not needed."""

import dataclasses
from typing import Any, Self

import numpy as np
from etils import epath

from faceage_jax import wording
from faceage_jax.ages import Ranges
from faceage_jax.data.leakage.graph import codes
from faceage_jax.data.subjects import subject_key
from faceage_jax.data_prep.labels import parse_age, parse_label
from faceage_jax.data_prep.source import BadLabel
from faceage_jax.data_prep.table import read_table
from faceage_jax.errors import UserError
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.experiments.setup.identity import without_seed
from faceage_jax.io import files, spreadsheet
from faceage_jax.scoring.metrics import main_figure
from faceage_jax.scoring.predictions import Predictions
from faceage_jax.scoring.uncertainty import People, Values
from faceage_jax.stored import results

_RESTORE = "Restore it from a copy, or repeat the run in another workdir."
_TOLERANCE = 1e-3  # Between the score of predictions.csv and the one in metrics.json.


@dataclasses.dataclass(frozen=True)
class FinishedRun:
    workdir: epath.Path
    about: dict[str, Any]  # Descriptions of its data set, its model and what its score covers.
    test: dict[str, Any]  # As in metrics.json.
    seed: int
    settings: dict[str, Any]  # The rest of the run's identity, by dotted name.
    rows: list[int]  # The test photos' rows in the data set, in order.
    scores: Values  # For each photo that the main metric covers.
    people: People

    @property
    def figure(self) -> str:
        return main_figure(self.test)

    def tested_as(self, other: Self) -> bool:
        """Tells whether two runs have the same test set."""
        if self.test["fingerprint"] and other.test["fingerprint"]:
            return self.test["fingerprint"] == other.test["fingerprint"]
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
        settings = without_seed(identity) | {key: run[key] for key in ("dtype", "accumulate")}
        if "scored_model" in settings and run.get("settings") and "calibrated_on" not in run:
            settings["scored_model"] = run["settings"]  # So that the scores of several seeds' models form a group.

        rows, subjects, scores = _read_predictions(path := workdir / results.PREDICTIONS, figure)
        counted = ~np.isnan(scores)
        people = codes([subject_key(spreadsheet.from_text(subject)) for subject in subjects])[1]
        whole = len(set(rows)) == len(rows) == count and people_count in (None, len(set(people)), len(set(subjects)))
        if not (whole and counted.any() and abs(scores[counted].mean() - stated) <= _TOLERANCE):
            raise UserError(f"{path} no longer has the photos, people and score that metrics.json gives. {_RESTORE}")
        people = people if people_count else np.arange(count)
        return cls(workdir, about, test, seed, settings, rows, scores[counted], people[counted])


def _read_predictions(path: epath.Path, figure: str) -> tuple[list[int], list[str], Values]:
    """Returns each photo's row, subject and score. Users may have saved the file from a spreadsheet program."""
    if not path.exists():
        raise UserError(f"{path} is missing. {_RESTORE}")
    table = read_table(path, ("dataset_row", "age", "predicted_age", "subject"), remedy=_RESTORE)
    try:
        cells = sorted((line.cells for line in table), key=_row)
        columns = {"label": _ranges([row["age"] for row in cells])}
        if figure == "exact":  # Groups do not overlap, so a group's lowest age identifies it.
            named = _ranges([row.get("predicted_group") or row["predicted_age"] for row in cells])
            columns |= {"true_group": columns["label"][:, 0], "predicted_group": named[:, 0]}
        else:
            columns["predicted_age"] = np.array([parse_age(row["predicted_age"]) for row in cells])
    except BadLabel as error:
        raise UserError(f"{path} has been changed: {error}. {_RESTORE}") from error
    return list(map(_row, cells)), [row["subject"] for row in cells], Predictions((), columns, {}).scores(figure)


def _row(cells: dict[str, str]) -> int:
    if not (number := subject_key(cells["dataset_row"])).isdecimal():  # A spreadsheet may write 7 as 7.0.
        raise BadLabel(f"dataset_row is not a whole number ({wording.one_line(cells['dataset_row'])!r})")
    return int(number)


def _ranges(texts: list[str]) -> Ranges:
    return np.array([(low, low if high is None else high) for low, high in map(parse_label, texts)]).reshape(-1, 2)
