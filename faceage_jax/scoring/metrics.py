"""Computes scores from a table of predictions."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool

from faceage_jax.data.leakage.graph import codes
from faceage_jax.scoring.calibration import ADULT, CHALLENGE_AGES
from faceage_jax.scoring.challenge import YEARS_UNDER, ages_near
from faceage_jax.scoring.predictions import CHECK_AGES, Predictions
from faceage_jax.scoring.uncertainty import People, Scores, mae_interval, share_interval

Mask = Bool[np.ndarray, " photos"]

AGE_BANDS = (0, 3, 7, 13, 18, 25, 35, 50, 65, 80)  # The first age of each band.
MAX_GROUP_VALUES = 50  # A column with more, or with a value for almost every image, is an id or a note, not a group.
_RELIABILITY_BINS = 10


def score(predictions: Predictions) -> dict[str, Any]:
    """Returns all test scores. Those in years cover the exact ages; ranges and age groups have their own."""
    scores = _overall(predictions)
    if "mae" in scores:
        exact = predictions.where(predictions.has_exact_age)
        starts = np.array(AGE_BANDS)[np.digitize(exact.labels[:, 0], AGE_BANDS) - 1]
        names = {start: f"{start}-{end - 1}" for start, end in itertools.pairwise(AGE_BANDS)}
        scores["by_age"] = {
            names.get(start, f"{start}+"): _overall(exact.where(starts == start)) for start in np.unique(starts)
        }
        scores["reliability"] = {str(age): _reliability(exact, age) for age in CHECK_AGES}
    scores["by_group"] = _by_group(predictions, lambda rows: _overall(predictions.where(rows)))
    return scores


def main_figure(scores: dict[str, Any]) -> str:
    return next((name for name in ("mae", "exact") if name in scores), "inside")


def confidence_interval(figure: str, scores: Scores, people: People) -> list[float] | None:
    """Returns the 95% interval of a main metric, for a run's results and for `compare` alike."""
    return mae_interval(scores, people) if figure == "mae" else share_interval(scores, people)


def age_check_evidence(predictions: Predictions, accepted: Mask) -> dict[str, Any]:
    """Returns the error rates of an age check: overall, for each year of age near the limit, and for each group."""
    low, high = predictions.labels.T
    just_under = (low >= ADULT - YEARS_UNDER) & (high < ADULT)
    people = predictions.person_numbers()

    def rates(rows: Mask) -> dict[str, Any]:
        errors = _age_check_errors(predictions.where(rows), accepted[rows])
        return {"false_accepts": _rate(accepted, rows & just_under, people), **errors}

    years = {str(age): (np.floor(predictions.labels) == age).all(1) for age in ages_near(ADULT)}
    return rates(np.full(len(predictions), True)) | {
        "accepted_by_age": {age: _rate(accepted, rows, people) for age, rows in years.items()},
        "by_group": _by_group(predictions, rates),
    }


def _age_check_errors(predictions: Predictions, accepted: Mask) -> dict[str, Any]:
    """Returns both error rates of an age check. A label that spans the adult age counts for neither."""
    (low, high), people = predictions.labels.T, predictions.person_numbers()
    return {
        "minors_accepted": _rate(accepted, high < ADULT, people),
        "adults_rejected": _rate(~accepted, low >= ADULT, people),
    }


def _rate(hits: Mask, among: Mask, people: People) -> dict[str, Any]:
    return {
        "count": int(hits[among].sum()),
        "of": int(among.sum()),
        "share": float(hits[among].mean()) if among.any() else None,
        "interval": share_interval(hits[among], people[among]) if among.any() else None,
    }


def _by_group(predictions: Predictions, scores_of: Callable[[Mask], dict[str, Any]]) -> dict[str, Any]:
    scores = {}
    for name, column in predictions.groups.items():
        values, places = codes(column.tolist())
        if len(values) <= min(MAX_GROUP_VALUES, max(10, len(predictions) // 2)):
            scores[name] = {value or "(blank)": scores_of(places == place) for place, value in enumerate(values)}
    return scores


def _overall(predictions: Predictions) -> dict[str, Any]:
    scores: dict[str, Any] = {
        "count": len(predictions),
        "people": int(predictions.person_numbers().max()) + 1 if predictions.has_subjects else None,
        "no_face": int((predictions["face_found"] == 0).sum()),
    }
    if predictions.age_groups:
        scores |= _in_groups(predictions)
    if predictions.in_years:
        estimates = predictions["predicted_age"]
        checks = {str(age): _age_check_errors(predictions, estimates >= age) for age in CHALLENGE_AGES}
        scores["age_checks"] = checks
        scores["minors_estimated_at_least"] = {age: rates["minors_accepted"]["share"] for age, rates in checks.items()}
        if len(exact := predictions.where(predictions.has_exact_age)):
            scores |= _in_years(exact)
        if len(ranges := predictions.where(~predictions.has_exact_age)):
            scores |= _figure("inside", ranges)
            scores |= {"ranges": len(ranges), "years_outside": float(np.abs(ranges.errors).mean())}
    return scores


def _figure(name: str, predictions: Predictions) -> dict[str, Any]:
    values, folds = predictions.scores(name), np.unique(predictions["fold"], return_inverse=True)[1]
    per_fold = np.bincount(folds, values) / np.bincount(folds)
    return {
        name: float(values.mean()),
        f"{name}_interval": confidence_interval(name, values, predictions.person_numbers()),
        f"{name}_fold_mean": float(per_fold.mean()),
        f"{name}_fold_std": float(per_fold.std(ddof=1)) if len(per_fold) > 1 else None,
    }


def _in_years(predictions: Predictions) -> dict[str, Any]:
    errors, ages, low, high = predictions.errors, predictions.labels[:, 0], predictions["low"], predictions["high"]
    return {
        **_figure("mae", predictions),
        "bias": float(errors.mean()),
        **{f"cs{years}": float((np.abs(errors) <= years).mean()) for years in range(1, 11)},
        "coverage": float(((low <= ages) & (ages <= high)).mean()),
        "interval_width": float((high - low).mean()),
        "calibrated": bool(predictions["calibrated"].all()),
    }


def _in_groups(predictions: Predictions) -> dict[str, Any]:
    names, true, predicted = predictions.age_groups, predictions["true_group"], predictions["predicted_group"]
    confusion = np.zeros((len(names), len(names)), int)
    np.add.at(confusion, (true, predicted), 1)
    return {
        **_figure("exact", predictions),
        "one_off": float((np.abs(predicted - true) <= 1).mean()),
        "per_class": {
            name: {"count": int(row.sum()), "exact": float(row[index] / row.sum()) if row.any() else None}
            for index, (name, row) in enumerate(zip(names, confusion, strict=True))
        },
        "confusion": confusion.tolist(),  # True group by predicted group.
    }


def _reliability(predictions: Predictions, age: int) -> list[dict[str, float]]:
    """Returns, for each tenth of the stated probability, the share of faces that really are at least `age`."""
    stated, true = predictions[f"p_at_least_{age}"], predictions.labels[:, 0] >= age
    bins = np.minimum((stated * _RELIABILITY_BINS).astype(int), _RELIABILITY_BINS - 1)
    return [
        {"stated": float(stated[inside].mean()), "observed": float(true[inside].mean()), "count": int(inside.sum())}
        for inside in (bins == index for index in np.unique(bins))
    ]
