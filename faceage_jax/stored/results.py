"""Composes, writes and reads the results of one fold or many: metrics.json, predictions.csv and the report."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from faceage_jax import wording
from faceage_jax.data import protocols
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.protocols import Split
from faceage_jax.io import files
from faceage_jax.scoring.calibration import ADULT, Calibration
from faceage_jax.scoring.challenge import FALSE_ACCEPTS
from faceage_jax.scoring.metrics import age_check_evidence, score
from faceage_jax.scoring.predictions import Predictions
from faceage_jax.stored import migrations

FORMAT_VERSION = 1
METRICS, PREDICTIONS = "metrics.json", "predictions.csv"
VALIDATION = "validation.csv"  # As predictions.csv, for the validation photos.
_FALSE_ACCEPTS = (FALSE_ACCEPTS, 0.05)  # The rates for which an age check is scored.


@dataclasses.dataclass(frozen=True)
class FoldRecord:
    """The facts about one fold that its predictions do not contain."""

    fold: int
    seen_photos: int  # Test photos left out because the source model knows them or their person.
    seen_people: int
    train: int = 0
    val: int = 0
    copies_dropped: int = 0
    overlap_dropped: int = 0
    no_face_dropped: int = 0
    also: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)  # Each further set's photos, by part.
    calibration: dict[str, Any] = dataclasses.field(default_factory=dict)
    leaked_share: float | None = None
    constant_guess: float | None = None  # The median of the training ages.
    best_epoch: int | None = None
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, fold: int, dataset: Dataset, split: Split, **more: Any) -> "FoldRecord":
        counted = ("train", "val", protocols.COPY, protocols.PERSON_TESTED, protocols.NO_FACE)
        train, val, copies, overlap, no_face = (len(split[part]) for part in counted)
        seen = split[protocols.SEEN]
        return cls(fold, len(seen), dataset.count_people(seen), train, val, copies, overlap, no_face, **more)

    def under(self, calibration: Calibration) -> "FoldRecord":
        return dataclasses.replace(self, calibration=dataclasses.asdict(calibration.near(ADULT)))


def compose(
    run: dict[str, Any], predictions: Predictions | None, folds: Sequence[FoldRecord], of_folds: int, notes: list[str]
) -> dict[str, Any]:
    metrics: dict[str, Any] = {"format_version": FORMAT_VERSION, "run": run, "partial": len(folds) < of_folds}
    if predictions is not None:
        test = _test_scores(predictions, folds)
        metrics |= {"covers": _covers(run, test, len(folds), of_folds), "test": test}
        if skipped := sorted(predictions.groups.keys() - test["by_group"].keys()):
            notes = [*notes, f"There are no scores by {', '.join(skipped)}, because of too many distinct values."]
    return metrics | {
        "notes": notes + _left_out(folds) + _further_sets(folds),
        "folds": [dataclasses.asdict(fold) for fold in folds],
    }


def read(workdir: epath.Path) -> dict[str, Any]:
    metrics = files.read_json(workdir / METRICS)
    files.check_format(metrics, FORMAT_VERSION, workdir / METRICS)
    with files.parsing(workdir / METRICS):
        return migrations.metrics_record(metrics)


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
        from faceage_jax.scoring.report import files_of  # Matplotlib is slow to import.

        for name, content in files_of(metrics, predictions, dataset, faces).items():
            files.write_atomically(workdir / name, content)
    files.write_json(workdir / METRICS, metrics)  # Written last, because it marks the run as finished.


def _test_scores(predictions: Predictions, folds: Sequence[FoldRecord]) -> dict[str, Any]:
    test = score(predictions) | {"fingerprint": predictions.fingerprint}
    by_number = {fold.fold: fold for fold in folds}
    own = [by_number[fold] for fold in predictions["fold"]]  # Each photo's fold.
    leaks, guesses = [fold.leaked_share for fold in own], [fold.constant_guess for fold in own]
    test["leaked_share"] = None if None in leaks else float(np.array(leaks).mean())
    if "mae" in test and None not in guesses:
        errors = np.abs(np.array(guesses) - predictions.labels[:, 0])
        test["constant_guess_mae"] = float(errors[predictions.has_exact_age].mean())
    if predictions.in_years:
        calibrations = {fold.fold: Calibration.from_json(fold.calibration) for fold in folds}
        by_photo = [calibrations[fold] for fold in predictions["fold"]]
        layers = list(map(Calibration.at, by_photo, predictions["predicted_age"]))
        test["calibration_people"] = _span([layer.people for layer in layers])
        test["calibration_photos"] = _span([layer.images for layer in layers])
        test["age_check_targets"] = {
            str(share): _age_check(predictions, calibrations, share) for share in _FALSE_ACCEPTS
        }
    return test


def _age_check(predictions: Predictions, calibrations: dict[int, Calibration], false_accepts: float) -> dict[str, Any]:
    """Returns the test error rates at the challenge age that each photo's fold chose on validation data."""
    chosen = {fold: calibrations[fold].challenge(ADULT, false_accepts) for fold in set(predictions["fold"])}
    ages = [chosen[fold].age for fold in predictions["fold"]]
    return age_check_evidence(predictions, predictions["predicted_age"] >= ages) | {
        "challenge_age": _span(ages),
        "validation_minors": min(own.people for own in chosen.values()),
        "enough_minors": all(own.supported for own in chosen.values()),
    }


