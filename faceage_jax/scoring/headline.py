"""A result in a few lines, never without what it covers."""

from typing import Any

from faceage_jax import wording
from faceage_jax.scoring.metrics import main_figure

_FIGURES = {
    "mae": ("MAE {} years", "{:.2f}"),
    "exact": ("exact {}", "{:.1%}"),
    "inside": ("{} inside the label's range", "{:.1%}"),
}


def headline(metrics: dict[str, Any]) -> list[str]:
    run = metrics["run"]
    data = f"{run['dataset']} (synthetic faces)" if run["synthetic"] else run["dataset"]
    if test := metrics.get("test"):
        lines = [f"Test on {data}: {_scores(test)}", f"Covers {metrics['covers']}"]
        if "mae" in test:
            lines += [*_ranges(test), _intervals(test)]
        lines += _age_check(test)
    elif not metrics["folds"]:  # Nothing was trained or scored.
        lines = []
    else:
        reason = "runtime.score_test is off" if metrics.get("test_withheld") else "there are no test images to score"
        lines = [f"No test score on {data}: {reason}"]
        if validation := metrics.get("validation"):
            figure = f"{_figure(validation)} over {validation['count']:,} images"
            how = "which chose the epoch" if metrics["folds"][0]["val"] else "cross-fitted"
            lines.append(f"Validation on {data}, {how}: {figure}")
    return lines + _epochs(metrics) + metrics["notes"]


def _figure(scores: dict[str, Any]) -> str:
    phrase, number = _FIGURES[name := main_figure(scores)]
    return phrase.format(number.format(scores[name]))


def _scores(test: dict[str, Any]) -> str:
    name, details = main_figure(test), []
    number = _FIGURES[name][1].format
    if interval := test[f"{name}_interval"]:
        details.append(f"95% interval {number(interval[0])}-{number(interval[1])}")
    if test[f"{name}_fold_std"] is not None:
        details.append(f"mean over folds {number(test[f'{name}_fold_mean'])}")
    if "constant_guess_mae" in test:
        details.append(f"a constant guess gets {test['constant_guess_mae']:.2f}")
    others = [f"{title} {test[key]:.1%}" for key, title in (("cs5", "CS(5)"), ("one_off", "one-off")) if key in test]
    return ", ".join([_figure(test) + (f" ({'; '.join(details)})" if details else ""), *others])


def _ranges(test: dict[str, Any]) -> list[str]:
    if "ranges" not in test:
        return []
    labels = wording.count_of(test["ranges"], "label is a range", "labels are ranges")
    return [f"{labels}, and so in no figure in years; {test['inside']:.1%} of their estimates lie inside"]


def _intervals(test: dict[str, Any]) -> str:
    fewest, most = test["calibration_people"]
    basis = wording.people_or_photos(most, test.get("calibration_photos", [-1])[-1])
    basis = basis if fewest == most else f"{fewest:,} to {basis}, by fold or by age"
    if test["calibrated"]:
        state = f"calibrated on {basis}"
    else:
        state = f"uncalibrated: only {basis} to calibrate on" if fewest == most else f"partly uncalibrated: {basis}"
    return f"90% intervals ({state}) cover {test['coverage']:.1%}, and are {test['interval_width']:.1f} years wide"


def _age_check(test: dict[str, Any]) -> list[str]:
    if not (test.get("age_check_targets") and test["minors"]):
        return []
    share, check = next(iter(test["age_check_targets"].items()))
    minors, adults = (
        f"{check[key]['count']:,} of {check[key]['of']:,}" for key in ("minors_accepted", "adults_rejected")
    )
    basis = f"from {wording.count_of(check['validation_minors'], 'photo')}" + ", too few to show it" * (
        not check["enough_minors"]
    )
    return [
        f"To accept {float(share):.0%} of minors, validation gives a challenge age of "
        f"{wording.span(check['challenge_age'])} ({basis}): "
        f"it accepts {minors} photos of minors, and rejects {adults} of adults"
    ]


def _epochs(metrics: dict[str, Any]) -> list[str]:
    kept = [fold["best_epoch"] for fold in metrics["folds"] if fold["best_epoch"]]
    validated = any(fold["val"] for fold in metrics["folds"])
    why = "chosen on validation data" if validated else "the last, as nobody was set aside"
    return [f"Kept epoch {wording.span(kept)} of {metrics['run']['epochs']}, {why}"] if kept else []
