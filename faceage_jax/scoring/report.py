"""Renders report.html and its charts. The page holds no file names, and no faces unless the user asks for them."""

import io
import re
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
import matplotlib.rcsetup
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from faceage_jax.ages import range_name
from faceage_jax.data.dataset import Dataset
from faceage_jax.distribution import COVERAGE
from faceage_jax.scoring import pages
from faceage_jax.scoring.calibration import ADULT, CHALLENGE_AGES
from faceage_jax.scoring.headline import headline
from faceage_jax.scoring.metrics import main_figure
from faceage_jax.scoring.predictions import Predictions

_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": matplotlib.rcsetup.cycler(color=["#2563a8", "#d9731a", "#3a8f5c", "#8b5aa5"]),
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "faceage",
    "text.parse_math": False,  # Group names come from the user, and may hold a $.
}
_PAGE = "report.html"
_MOST_CURVES = 100
_ERRORS_WITHOUT_FACES = 10
_FIGURES = {"mae": "MAE in years", "exact": "exact accuracy", "inside": "estimates inside the range"}
_GUIDE: Any = {"color": "#888", "linestyle": "--", "linewidth": 1}


def files_of(
    metrics: dict[str, Any], predictions: Predictions | None, dataset: Dataset, faces: int = 0
) -> dict[str, bytes | str]:
    """Returns the page and each of its charts, by their paths in the workdir."""
    charts, written = list(_charts(metrics, predictions)), dict[str, bytes | str]()
    for number, (title, svg) in enumerate(charts):
        name = "charts/" + re.sub(r"\W+", "_", title.lower())[:60].strip("_")  # A title can hold the user's text.
        written[f"{name}-{number}.svg" if f"{name}.svg" in written else f"{name}.svg"] = svg
    written[_PAGE] = pages.render(
        _PAGE,
        run=metrics["run"],
        test=metrics.get("test"),
        partial=metrics["partial"],
        headline=headline(metrics),
        charts=charts,
        errors=[] if predictions is None else list(_largest_errors(predictions, dataset, faces)),
        faces=faces,
    )
    return written


def _largest_errors(predictions: Predictions, dataset: Dataset, faces: int) -> Iterator[tuple[str, bytes | None]]:
    for index in np.argsort(-np.abs(predictions.errors), kind="stable")[: faces or _ERRORS_WITHOUT_FACES]:
        row, groups = predictions["dataset_row"][index], predictions.age_groups
        predicted = (
            groups[predictions["predicted_group"][index]] if groups else round(predictions["predicted_age"][index])
        )
        caption = f"Row {row}: true {range_name(*predictions.labels[index])}, estimated {predicted}"
        yield caption, pages.thumbnail(dataset, row) if faces else None


