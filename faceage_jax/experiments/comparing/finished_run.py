"""Reads a finished run's settings and its score on each test or validation photo. The data set is not needed."""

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
from faceage_jax.stored import estimates_file, results

PARTS = {"test": "test", "val": "validation"}  # Each part's full name, which is its key in metrics.json.
_FILES = {"test": results.PREDICTIONS, "val": results.VALIDATION}
_NO_SCORE = {
    "test": "If runtime.score_test was off, compare with --part=val.",
    "val": "Only a run of `train` or a single fold has one, and only if it has validation photos.",
}
_RESTORE = "Restore it from a copy, or repeat the run in another workdir."
_TOLERANCE = 1e-3  # Between the score of predictions.csv and the one in metrics.json.


@dataclasses.dataclass(frozen=True)
class FinishedRun:
    workdir: epath.Path
    about: dict[str, Any]  # Descriptions of its data set, its model and what its score covers.
    stated: dict[str, Any]  # The part's scores in metrics.json.
    seed: int
    settings: dict[str, Any]  # The rest of the run's identity, by dotted name.
    rows: list[int]  # The photos' rows in the data set, in order.
    scores: Values  # For each photo that the main metric covers.
    people: People | None  # None if only the mean is known, which is then the one value in `scores`.

    @property
    def figure(self) -> str:
        return main_figure(self.stated)

    def scored_as(self, other: Self) -> bool:
        """Tells whether two runs were scored on the same photos."""
        if self.stated.get("fingerprint") and other.stated.get("fingerprint"):
            return self.stated["fingerprint"] == other.stated["fingerprint"]
        return (self.settings["data"], self.rows) == (other.settings["data"], other.rows)

    @classmethod
    def read(cls, workdir: epath.Path, part: str) -> Self:
        identity, metrics = workdirs.read_record(workdir)["identity"], metrics_of(workdir)
        with files.parsing(workdir / results.METRICS):
            if PARTS[part] not in metrics:
                raise UserError(f"The run in {workdir} has no {PARTS[part]} score. {_NO_SCORE[part]}")
            run, stated = metrics["run"], metrics[PARTS[part]]
            seed, figure = run["seed"], main_figure(stated)
            count, people_count, mean = stated["count"], stated["people"], float(stated[figure])
            covers = metrics["covers"] if part == "test" else _validation_covers(stated, run)
            about = {"covers": covers, **{key: run[key] for key in ("dataset", "synthetic", "model")}}
        settings = without_seed(identity) | {key: run[key] for key in ("dtype", "accumulate")}
        if "scored_model" in settings:
            settings["scored_model"] = model_without_seed(run, settings["scored_model"])

        path = workdir / _FILES[part]
        if part == "val" and not path.exists() and (estimates := estimates_file.read(workdir)):
            rows = sorted(estimates.calibration_rows.tolist())  # Earlier releases did not write the file.
            return cls(workdir, about, stated, seed, settings, rows, np.array([mean]), None)
        rows, subjects, scores = _read_predictions(path, figure)
        counted = ~np.isnan(scores)
        people = codes([subject_key(spreadsheet.from_text(subject)) for subject in subjects])[1]
        whole = len(set(rows)) == len(rows) == count and people_count in (None, len(set(people)), len(set(subjects)))
        if not (whole and counted.any() and abs(scores[counted].mean() - mean) <= _TOLERANCE):
            raise UserError(f"{path} no longer has the photos, people and score that metrics.json gives. {_RESTORE}")
        people = people if people_count else np.arange(count)
        return cls(workdir, about, stated, seed, settings, rows, scores[counted], people[counted])


def metrics_of(workdir: epath.Path) -> dict[str, Any]:
    if not (workdir / results.METRICS).exists():
        raise UserError(f"The run in {workdir} has not finished. Repeat its command, or leave it out.")
    return results.read(workdir)


def model_without_seed(run: dict[str, Any], digest: str) -> str:
    """Returns a hash that the models of several seeds share, or else the model's own `digest`."""
    return run["settings"] if run.get("settings") and "calibrated_on" not in run else digest


def _validation_covers(stated: dict[str, Any], run: dict[str, Any]) -> str:
    people = f"{wording.people(stated['people'])}, " if stated["people"] else ""
    return f"{people}{wording.count_of(stated['count'], 'image')}; protocol {run['protocol']}"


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
