"""metrics.json and its companions, for one fold or for many."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from faceage_jax import files, wording
from faceage_jax.data.dataset import Dataset
from faceage_jax.evaluation.metrics import score
from faceage_jax.evaluation.predictions import Predictions

FORMAT_VERSION = 1
METRICS, PREDICTIONS, REPORT = "metrics.json", "predictions.csv", "report.html"


@dataclasses.dataclass(frozen=True)
class FoldRecord:
    """What a fold's predictions alone do not tell."""

    fold: int
    calibration_people: int
    seen_photos: int  # Test photos left out because the source model trained on them or on their person.
    seen_people: int
    train: int = 0
    val: int = 0
    copies_dropped: int = 0
    overlap_dropped: int = 0
    leaked_share: float | None = None
    constant_guess: float | None = None  # The training ages' median.
    best_epoch: int | None = None
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)


def compose(
    run: dict[str, Any], predictions: Predictions | None, folds: Sequence[FoldRecord], of_folds: int, notes: list[str]
) -> dict[str, Any]:
    metrics: dict[str, Any] = {"format_version": FORMAT_VERSION, "run": run, "partial": len(folds) < of_folds}
    if predictions is not None:
        test = score(predictions)
        test["leaked_share"] = _leaked_share(predictions, folds)
        if not predictions.scale.groups:
            people = [fold.calibration_people for fold in folds]
            test["calibration_people"] = [min(people), max(people)]
            guesses = {fold.fold: fold.constant_guess for fold in folds}
            if None not in guesses.values():
                guessed = np.array([guesses[fold] for fold in predictions["fold"]])
                test["constant_guess_mae"] = float(np.abs(guessed - predictions["age"]).mean())
        metrics |= {"covers": _covers(run, test, len(folds), of_folds), "test": test}
        if skipped := sorted(predictions.groups.keys() - test["by_group"].keys()):
            notes = [*notes, f"No scores by {', '.join(skipped)}: too many distinct values for a group."]
    return metrics | {"notes": notes + _left_out(folds), "folds": [dataclasses.asdict(fold) for fold in folds]}


def write(
    workdir: epath.Path,
    metrics: dict[str, Any],
    predictions: Predictions | None,
    dataset: Dataset,
    *,
    report: bool = True,
    faces: int = 0,
) -> None:
    if predictions is not None:
        predictions.write(workdir / PREDICTIONS)
    if report:
        from faceage_jax.evaluation.report import render  # Matplotlib is slow to import.

        files.write_atomically(workdir / REPORT, render(metrics, predictions, dataset, faces))
    files.write_json(workdir / METRICS, metrics)  # Last: it marks the work as finished.


def _covers(run: dict[str, Any], test: dict[str, Any], folds: int, of_folds: int) -> str:
    parts = [f"{folds} of {wording.count_of(of_folds, 'fold')}"]
    if test["people"]:
        parts.append(wording.people(test["people"]))
    parts.append(wording.count_of(test["count"], "image"))
    if test["no_face"]:
        parts[-1] += f" ({test['no_face']:,} with no face found)"
    text = f"{', '.join(parts)}; protocol {run['protocol']}"
    if not test["people"]:
        text += "; split by photo: people may repeat"
    elif run["protocol"] == "random":
        text += f"; leaked: {test['leaked_share']:.1%} of test images show someone seen in training"
    return text + ("; a partial result" if folds < of_folds else "")


def _leaked_share(predictions: Predictions, folds: Sequence[FoldRecord]) -> float | None:
    shares = {fold.fold: fold.leaked_share for fold in folds}
    by_image = [shares[fold] for fold in predictions["fold"]]
    return None if None in by_image else float(np.mean(np.array(by_image)))


def _left_out(folds: Sequence[FoldRecord]) -> list[str]:
    notes = []
    if photos := sum(fold.seen_photos for fold in folds):
        people = wording.people(sum(fold.seen_people for fold in folds))
        notes.append(
            f"Left out of the score: {wording.count_of(photos, 'photo')} of {people} that the source model "
            "trained on, known by file or by subject id."
        )
    each = " in a fold, at most" if len(folds) > 1 else ""
    if copies := max(fold.copies_dropped for fold in folds):
        notes.append(f"Not used: {wording.count_of(copies, 'identical file')}{each}.")
    if overlap := max(fold.overlap_dropped for fold in folds):
        notes.append(f"Not trained on: {wording.count_of(overlap, 'photo')} of people who are tested{each}.")
    return notes