def _charts(metrics: dict[str, Any], predictions: Predictions | None) -> Iterator[tuple[str, bytes]]:
    """Yields the title and the SVG image of each chart."""
    if histories := [fold["history"] for fold in metrics["folds"] if fold["history"]]:
        histories = histories[:: -(-len(histories) // _MOST_CURVES)]
        yield "Training loss", _drawn(_curves, histories, "loss", "loss")
        if histories := [history for history in histories if "validation_error" in history[0]]:
            yield "Validation error", _drawn(_curves, histories, "validation_error", "validation error")
    if predictions is None:
        return
    test = metrics["test"]
    if "confusion" in test:
        yield "Confusion matrix", _drawn(_confusion, np.array(test["confusion"]), predictions.age_groups)
    if "mae" in test:
        exact = predictions.where(predictions.has_exact_age)
        yield "Predicted against true age", _drawn(_scatter, exact)
        yield "Cumulative score", _drawn(_cumulative, exact)
        yield "Error by true age", _drawn(_errors, test["by_age"], "mae")
        yield "Coverage of the 90% intervals by true age", _drawn(_coverage, test["by_age"])
        yield "Reliability of P(at least an age)", _drawn(_reliability, test["reliability"])
    if predictions.in_years and (predictions.labels[:, 1] < ADULT).any() and (predictions.labels[:, 0] >= ADULT).any():
        yield "Errors of an age check", _drawn(_trade_off, predictions)
    key = main_figure(test)
    for name, scores in test["by_group"].items():
        scores = {value: entry for value, entry in scores.items() if key in entry}
        yield f"{'Error' if key == 'mae' else 'Accuracy'} by {name}", _drawn(_errors, scores, key)


def _drawn(draw: Callable[..., None], *arguments: Any) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure, svg = Figure((4.6, 3.2), layout="constrained"), io.BytesIO()
        draw(figure.subplots(), *arguments)
        figure.savefig(svg, format="svg", dpi=160, metadata={"Date": None})
    return svg.getvalue()


def _curves(axes: Axes, histories: list[list[dict[str, float]]], key: str, label: str) -> None:
    for history in histories:
        epochs, values = [record["epoch"] for record in history], [record[key] for record in history]
        axes.plot(epochs, values, "C0", marker="." * (len(history) < 40), alpha=max(0.25, len(histories) ** -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="epoch" + " (a line for each fold)" * (len(histories) > 1), ylabel=label)


def _scatter(axes: Axes, predictions: Predictions) -> None:
    true, predicted = predictions.labels[:, 0], predictions["predicted_age"]
    top = max(true.max(), predicted.max()) + 2
    axes.plot([0, top], [0, top], **_GUIDE)
    axes.scatter(true, predicted, 10, alpha=max(0.05, min(0.7, 15 / len(true) ** 0.5)), linewidths=0, rasterized=True)
    axes.set(xlabel="true age", ylabel="predicted age", xlim=(0, top), ylim=(0, top))


def _cumulative(axes: Axes, predictions: Predictions) -> None:
    years = np.arange(16)
    axes.plot(years, [(np.abs(predictions.errors) <= limit).mean() for limit in years], marker=".")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="error of at most (years)", ylabel="images", ylim=(0, 1.02))


def _errors(axes: Axes, scores: dict[str, Any], key: str) -> None:
    _bars(axes, scores, key)
    for place, entry in enumerate(scores.values()):
        if interval := entry[f"{key}_interval"]:
            axes.plot([place, place], interval, color="#222", linewidth=1)
    if key == "mae":
        axes.plot([entry["bias"] for entry in scores.values()], "C1D", markersize=4, label="bias")
        axes.axhline(0, color="#888", linewidth=0.5)
        axes.legend()
    axes.set(ylabel=f"{_FIGURES[key]}, with 95% interval")


def _coverage(axes: Axes, scores: dict[str, Any]) -> None:
    _bars(axes, scores, "coverage")
    axes.axhline(COVERAGE, **_GUIDE)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(ylabel="true ages inside", ylim=(0, 1.02))


def _bars(axes: Axes, scores: dict[str, Any], key: str) -> None:
    axes.bar(range(len(scores)), [entry[key] for entry in scores.values()], color="#8fb4dd")
    labels = [f"{name[:20]} ({entry['count']:,})" for name, entry in scores.items()]
    axes.set_xticks(range(len(scores)), labels, rotation=35, ha="right")


def _reliability(axes: Axes, by_age: dict[str, list[dict[str, float]]]) -> None:
    axes.plot([0, 1], [0, 1], **_GUIDE)
    for age, bins in by_age.items():
        stated, observed, counts = (np.array([entry[key] for entry in bins]) for key in ("stated", "observed", "count"))
        axes.scatter(stated, observed, 6 + 150 * (counts / counts.sum()) ** 0.5, alpha=0.6, label=f"{age} or older")
    axes.legend(markerscale=0.6)
    axes.set(xlabel="stated probability (larger dots hold more images)", ylabel="observed share")


def _trade_off(axes: Axes, predictions: Predictions) -> None:
    estimates, (low, high), ages = predictions["predicted_age"], predictions.labels.T, np.arange(10, 46)
    axes.plot(ages, [(estimates[high < ADULT] >= age).mean() for age in ages], label="minors accepted")
    axes.plot(ages, [(estimates[low >= ADULT] < age).mean() for age in ages], label="adults rejected")
    for age in CHALLENGE_AGES:
        axes.axvline(age, **_GUIDE)
    axes.legend()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="challenge age", ylabel="photos", ylim=(0, 1.02))


def _confusion(axes: Axes, counts: np.ndarray, names: tuple[str, ...]) -> None:
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.6 else "#222"
        axes.text(column, row, str(count), ha="center", va="center", color=colour, size=7)
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="predicted group", ylabel="true group")
