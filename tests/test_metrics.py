import base64
import csv
import re
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics
from etils import epath
from hypothesis import given
from hypothesis import strategies as st
from support import gaussians

from faceage_jax.ages import AgeScale
from faceage_jax.data.dataset import Dataset, Description, Row
from faceage_jax.distribution import Estimate
from faceage_jax.scoring import report
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.metrics import score
from faceage_jax.scoring.predictions import Predictions
from faceage_jax.stored import results

GROUPS = ("0-2", "4-6", "8-12", "15-20")
RANGES = np.array([(0, 2), (4, 6), (8, 12), (15, 20)])


def table(rows, predicted, groups=(), fold=0):
    data = Dataset("d", Description("csv", "holdout", groups=groups), rows, None, "")
    estimate = Estimate(np.array(predicted, float), gaussians(predicted, 0.5 if groups else 2))
    return Predictions.of(data, np.arange(len(rows)), estimate, Calibration(), AgeScale(), fold)


def test_scores_by_hand():
    def rows(*triples):
        return [Row("a", age, subject, groups={"sex": sex}) for age, subject, sex in triples]

    first = table(rows((10, "a", "f"), (17, "a", "f"), (30, "b", "m")), [11, 25, 25])
    scores = score(Predictions.pooled([first, table(rows((18, "c", "m")), [20], fold=1)]))
    assert scores["count"] == 4
    assert scores["people"] == 3
    assert scores["mae"] == 4
    assert scores["bias"] == 1.5
    assert scores["mae_fold_mean"] == pytest.approx((14 / 3 + 2) / 2)
    assert [scores[f"cs{years}"] for years in (1, 4, 5, 7, 8)] == [0.25, 0.5, 0.75, 0.75, 1]
    assert scores["age_checks"]["18"]["minors_accepted"]["of"] == 2
    assert scores["minors_estimated_at_least"]["25"] == 0.5
    assert {band: entry["bias"] for band, entry in scores["by_age"].items()} == {
        "7-12": 1,
        "13-17": 8,
        "18-24": 2,
        "25-34": -5,
    }
    assert {sex: (entry["count"], entry["mae"]) for sex, entry in scores["by_group"]["sex"].items()} == {
        "f": (2, 4.5),
        "m": (2, 3.5),
    }
    assert scores["coverage"] == 0.5
    assert scores["interval_width"] == pytest.approx(2 * 1.645 * 2, abs=0.2)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_group_scores_match_scikit_learn(pairs):
    true, predicted = np.array(pairs).T
    scores = score(
        table([Row("a", low, "one", age_to=high) for low, high in RANGES[true]], RANGES[predicted].mean(1), GROUPS)
    )
    assert scores["exact"] == pytest.approx(sklearn.metrics.accuracy_score(true, predicted))
    assert scores["one_off"] == pytest.approx(np.mean([abs(a - b) < 2 for a, b in pairs]))
    assert scores["confusion"] == sklearn.metrics.confusion_matrix(true, predicted, labels=range(4)).tolist()
    recall = sklearn.metrics.recall_score(true, predicted, labels=range(4), average=None, zero_division=0)
    assert [entry["exact"] or 0 for entry in scores["per_class"].values()] == pytest.approx(recall)
    assert "mae" not in scores


@given(st.text(st.sampled_from("=+-@'\",\n\r\t aå1"), max_size=6), st.sampled_from(["fold", "=x", "group:a"]))
def test_text_survives_the_csv_and_never_starts_a_formula(tmp_path_factory, text, column):
    path = epath.Path(tmp_path_factory.mktemp("csv") / "p.csv")
    table([Row(text, 2, text, groups={column: text})], [1]).write(path)
    with open(path, newline="") as file:
        header, row = csv.reader(file)
    assert not any(cell.startswith(tuple("=+-@")) for cell in header + row)
    assert len(set(header)) == len(header)
    assert [cell.removeprefix("'") for cell in (row[0], row[-1])] == [text, text]


def test_ranges_are_scored_apart_and_never_flatter_the_error_in_years():
    rows = [Row("a", 10), Row("b", 25, age_to=34), Row("c", 65, age_to=122), Row("d", 16, age_to=20)]
    scores = score(table(rows, [14, 30, 60, 18]))
    assert scores["count"] == 4
    assert scores["mae"] == 4
    assert scores["ranges"] == 3
    assert (scores["inside"], scores["years_outside"]) == pytest.approx((2 / 3, 5 / 3))
    assert [rate["of"] for rate in scores["age_checks"]["18"].values()] == [1, 2]  # 16-20 is on neither side.


