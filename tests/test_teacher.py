"""Distillation and extra training sets, from the loss to whole runs."""

import csv
import json
import shutil

import numpy as np
import pytest
from flax import nnx
from support import (
    demo_with_labels,
    gaussians,
    metrics_of,
    normal,
    predictions_of,
    write_photo_table,
)

import faceage_jax
from faceage_jax import UserError, distribution
from faceage_jax.ages import AgeScale
from faceage_jax.data.dataset import data_root
from faceage_jax.data.pipeline import Batch
from faceage_jax.experiments.setup.load_config import load_config
from faceage_jax.experiments.setup.plan import make_plan
from faceage_jax.inference.batched import RowPredictor
from faceage_jax.models import registry
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import AgeModel, Architecture
from faceage_jax.stored import model_folder
from faceage_jax.training import step

SMALL = "siglip:size=nano,res=32,head=softmax,epochs=2,batch=16"


@pytest.mark.parametrize("head", sorted(registry.specs("head")))
def test_the_loss_is_the_heads_own_expected_under_the_teacher(head):
    scale, specs = AgeScale(20, 23), (registry.specs("backbone")["siglip"]("nano"), registry.specs("head")[head]())
    model = AgeModel(Architecture(*specs, 32, scale, train_blocks=0), Compute(), nnx.Rngs(0))
    features, labels = normal(0, 2, model.backbone.width), np.float32([[21, 21], [22, 22]])
    soft_targets = np.float32([[0.1, 0, 0.2, 0.1], [0.5, 0.5, 0, 0]])  # A labelled photo, and one without a label.
    outputs = model(features)[0]
    at = {age: np.array(model.head.loss(outputs, np.float32([age, age]))) for age in range(20, 24)}
    first, second = 0.6 * at[21][0] + 0.1 * at[20][0] + 0.2 * at[22][0] + 0.1 * at[23][0], (at[20][1] + at[21][1]) / 2
    loss = step.losses(model, Batch(features, labels, soft_targets), None)[0]["loss"]
    assert loss == pytest.approx((first + second) / 2, rel=1e-4)


def test_a_teachers_ages_go_to_the_students_bins():
    distilled = gaussians([3, 50], [4, 30])
    narrow = distribution.rescaled(distilled, AgeScale(), AgeScale(16, 77))
    expected = np.column_stack([distilled[:, :17].sum(1), distilled[:, 17:77], distilled[:, 77:].sum(1)])
    np.testing.assert_allclose(narrow, expected)
    groups = distribution.rescaled(distilled, AgeScale(), AgeScale.of_groups(("0-2", "8-12", "60-100")))
    np.testing.assert_allclose(groups, np.add.reduceat(distilled, [0, 6, 37], 1))
    wide = distribution.rescaled(narrow, AgeScale(16, 77), AgeScale())
    np.testing.assert_allclose(wide, np.pad(narrow, ((0, 0), (16, 45))))


@pytest.fixture(scope="module")
def school(tmp_path_factory):
    """People 0-19 are the main set. The teacher knows 16-23, `aged` has 10-29, and `bare` 28-33 without ages."""
    folder = tmp_path_factory.mktemp("school")
    for name, first, people in (("pupils", 0, 20), ("staff", 16, 8), ("aged", 10, 20), ("bare", 28, 6)):
        table = write_photo_table(folder, people=people, name=name, first=first)
        faceage_jax.prepare("csv", table, align="none", unlabelled=name == "bare")
    shape = {"cross_fit": 0, "validation_share": 0}
    return faceage_jax.train(f"{SMALL},dataset=staff,protocol=all", workdir=folder / "teacher", overrides=shape).workdir