def _covers(run: dict[str, Any], test: dict[str, Any], folds: int, of_folds: int) -> str:
    parts = [f"{folds} of {wording.count_of(of_folds, 'fold')}"]
    if test["people"]:
        parts.append(wording.people(test["people"]))
    parts.append(wording.count_of(test["count"], "image"))
    if test["no_face"]:
        parts[-1] += f" ({test['no_face']:,} with no face found)"
    text = f"{', '.join(parts)}; protocol {run['protocol']}"
    if not test["people"]:
        text += "; split by photo, so one person may be in both training and test"
    elif run["protocol"] == "random":
        text += f"; leaked: {test['leaked_share']:.1%} of test images show someone seen in training"
    return text + ("; a partial result" if folds < of_folds else "")


def _span(values: list[int]) -> list[int]:
    return [min(values), max(values)]


def _left_out(folds: Sequence[FoldRecord]) -> list[str]:
    notes = []
    if photos := sum(fold.seen_photos for fold in folds):
        people = sum(fold.seen_people for fold in folds)
        whose = f" of {wording.people(people)}" if people < photos else ""
        notes.append(
            f"Left out of the score: {wording.count_of(photos, 'photo')}{whose} that the source model trained or "
            "validated on. They were recognised by file, near-copy or subject id."
        )
    each = " in a fold, at most" if len(folds) > 1 else ""
    if copies := max((fold.copies_dropped for fold in folds), default=0):
        notes.append(f"Not used: {wording.count_of(copies, 'copy', 'copies')}, identical or nearly identical{each}.")
    if faceless := max((fold.no_face_dropped for fold in folds), default=0):
        notes.append(f"Not used: {wording.count_of(faceless, 'photo')} in which no face was found{each}.")
    if overlap := max((fold.overlap_dropped for fold in folds), default=0):
        notes.append(f"Not trained on: {wording.count_of(overlap, 'photo')} of people who are in the test set{each}.")
    return notes


def _further_sets(folds: Sequence[FoldRecord]) -> list[str]:
    notes = []
    for place, name in enumerate(folds[-1].also if folds else ()):
        counts = [list(fold.also.values())[place] for fold in folds]  # A set may have been renamed between folds.
        spans = {part: wording.span([own.get(part, 0) for own in counts]) for own in counts for part in sorted(own)}
        trained, left = spans.pop("train", "0"), "; ".join(f"{part}: {count}" for part, count in spans.items())
        notes.append(
            f"Also trained on {trained} of the photos in {name}{' in a fold' * (len(folds) > 1)}."
            + f" Left out ({left})." * bool(left)
        )
    return notes
