import json
import os
import re
import shutil
from pathlib import Path

import jax.monitoring
import numpy as np
import pytest
from etils import epath
from PIL import Image, ImageOps
from support import CA_XTREE, metrics_of, parts_of, predictions_of, save_face, write_photo_table

from faceage_jax import AgeEstimator, cli
from faceage_jax.data_prep.public_sets import ADIENCE_GROUPS as GROUPS
from faceage_jax.io import files

HOSTILE = "<script>$x$</script>"
CONFIG = "siglip:res=32,epochs=1,batch=16"  # Only a head is trained, which compiles in a second.


def prepare(kind, source, *flags):
    assert cli.run(["prepare", kind, str(source), "--align=none", *flags]) == 0


@pytest.fixture(scope="module")
def folk(tmp_path_factory):
    """Person 0 has more photos than a batch, so folds differ in their number of steps."""
    folder = tmp_path_factory.mktemp("folk")
    table = write_photo_table(folder, people=8, name="folk", team=lambda person: HOSTILE if person % 2 else "=1+1")
    extra = [f"{save_face(folder / f'more/{n}.jpg', 9, 500 + n)},9,p0,=1+1\n" for n in range(40)]
    table.write_text(table.read_text() + "".join(extra))
    prepare("csv", table)
    return f"{CONFIG},dataset=folk,size=nano"