def test_extra_sets_and_a_teacher_leave_the_score_clean_and_are_counted(school, tmp_path, faceage):
    config = f"--config={SMALL},dataset=pupils,protocol=kfold,also=aged+bare,teacher={school}"
    status, out, err = faceage("evaluate", config, f"--workdir={tmp_path}/run")
    assert status == 0, err
    assert {row["subject"] for row in predictions_of(tmp_path / "run")} == {f"p{person}" for person in range(16)}
    assert "Left out of the score: 12 photos of 4 people" in out
    assert "Also trained on 12 of the photos in bare in a fold. Left out (copy: 6)." in out

    for fold in (tmp_path / "run").glob("fold_*"):
        with (fold / "split.csv").open(newline="") as file:
            rows = [(int(row["path"][4:-4]) // 3, row["dataset"], row["part"]) for row in csv.DictReader(file)]
        trained = {person for person, _, part in rows if part == "train"}
        held = {person for person, _, part in rows if part in ("val", "test")}
        assert held.isdisjoint(trained | set(range(16, 24)))
        assert trained >= set(range(20, 34))
        counts = metrics_of(fold)["folds"][0]["also"]["aged"]
        assert counts["train"] == 30
        assert sum(counts.values()) == 60

    for seen in ("staff", "bare"):  # The teacher's, and an extra set's.
        dataset = make_plan(load_config(f"{SMALL},dataset={seen},protocol=all,teacher={fold}"), data_root())
        assert dataset.known.trained.all()
    assert "Teacher:      a model trained on staff" in (fold / "model/README.md").read_text()
    assert "also" in faceage("evaluate", config.replace("aged+bare", "aged"), f"--workdir={tmp_path}/run")[2]


def test_the_teacher_sees_clean_faces_once(school, tmp_path, monkeypatch):
    config = load_config(f"{SMALL},dataset=pupils,also=bare,teacher={school}", {"runtime.feature_cache": tmp_path})
    plan = make_plan(config, data_root())
    job = plan.job(split := plan.split(0))
    for (dataset, own), start, share in zip(plan.sets.each(split), (0, 60), (0.5, 1), strict=True):
        clean = RowPredictor(model_folder.load(school), dataset)(own["train"]).estimate.probabilities
        np.testing.assert_allclose(job.soft_targets[start + own["train"]], share * clean, atol=1e-6)
    assert not job.soft_targets[split["test"]].any()
    assert np.isfinite(job.targets).all()

    monkeypatch.setattr(RowPredictor, "__call__", None)
    np.testing.assert_array_equal(make_plan(config, data_root()).job(split).soft_targets, job.soft_targets)


def test_a_label_beyond_the_teachers_range_trains_alone(school, tmp_path):
    shutil.copytree(school / "model", tmp_path, dirs_exist_ok=True)
    record = json.loads((tmp_path / "model.json").read_text())
    record["architecture"]["scale"] |= {"first": 30, "last": 152}  # As many bins, so that the weights fit.
    (tmp_path / "model.json").write_text(json.dumps(record))
    plan = make_plan(load_config(f"{SMALL},dataset=pupils,teacher={tmp_path}"), data_root())
    job = plan.job(plan.split(0))
    np.testing.assert_allclose(
        job.soft_targets[job.train].sum(1), np.where(job.targets[job.train, 0] < 30, 0, 0.5), atol=1e-5
    )


def test_a_models_terms_pass_to_all_that_learn_from_it(school, tmp_path):
    shutil.copytree(school / "model", source := tmp_path / "source")
    record = json.loads((source / "model.json").read_text())
    record["run"]["terms"] = ["For research only."]
    (source / "model.json").write_text(json.dumps(record))
    config, settings = f"{SMALL},dataset=pupils", {"cross_fit": 0}
    student = faceage_jax.train(f"{config},teacher={source}", workdir=tmp_path / "student", overrides=settings).workdir
    heir = faceage_jax.train(f"{config},init={student}", workdir=tmp_path / "heir", overrides=settings).workdir
    calibrated = faceage_jax.calibrate(source, "aged", out=tmp_path / "calibrated").workdir
    for folder in (student / "model", heir / "model", calibrated):
        assert (folder / "README.md").read_text().count("For research only.") == 1


def test_a_teacher_that_leaves_nobody_to_validate_is_named_before_training(school, tmp_path, faceage):
    config = f"--config={SMALL},dataset=staff,protocol=all,teacher={school}"
    _, out, err = faceage("train", config, f"--workdir={tmp_path}")
    assert "who could have validated" in out
    assert err.index("who could have validated") < err.index("Step 1/")


def test_a_distilled_run_on_age_groups_in_micro_batches_resumes_exactly(school, tmp_path):
    halves = demo_with_labels("two_groups", lambda age: (0, 39) if age < 40 else (40, 122), ("0-39", "40-122"))
    config = f"{SMALL},batch=64,dataset={halves},also=bare,teacher={school}"
    settings = {"model.classes": True, "cross_fit": 0, "runtime.accumulate": 2, "runtime.checkpoint_steps": 5}

    def stop(step, _):
        if step > 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        faceage_jax.train(config, workdir=tmp_path / "stopped", overrides=settings, callback=stop)
    runs = [faceage_jax.train(config, workdir=tmp_path / name, overrides=settings) for name in ("stopped", "whole")]
    assert runs[0].metrics["resumed_from_step"]
    assert runs[0].metrics["folds"] == runs[1].metrics["folds"]


def test_cross_fitting_calibrates_on_the_main_set_alone(school, tmp_path):
    run = faceage_jax.train(f"{SMALL},dataset=pupils,also=aged", workdir=tmp_path, overrides={"cross_fit": 2})
    assert run.metrics["folds"][0]["calibration"]["people"] == 16


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ("dataset=pupils,also=bare", "bare has no ages"),
        ("dataset=pupils,also=aged+aged", "Name each set once"),
        ("dataset=pupils,also=pupils", "Name each set once"),
        ("dataset=pupils,also=typo", "No data set named 'typo'"),
        ("dataset=pupils,teacher=./typo", "typo does not exist"),
        ("dataset=pupils,teacher_weight=2", "teacher_weight is 2"),
        ("dataset=bare", "add teacher=MODEL"),
        ("dataset=staff,teacher={}", "init or teacher has seen everyone"),
    ],
)
def test_mistakes(school, tmp_path, choices, message):
    with pytest.raises(UserError, match=message):
        faceage_jax.train(f"{SMALL},{choices.format(school)}", workdir=tmp_path)
