import csv
import json
import re
import shutil

import numpy as np
import pytest
from support import demo_with_labels, metrics_of, predictions_of, snapshot, write_photo_table

import faceage_jax
from faceage_jax import UserError
from faceage_jax.commands.compare import FORMATS
from faceage_jax.scoring.uncertainty import difference_interval

SMALL = "siglip:dataset=crowd,size=nano,res=32,head=softmax,epochs=2,batch=16"
PLAIN = {"cross_fit": 0}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    faceage_jax.prepare("csv", write_photo_table(folder, people=20, name="crowd"), align="none")
    calls = []
    base = faceage_jax.train(
        f"{SMALL},seed=0-2", workdir=folder / "base", overrides=PLAIN, callback=lambda _, scalars: calls.append(scalars)
    )
    assert [own.workdir for own in base.seeds] == [folder / "base" / f"seed_{seed}" for seed in range(3)]
    assert base.workdir == folder / "base"
    assert {scalars["seed"] for scalars in calls} == {0, 1, 2}
    assert base.metrics["groups"][0]["mean"] == pytest.approx(
        np.mean([own.metrics["test"]["mae"] for own in base.seeds])
    )
    for seed in (0, 1):
        faceage_jax.train(f"{SMALL},epochs=5,seed={seed}", workdir=folder / f"longer-{seed}", overrides=PLAIN)
    return folder


def test_runs_are_grouped_and_paired(runs, faceage):
    status, out, _ = faceage(
        "compare", runs / "base", runs / "longer-1", runs / "longer-0", runs / "base/seed_1", "--format=json"
    )
    base, longer = json.loads(out)["groups"]
    assert status == 0
    assert base["name"] == "base"
    assert longer["name"] == "longer"
    assert longer["differs_in"] == {"epochs": 5}
    errors = [
        np.array(
            [[abs(float(row["predicted_age"]) - float(row["age"])) for row in predictions_of(run)] for run in group]
        )
        for group in (sorted(runs.glob("base/seed_*")), sorted(runs.glob("longer-*")))
    ]
    assert [run["score"] for run in base["runs"]] == pytest.approx(errors[0].mean(1))
    assert base["sd"] == pytest.approx(errors[0].mean(1).std(ddof=1))
    assert base["sd"] > 0
    people = np.unique([row["subject"] for row in predictions_of(runs / "longer-0")], return_inverse=True)[1]
    expected = difference_interval(errors[1], errors[0], people)
    assert longer["difference"]["interval"] == pytest.approx(expected, abs=1e-4)
    for name in ("table", "markdown", "latex"):
        assert (
            f"{longer['mean']:.2f}" in faceage("compare", runs / "base", *runs.glob("longer-*"), f"--format={name}")[1]
        )


def test_a_run_and_compare_give_the_same_interval(runs):
    (group,) = faceage_jax.compare(runs / "longer-0")["groups"]
    assert group["interval"] == pytest.approx(metrics_of(runs / "longer-0")["test"]["mae_interval"], abs=1e-4)


@pytest.mark.parametrize(("odd", "matched"), [("try[1]", "try1"), ("t*", "try"), ("a?", "ab"), ("old~", "old")])
def test_a_workdirs_name_is_not_a_pattern(runs, tmp_path, odd, matched):
    shutil.copytree(runs / "base", tmp_path / matched, ignore=shutil.ignore_patterns("checkpoints"))
    shutil.copytree(runs / "longer-1", tmp_path / odd / "seed_1", ignore=shutil.ignore_patterns("checkpoints"))
    (group,) = faceage_jax.compare(tmp_path / odd)["groups"]
    assert [run["workdir"] for run in group["runs"]] == [str(tmp_path / odd / "seed_1")]


def test_the_command_repeats_a_range_of_seeds_without_training(runs, faceage):
    command = "train", f"--config={SMALL}", "--config.seed=0-2", "--config.cross_fit=0"
    status, out, err = faceage(*command, f"--workdir={runs}/base")
    assert status == 0, err
    assert err.count("finished already") == 3
    assert re.search(r"^base +3 ", out, re.MULTILINE), out
    assert "holds a single run" in faceage(*command, f"--workdir={runs}/longer-0")[2]
    assert "holds several seeds" in faceage("train", f"--config={SMALL}", f"--workdir={runs}/base")[2]
    assert "goes upwards" in faceage("train", f"--config={SMALL},seed=2-0")[2]


def test_the_scores_of_several_seeds_models_form_one_group(runs, tmp_path):
    faceage_jax.prepare("csv", write_photo_table(tmp_path, first=50, name="others"), align="none")
    models = [*runs.glob("longer-*"), runs / "base/seed_0"]
    scores = [faceage_jax.evaluate(model=model, dataset="others", workdir=tmp_path / model.name) for model in models]
    assert [len(group["runs"]) for group in faceage_jax.compare(own.workdir for own in scores)["groups"]] == [2, 1]