@pytest.fixture(scope="module")
def lopo(folk, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("lopo")
    command = ["evaluate", f"--config={folk},protocol=lopo", f"--workdir={workdir}"]
    traced = []

    def listen(event, _, **details):
        if event.endswith("jaxpr_trace_duration"):
            traced.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    # A setting of its own, so that no other test has compiled this step.
    command.append("--config.optimizer.weight_decay=0.01")
    assert cli.run([*command, "--folds=0,3"]) == 0
    partial = (
        metrics_of(workdir),
        (workdir / "report.html").read_text(),
        (workdir / "fold_03/metrics.json").stat(),
    )
    assert cli.run(command) == 0
    jax.monitoring.unregister_event_duration_listener(listen)
    return workdir, command, partial, traced


def test_jobs_add_up_and_a_partial_result_says_so(lopo):
    workdir, _, (partial, partial_report, fold_stat), _ = lopo
    assert partial["partial"]
    assert "partial result" in partial_report
    assert partial["covers"].startswith("2 of 8 folds, 2 people, 46 images")
    assert (workdir / "fold_03/metrics.json").stat().st_mtime_ns == fold_stat.st_mtime_ns

    metrics, rows = metrics_of(workdir), predictions_of(workdir)
    assert not metrics["partial"]
    assert len({row["path"] for row in rows}) == len(rows) == metrics["test"]["count"] == 64
    folds = [metrics_of(workdir / f"fold_{fold:02d}")["test"] for fold in range(8)]
    assert metrics["test"]["mae"] == pytest.approx(sum(fold["mae"] * fold["count"] for fold in folds) / 64)
    assert metrics["test"]["mae_fold_mean"] == pytest.approx(np.mean([fold["mae"] for fold in folds]))
    assert set(metrics["test"]["by_group"]["team"]) == {HOSTILE, "=1+1"}
    assert not metrics["test"]["calibrated"]


def test_folds_share_one_compiled_step(lopo):
    workdir, *_, traced = lopo
    assert len({fold["history"][-1]["step"] for fold in metrics_of(workdir)["folds"]}) > 1
    assert traced.count("train") == 1


def test_pooling_is_whole_whatever_became_of_a_folds_files(lopo, faceage, tmp_path):
    workdir = shutil.copytree(lopo[0], tmp_path / "copy")
    cut, resaved, raw = (
        workdir / name
        for name in ("fold_00/predictions.csv", "fold_01/predictions.csv", "fold_02/estimates.safetensors")
    )
    cut.write_text("".join(cut.read_text().splitlines(keepends=True)[:9]))
    resaved.write_text(resaved.read_text().replace(",", ";"), encoding="utf-16")
    raw.write_bytes(raw.read_bytes()[:-9])
    assert faceage(*lopo[1], f"--workdir={workdir}", "--folds=7")[0] == 0
    assert predictions_of(workdir) == predictions_of(lopo[0])


def test_the_report_stands_alone_and_holds_no_faces(lopo):
    report = (lopo[0] / "report.html").read_text()
    assert "<script" not in report
    assert "&lt;script&gt;" in report
    assert set(re.findall(r'(?:src|href)="([^,]*),', report)) == {"data:image/svg+xml;base64"}
    assert ".jpg" not in report
    for title in (
        "Training loss",
        "Predicted against true age",
        "Cumulative score",
        "Error by team",
        "Coverage",
    ):
        assert title in report


def test_faces_on_request_and_a_fold_that_another_job_holds(lopo, faceage, tmp_path):
    workdir = shutil.copytree(lopo[0], tmp_path / "copy")
    (workdir / "fold_05/metrics.json").unlink()
    with files.locked(epath.Path(workdir / "fold_05/.lock")):
        status, out, _ = faceage(*lopo[1], f"--workdir={workdir}", "--config.runtime.report_faces=3")
    assert "7 of 8 folds" in out
    assert status == 0
    assert (workdir / "report.html").read_text().count("data:image/jpeg") == 3
    for run, count in ((workdir, 3), (lopo[0], 10)):
        errors = {
            row["dataset_row"]: abs(float(row["predicted_age"]) - float(row["age"])) for row in predictions_of(run)
        }
        named = re.findall("Row ([0-9]+): true", (run / "report.html").read_text())
        assert [errors[row] for row in named] == sorted(errors.values(), reverse=True)[:count]


def test_folds_of_another_config_are_never_pooled(lopo, faceage, tmp_path):
    workdir = shutil.copytree(lopo[0], tmp_path / "copy")
    record = json.loads((path := workdir / "fold_05/config.json").read_text())
    record["config"]["epochs"] = 9
    path.write_text(json.dumps(record))
    status, _, err = faceage(*lopo[1], f"--workdir={workdir}", "--folds=0")
    assert "epochs: 9 -> 1" in err
    assert status == 2, err
    assert "folds 0 to 7" in faceage(*lopo[1], "--folds=8")[2]


def test_a_random_split_prints_its_leak_and_all_prints_no_test_score(folk, faceage, tmp_path):
    _, out, _ = faceage("train", f"--config={folk},protocol=random", f"--workdir={tmp_path}/random")
    assert f"leaked: {metrics_of(tmp_path / 'random')['test']['leaked_share']:.1%}" in out
    _, out, _ = faceage("train", f"--config={folk},protocol=all", f"--workdir={tmp_path}/all")
    assert "No test score" in out
    assert "test" not in metrics_of(tmp_path / "all")


def test_what_a_model_trained_on_stays_out_of_later_scores(lopo, faceage, tmp_path):
    source = lopo[0] / "fold_00"  # Trained on p1 to p7.
    table = write_photo_table(tmp_path, people=9, first=6, name="later", split=lambda p: "train" if p > 11 else "test")
    # p6 is there under a new name, so only her files give her away; p7 has new photos under the same id.
    table.write_text(table.read_text().replace(",p6,", ",renamed,"))
    for number in range(21, 24):
        save_face(tmp_path / f"img/{number}.jpg", 40, 900 + number)
    prepare("csv", table)

    def people(workdir):
        return {row["subject"] for row in predictions_of(tmp_path / workdir)}

    score = "evaluate", f"--model={source}", "--dataset=later"
    _, out, _ = faceage(*score, f"--workdir={tmp_path}/a")
    assert "6 photos of 2 people" in out
    assert "3 photos by their subject ids alone" in out
    assert "--unrelated_ids" in out
    faceage(*score, f"--workdir={tmp_path}/b", "--unrelated_ids")
    tune = f"--config={CONFIG},dataset=later,size=nano,init={source}"
    _, out, err = faceage("train", tune, "--config.model.max_age=90", f"--workdir={tmp_path}/c")
    assert "6 photos of 2 people" in out
    assert "The head starts from the trained model" in err
    assert people("a") == people("c") == people("b") - {"p7"} == {"p8", "p9", "p10", "p11"}
    # The fine-tuned model remembers its parent's people too.
    faceage("evaluate", f"--model={tmp_path}/c", "--dataset=folk", f"--workdir={tmp_path}/d")
    assert people("d") == {"p0"}
    write_photo_table(tmp_path, people=7, first=1, name="same")
    prepare("csv", tmp_path / "same.csv")
    assert "has seen everyone in same" in faceage("train", f"{tune},dataset=same")[2]
    assert "Use its config" in faceage("train", f"--config=abc_swin:init={source}")[2]


@pytest.fixture(scope="module")
def adience(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("adience")
    for fold in range(5):
        lines = ["user_id\toriginal_image\tface_id\tage\tgender"]
        for face in range(fold * 8, fold * 8 + 8):
            save_face(tmp_path / f"aligned/u/landmark_aligned_face.{face}.a.jpg", face % 8 * 10, face)
            lines.append(f"u\ta.jpg\t{face}\t({GROUPS[face % 8].replace('-', ', ')})\tf")
        (tmp_path / f"fold_{fold}_data.txt").write_text("\n".join([*lines, "u\tb.jpg\t1\tNone\tf"]))
    prepare("adience", tmp_path)
    return next(tmp_path.glob("aligned/u/*"))


@pytest.mark.parametrize("head", [pytest.param("softmax", marks=pytest.mark.charts), "forest"])
def test_the_papers_recipe_trains_adience_as_eight_classes(adience, faceage, tmp_path, head):
    config = f"--config={CA_XTREE},epochs=1,dataset=adience,size=nano,recipe=paper,head={head},train_blocks=0"
    _, out, _ = faceage("evaluate", config, f"--workdir={tmp_path}", "--folds=1,2")
    assert "one-off" in out
    assert "MAE" not in out
    assert "years" not in out
    assert {row[name] for row in predictions_of(tmp_path) for name in ("age", "predicted_age")} == set(GROUPS)
    assert "Confusion matrix" in (tmp_path / "report.html").read_text()
    (face,) = AgeEstimator.load(tmp_path / "fold_01").predict(adience)
    assert face.group == GROUPS[face.probabilities.argmax()]
    assert face.age is None
    assert face.low is None


@pytest.mark.charts
def test_a_model_in_years_is_trained_and_scored_on_age_groups(adience, demo_run, faceage, tmp_path):
    _, out, _ = faceage("evaluate", f"--model={demo_run(CA_XTREE)}", "--dataset=adience", f"--workdir={tmp_path}/a")
    rows, test = predictions_of(tmp_path / "a"), metrics_of(tmp_path / "a")["test"]
    assert test["exact"] == np.mean([row["age"] == row["predicted_group"] for row in rows]) > 0.15
    assert "one-off" in out
    assert "MAE" not in out
    faceage("train", f"--config={CONFIG},dataset=adience,size=nano", f"--workdir={tmp_path}/b")
    (face,) = AgeEstimator.load(tmp_path / "b").predict(adience)
    assert face.group in GROUPS
    assert face.low <= face.age <= face.high
    assert not face.calibrated


def test_a_customers_numbers_are_not_a_public_sets_people(demo_run, faceage, tmp_path):
    table = write_photo_table(tmp_path, name="customer")
    table.write_text(table.read_text().replace(",p", ","))  # The demo numbers its people too.
    prepare("csv", table)
    _, out, _ = faceage("evaluate", f"--model={demo_run(CA_XTREE)}", "--dataset=customer", f"--workdir={tmp_path}/a")
    assert "share no photo" in out
    assert len(predictions_of(tmp_path / "a")) == 36


def test_a_folder_whose_name_is_not_utf_8_is_scored(demo_run, faceage, tmp_path):
    for number in range(3):
        save_face(tmp_path / "photos/30" / os.fsdecode(b"caf\xe9") / f"{number}.jpg", 30, number)
    prepare("folders", tmp_path / "photos", "--name=latin")
    assert faceage("evaluate", f"--model={demo_run(CA_XTREE)}", "--dataset=latin", f"--workdir={tmp_path}/a")[0] == 0
    assert len(predictions_of(tmp_path / "a")) == 3


def test_near_copies_stay_off_two_sides_and_out_of_later_scores(real_data, faceage, tmp_path):
    originals, copies = sorted((real_data / "FGNET/images").iterdir())[5::25], []
    for file in originals:
        with Image.open(file) as image:
            ImageOps.mirror(ImageOps.scale(image, 0.7)).save(copy := tmp_path / file.name, quality=70)
        copies.append(copy)
    for name, photos in (("both", originals + copies), ("originals", originals), ("copies", copies)):
        (tmp_path / f"{name}.csv").write_text("\n".join(["path,age", *(f"{file},{file.name[4:6]}" for file in photos)]))
        _, out, _ = faceage("prepare", "csv", tmp_path / f"{name}.csv")
        assert ("near-copies" in out) == (name == "both")
    for name in ("both", "originals"):
        faceage("train", f"--config={CONFIG},dataset={name},size=nano", f"--workdir={tmp_path}/{name}")
    assert list(parts_of(tmp_path / "both").values()).count("copy") >= 0.95 * len(copies)
    faceage("evaluate", f"--model={tmp_path}/originals", "--dataset=copies", f"--workdir={tmp_path}/score")
    scored, tested = (
        {Path(row["path"]).name for row in predictions_of(tmp_path / run)} for run in ("score", "originals")
    )
    assert tested <= scored
    assert len(scored - tested) <= 2  # Of 32, about 5%.
