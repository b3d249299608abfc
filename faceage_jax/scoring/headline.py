"""Summarises a result in a few lines, which are printed and also begin the report and the model card."""

from typing import Any

from faceage_jax import wording
from faceage_jax.scoring.metrics import main_figure

_FIGURES = {
    "mae": ("MAE {} years", "{:.2f}".format),
    "exact": ("exact {}", "{:.1%}".format),
    "inside": ("{} inside the label's range", "{:.1%}".format),
}


def headline(metrics: dict[str, Any]) -> list[str]:
    """Returns the summary's lines. A test score always comes with what it covers."""
    run, folds, lines = metrics["run"], metrics["folds"], []
    data = f"{run['dataset']} (synthetic faces)" if run["synthetic"] else run["dataset"]
    validated = any(fold["val"] for fold in folds)
    if test := metrics.get("test"):
        lines = [f"Test on {data}: {_scores(test)}", f"Covers {metrics['covers']}"]
        if "mae" in test and "ranges" in test:
            labels = wording.count_of(test["ranges"], "label is a range", "labels are ranges")
            lines.append(f"The MAE leaves out ranges: {labels}, and {test['inside']:.1%} of their estimates are inside")
        lines += [_intervals(test)] if "mae" in test else []
    elif folds:
        reason = "runtime.score_test is off" if metrics.get("test_withheld") else "there are no test images to score"
        lines = [f"No test score on {data}: {reason}"]
        if scores := metrics.get("validation"):
            phrase, number = _FIGURES[name := main_figure(scores)]
            how = "which chose the epoch" if validated else "cross-fitted"
            score = phrase.format(number(scores[name]))
            lines.append(f"Validation on {data}, {how}: {score} over {scores['count']:,} images")
    if kept := [fold["best_epoch"] for fold in folds if fold["best_epoch"]]:
        why = "chosen on validation data" if validated else "the last, because there is no validation set"
        lines.append(f"Kept epoch {wording.span(kept)} of {run['epochs']}, {why}")
    return lines + metrics["notes"]


def _scores(test: dict[str, Any]) -> str:
    name, details = main_figure(test), []
    phrase, number = _FIGURES[name]
    if interval := test[f"{name}_interval"]:
        details.append(f"95% interval {number(interval[0])}-{number(interval[1])}")
    if test[f"{name}_fold_std"] is not None:
        details.append(f"mean over folds {number(test[f'{name}_fold_mean'])}")
    if "constant_guess_mae" in test:
        details.append(f"a constant guess gets {test['constant_guess_mae']:.2f}")
    others = [f"{title} {test[key]:.1%}" for key, title in (("cs5", "CS(5)"), ("one_off", "one-off")) if key in test]
    return ", ".join([phrase.format(number(test[name])) + (f" ({'; '.join(details)})" if details else ""), *others])


def _intervals(test: dict[str, Any]) -> str:
    fewest, most = test["calibration_people"]
    basis = wording.people_or_photos(most, test["calibration_photos"][1])
    basis = basis if fewest == most else f"{fewest:,} to {basis}, depending on the fold or the age"
    lacking = f"uncalibrated: only {basis} to calibrate on" if fewest == most else f"not all calibrated: {basis}"
    return (
        f"90% intervals ({f'calibrated on {basis}' if test['calibrated'] else lacking}) contain "
        f"{test['coverage']:.1%} of the true ages, and are {test['interval_width']:.1f} years wide on average"
    )