def errors_in(path):
    with path.open(newline="") as file:
        return np.array([abs(float(row["predicted_age"]) - float(row["age"])) for row in csv.DictReader(file)])


def test_runs_with_test_scores_can_be_compared_on_validation(runs, faceage, tmp_path):
    result = json.loads(faceage("compare", runs / "base", runs / "longer-0", "--part=val", "--format=json")[1])
    base, longer = result["groups"]
    assert result["part"] == "val"
    assert longer["mean"] == pytest.approx(errors_in(runs / "longer-0/validation.csv").mean())
    assert longer["interval"][0] < longer["mean"] < longer["interval"][1]
    assert base["mean"] == pytest.approx(
        np.mean([metrics_of(own)["validation"]["mae"] for own in runs.glob("base/seed_*")])
    )

    # An earlier release stored only the mean.
    shutil.copytree(runs / "longer-0", old := tmp_path / "old", ignore=shutil.ignore_patterns("validation.csv"))
    metrics = metrics_of(old)
    del metrics["test"], metrics["validation"]["fingerprint"], metrics["validation"]["cs5"]
    (old / "metrics.json").write_text(json.dumps(metrics))
    result = faceage_jax.compare([runs / "base", old])
    assert result["groups"][1]["difference"] == {"mean": pytest.approx(longer["mean"] - base["mean"]), "interval": None}
    assert "no intervals" in FORMATS["table"](result)


def test_a_table_of_models_and_data_sets(runs, faceage, tmp_path):
    faceage_jax.prepare("csv", write_photo_table(tmp_path, first=70, people=5, name="new_faces"), align="none")
    everyone = faceage_jax.train(f"{SMALL},protocol=all", workdir=tmp_path / "everyone", overrides=PLAIN).workdir
    models, home = [runs / "base", everyone, runs / "base/seed_1"], tmp_path / "table"
    run = faceage_jax.evaluate(model=models, dataset=["new_faces", "crowd"], workdir=home)
    new, crowd = run.metrics["datasets"]
    assert [group["name"] for group in new["groups"]] == ["base", "everyone"]
    assert len(run.runs) == 7
    maes = [errors_in(path).mean() for path in home.glob("new_faces/base/seed_*/predictions.csv")]
    assert (new["groups"][0]["mean"], new["groups"][0]["sd"]) == pytest.approx((np.mean(maes), np.std(maes, ddof=1)))
    assert crowd["groups"][0]["mean"] == pytest.approx(
        faceage_jax.compare(runs / "base")["groups"][0]["mean"], abs=0.01
    )
    assert "on all 60 photos" in crowd["groups"][1]["skipped"]
    alone = faceage_jax.evaluate(model=everyone, dataset="new_faces", workdir=tmp_path / "alone")
    assert new["groups"][1]["mean"] == pytest.approx(alone.metrics["test"]["mae"])

    before = snapshot(home)
    command = "evaluate", "--dataset=new_faces+crowd", f"--workdir={home}"
    status, out, err = faceage(*command, f"--model={runs}/base", f"--model={everyone}", "--format=latex")
    assert status == 0, err
    assert out.startswith(r"\begin{table}")
    assert out.endswith("\\end{table}\n")
    assert r"Model & Seeds & new\_faces: MAE & crowd: MAE \\" in out
    assert rf"base & 3 & {np.mean(maes):.2f} $\pm$ {np.std(maes, ddof=1):.2f} (" in out
    assert re.search(
        r"^everyone +1 +[0-9.]+ \(.*\) +n/a$", faceage(*command, f"--model={runs}/base+{everyone}")[1], re.M
    )
    assert snapshot(home) == before
    one = "evaluate", f"--model={everyone}", "--dataset=new_faces", f"--workdir={alone.workdir}", "--format=json"
    assert json.loads(faceage(*one)[1])["datasets"][0]["groups"][0]["mean"] == new["groups"][1]["mean"]

    for model, dataset, message in [
        (models, "new_faces+typo", "No data set named 'typo'"),
        (models, "new_faces+", "no name"),
        ([], "new_faces", "no name"),
        ([everyone, tmp_path / "typo"], "new_faces", "does not exist"),
        ([everyone], "crowd", "on all 60 photos"),
    ]:
        with pytest.raises(UserError, match=message):
            faceage_jax.evaluate(model=model, dataset=dataset, workdir=tmp_path / "unused")
    assert not (tmp_path / "unused").exists()


def test_a_table_says_where_its_rows_cover_different_photos(runs, tmp_path):
    other = faceage_jax.train(f"{SMALL},protocol=kfold,fold=3", workdir=tmp_path / "other", overrides=PLAIN).workdir
    table = faceage_jax.evaluate(model=[runs / "longer-0", other], dataset="crowd", workdir=tmp_path / "table").metrics
    assert "The scores on crowd cover different photos" in FORMATS["markdown"](table)
    with pytest.raises(UserError, match="different validation sets"):
        faceage_jax.compare([runs / "longer-0", other], part="val")