def test_a_model_that_rejects_everyone_shows_both_error_rates():
    rates = score(table([Row("a", age) for age in [12] * 30 + [40] * 20], [10] * 50))["age_checks"]["25"]
    for name, count, of in (("minors_accepted", 0, 30), ("adults_rejected", 20, 20)):
        assert rates[name]["count"] == count
        assert rates[name]["of"] == of
        assert rates[name]["interval"] == pytest.approx(scipy.stats.binomtest(count, of).proportion_ci())


def test_the_evidence_for_an_age_check_by_hand():
    ages, estimates = [2, 2, 15, 16, 17, 17, 18, 40, 40], [2, 3, 31, 20, 30, 29.9, 35, 29, 50]
    rows = [Row("a", age, groups={"sex": sex}) for age, sex in zip(ages, ["<f>", "m"] * 5, strict=False)]
    predictions = table(rows, estimates)
    fold = results.FoldRecord(0, 0, 0).under(Calibration(estimates_by_age={"17": {"29": 50}, "40": {"40": 9}}))
    run = dict.fromkeys(("name", "model", "init", "dataset", "synthetic", "recipe", "epochs", "batch", "seed"), "")
    metrics = results.compose(run | {"protocol": "official"}, predictions, [fold], 1, [])
    cautious, check = metrics["test"]["age_check_targets"].values()

    def counts(rates):
        return {name: (rate["count"], rate["of"]) for name, rate in rates.items() if rate["of"]}

    assert (check["challenge_age"], check["validation_minors"], check["enough_minors"]) == ([30, 30], 50, True)
    assert (cautious["challenge_age"], cautious["enough_minors"]) == ([42, 42], False)
    assert check["false_accepts"]["interval"] == pytest.approx(scipy.stats.binomtest(1, 3).proportion_ci())
    assert counts(check["accepted_by_age"]) == {"15": (1, 1), "16": (0, 1), "17": (1, 2), "18": (1, 1)}
    assert {sex: counts(rates) for sex, rates in check["by_group"]["sex"].items()} == {
        "<f>": {"false_accepts": (1, 1), "minors_accepted": (2, 3), "adults_rejected": (0, 2)},
        "m": {"false_accepts": (0, 2), "minors_accepted": (0, 3), "adults_rejected": (1, 1)},
    }
    assert list(fold.calibration["estimates_by_age"]) == ["17"]
    page = report.files_of(metrics, None, None)["report.html"]
    assert "<tr><td>17</td>\n<td>1 of 2</td><td>50.0%</td>" in page
    assert "<tr><td>&lt;f&gt;</td>\n<td>1 of 1</td>" in page
    assert page.count("so that age is a cautious one") == 1


def test_one_long_cell_costs_only_its_own_length():
    def peak(note):
        rows = [Row("a", 9, str(n % 50), groups={"note": "" if n else note}) for n in range(5000)]
        tracemalloc.start()
        score(table(rows, [9] * 5000))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak("x" * 2000) < 1.1 * peak("x")


def test_the_report_does_not_grow_with_the_folds():
    history = [{"epoch": epoch, "loss": 1 / epoch, "validation_error": 2 / epoch} for epoch in range(1, 31)]
    folds = [results.FoldRecord(fold, 0, 0, history=history) for fold in range(13_000)]
    run = dict.fromkeys(("name", "model", "init", "dataset", "synthetic", "recipe", "epochs", "batch", "seed"), "")
    assert len(report.files_of(results.compose(run, None, folds, 13_000, []), None, None)["report.html"]) < 2_000_000


@pytest.mark.charts
def test_each_chart_is_an_svg_file_with_a_safe_name_of_its_own():
    rows = [Row("a", 30 + n, str(n), groups=dict.fromkeys(("../<a>", "a", "\u00e9" * 300), "x")) for n in range(4)]
    predictions = table(rows, [31] * 4)
    run = dict.fromkeys(("name", "model", "init", "dataset", "synthetic", "recipe", "epochs", "batch", "seed"), "")
    fold = results.FoldRecord(0, 0, 0).under(Calibration())
    written = report.files_of(results.compose(run | {"protocol": ""}, predictions, [fold], 1, []), predictions, None)
    embedded = re.findall('svg.xml;base64,(.*?)"', written.pop("report.html"))
    assert list(map(base64.b64decode, embedded)) == list(written.values())
    assert {"charts/cumulative_score.svg", "charts/error_by_a.svg"} < written.keys()
    for name, svg in written.items():
        assert re.fullmatch(r"charts/[\w-]{1,63}\.svg", name)
        assert ElementTree.fromstring(svg).tag.endswith("}svg")
