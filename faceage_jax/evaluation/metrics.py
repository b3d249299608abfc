"""Scores from a table of predictions."""

import itertools
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from faceage_jax.evaluation.predictions import CHECK_AGES, Predictions

AGE_BANDS = (0, 3, 7, 13, 18, 25, 35, 50, 65, 80)  # Where each starts.
ADULT = 18
CHALLENGE_AGES = (18, 21, 25)
MAX_GROUP_VALUES = 50  # A column with more, or with a value for almost every image, is an id or a note, not a group.
_RESAMPLES = 2000
_RELIABILITY_BINS = 10


def score(predictions: Predictions) -> dict[str, Any]:
    scores = _overall(predictions)
    if not predictions.scale.groups:
        starts = np.array(AGE_BANDS)[np.digitize(predictions["age"], AGE_BANDS) - 1]
        names = {start: f"{start}-{end - 1}" for start, end in itertools.pairwise(AGE_BANDS)}
        scores["by_age"] = {
            names.get(start, f"{start}+"): _overall(predictions.where(starts == start)) for start in np.unique(starts)
        }
        scores["reliability"] = {str(age): _reliability(predictions, age) for age in CHECK_AGES}
    scores["by_group"] = {
        name: {value or "(blank)": _overall(predictions.where(column == value)) for value in values}
        for name, column in predictions.groups.items()
        if len(values := np.unique(column).tolist()) <= min(MAX_GROUP_VALUES, max(10, len(predictions) // 2))
    }
    return scores


def _overall(predictions: Predictions) -> dict[str, Any]:
    errors, people = predictions.errors, predictions.person_numbers()
    name, values = ("exact", (errors == 0) * 1.0) if predictions.scale.groups else ("mae", np.abs(errors))
    per_fold = [values[predictions["fold"] == fold].mean() for fold in np.unique(predictions["fold"])]
    return {
        "count": len(predictions),
        "people": int(people.max()) + 1 if predictions.has_subjects else None,
        "no_face": int((predictions["face_found"] == 0).sum()),
        name: float(values.mean()),
        f"{name}_interval": bootstrap_interval(values, people),
        f"{name}_fold_mean": float(np.mean(per_fold)),
        f"{name}_fold_std": float(np.std(per_fold, ddof=1)) if len(per_fold) > 1 else None,
        **(_in_groups(predictions) if predictions.scale.groups else _in_years(predictions)),
    }


def _in_years(predictions: Predictions) -> dict[str, Any]:
    errors, ages, low, high = predictions.errors, predictions["age"], predictions["low"], predictions["high"]
    of_minors = predictions["predicted_age"][ages < ADULT]
    return {
        "bias": float(errors.mean()),
        **{f"cs{years}": float((np.abs(errors) <= years).mean()) for years in range(1, 11)},
        "coverage": float(((low <= ages) & (ages <= high)).mean()),
        "interval_width": float((high - low).mean()),
        "calibrated": bool(predictions["calibrated"].all()),
        "minors": len(of_minors),
        "minors_estimated_at_least": {
            str(age): float((of_minors >= age).mean()) if len(of_minors) else None for age in CHALLENGE_AGES
        },
    }


def _in_groups(predictions: Predictions) -> dict[str, Any]:
    names = predictions.scale.groups
    confusion = np.zeros((len(names), len(names)), int)
    np.add.at(confusion, (predictions["age"].astype(int), predictions["predicted_age"].astype(int)), 1)
    return {
        "one_off": float((np.abs(predictions.errors) <= 1).mean()),
        "per_class": {
            name: {"count": int(row.sum()), "exact": float(row[index] / row.sum()) if row.any() else None}
            for index, (name, row) in enumerate(zip(names, confusion, strict=True))
        },
        "confusion": confusion.tolist(),  # True group by predicted group.
    }


def bootstrap_interval(values: Float[np.ndarray, " images"], people: Int[np.ndarray, " images"]) -> list[float] | None:
    """A 95% interval for the mean. It resamples whole people, since one person's errors go together."""
    sums, counts = np.bincount(people, values), np.bincount(people)
    if len(sums) < 2:
        return None
    random = np.random.default_rng(0)
    draws = (random.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    return np.quantile([sums[draw].sum() / counts[draw].sum() for draw in draws], (0.025, 0.975)).tolist()


def _reliability(predictions: Predictions, age: int) -> list[dict[str, float]]:
    """For each tenth of stated probability, how many of those faces really are at least `age`."""
    stated, true = predictions[f"p_at_least_{age}"], predictions["age"] >= age
    bins = np.minimum((stated * _RELIABILITY_BINS).astype(int), _RELIABILITY_BINS - 1)
    return [
        {"stated": float(stated[inside].mean()), "observed": float(true[inside].mean()), "count": int(inside.sum())}
        for inside in (bins == index for index in np.unique(bins))
    ]