def test_people_whom_one_table_names_count_for_every_row(runs, tmp_path):
    table = write_photo_table(tmp_path, first=50, people=8, name="named")
    faceage_jax.prepare("csv", table, align="none")
    nameless = [line.split(",")[:2] for line in table.read_text().splitlines()]
    table.write_text("\n".join(map(",".join, nameless)))
    faceage_jax.prepare("csv", table, name="nameless", align="none")
    named, bare = (
        faceage_jax.evaluate(model=runs / "longer-0", dataset=name, workdir=tmp_path / name).workdir
        for name in ("named", "nameless")
    )
    both, (alone,) = faceage_jax.compare([bare, named]), faceage_jax.compare(named)["groups"]
    for group in both["groups"]:
        assert group["interval"] == pytest.approx(alone["interval"], abs=1e-3)
    assert "Test of named on named: 1 of 1 fold, 8 people" in FORMATS["markdown"](both)


@pytest.mark.parametrize("damage", [('"mae"', '"gone"'), ('"covers"', '"gone"'), ('"mae": ', '"mae": null, "was": ')])
def test_damaged_metrics_are_named(runs, tmp_path, damage):
    shutil.copytree(runs / "longer-0", own := tmp_path / "run")
    (own / "metrics.json").write_text((own / "metrics.json").read_text().replace(*damage))
    with pytest.raises(UserError, match=r"metrics\.json is damaged"):
        faceage_jax.compare([runs / "base", own])


def test_names_stay_text(runs):
    result = faceage_jax.compare(runs / "base")
    result["groups"][0]["dataset"] = result["groups"][0]["name"] = r"[a]_b|<i>&\input{x}%"
    assert (
        FORMATS["latex"](result).count(r"{[}a{]}\_b\textbar{}\textless{}i\textgreater{}\&\textbackslash{}input\{x\}\%")
        == 2
    )
    assert FORMATS["markdown"](result).count(r"\[a\]\_b\|\<i\>\&\\input{x}%") == 2


def test_what_cannot_be_compared_is_refused(runs, tmp_path):
    faceage_jax.train(f"{SMALL},protocol=kfold,fold=3", workdir=tmp_path / "other", overrides=PLAIN)
    faceage_jax.train(SMALL, workdir=tmp_path / "withheld", overrides=PLAIN | {"runtime.score_test": False})
    shutil.copytree(runs / "longer-0", tmp_path / "again")
    shutil.copytree(runs / "longer-1", tmp_path / "half", ignore=shutil.ignore_patterns("metrics.json"))
    cases = {"other": "different test sets", "withheld": "--part=val", "again": "same run", "half": "not finished"}
    for name, message in (cases | {"typo": "does not exist", ".": "holds no run"}).items():
        with pytest.raises(UserError, match=message):
            faceage_jax.compare([runs / "longer-0", tmp_path / name], part="test")


def test_predictions_may_be_saved_anew_but_not_changed(runs, tmp_path):
    shutil.copytree(runs / "longer-0", own := tmp_path / "longer-0")
    rows = predictions_of(own)

    def compared(rows):
        with (own / "predictions.csv").open("w", newline="", encoding="utf-16") as file:
            cells = [["Results"], [], [name.upper() for name in rows[0]], *(row.values() for row in rows)]
            csv.writer(file, delimiter=";").writerows([cell.replace(".", ",") for cell in row] for row in cells)
        return faceage_jax.compare([runs / "base", own])["groups"][1]["difference"]

    respelt = [row | {"dataset_row": row["dataset_row"] + ".0"} for row in rows[::-1]]
    assert compared(respelt) == faceage_jax.compare([runs / "base", runs / "longer-0"])["groups"][1]["difference"]
    for changed in (rows[1:], [rows[0] | {"predicted_age": "120"}, *rows[1:]], [rows[0] | {"age": "x"}, *rows[1:]]):
        with pytest.raises(UserError, match=r"predictions\.csv.*Restore"):
            compared(changed)


@pytest.mark.parametrize(
    ("name", "figure", "relabel"),
    [
        ("two_groups", "exact", lambda age: (0, 39) if age < 40 else (40, 122)),
        ("wide_ranges", "inside", lambda age: (max(0, age - 15), age + 15)),
    ],
)
def test_scores_of_a_model_on_ranges(runs, tmp_path, name, figure, relabel):
    dataset = demo_with_labels(name, relabel, groups=("0-39", "40-122") if figure == "exact" else ())
    faceage_jax.evaluate(model=runs / "longer-0", dataset=dataset, workdir=tmp_path, unrelated_ids=True)
    result = faceage_jax.compare(tmp_path)
    assert result["figure"] == figure
    assert result["groups"][0]["mean"] == pytest.approx(metrics_of(tmp_path)["test"][figure])
