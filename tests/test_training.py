import collections
import json
import shutil

import numpy as np
import pytest
from etils import epath
from support import ABC_SWIN, CA_XTREE, FROZEN, demo_with_labels, metrics_of, parts_of, predictions_of, snapshot

import faceage_jax
from faceage_jax import UserError
from faceage_jax.data import dataset, pipeline, storage
from faceage_jax.distributed import mesh
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.inference.batched import RowPredictor
from faceage_jax.io import files
from faceage_jax.stored import model_folder
from faceage_jax.training import checkpoints, loop
from faceage_jax.training.events import Events
from faceage_jax.training.loop import Job

VALIDATED = FROZEN, "--config.cross_fit=0"  # 14 steps an epoch.
LONG = pytest.mark.long


def train(faceage, workdir, *flags):
    return faceage("train", f"--config={VALIDATED[0]}", *VALIDATED[1:], f"--workdir={workdir}", *flags)


@pytest.mark.parametrize(
    "run",
    [
        (ABC_SWIN,),
        (CA_XTREE,),
        pytest.param((ABC_SWIN, "--config.model.head=forest"), marks=LONG),
        *(pytest.param((f"{CA_XTREE},head={head}",), marks=LONG) for head in ("softmax", "ordinal", "mean_variance")),
    ],
    ids=" ".join,
)
def test_every_pair_of_backbone_and_head_learns(demo_run, run):
    workdir = demo_run(*run)
    rows, test = predictions_of(workdir), metrics_of(workdir)["test"]
    ages, predicted = (np.array([float(row[name]) for row in rows]) for name in ("age", "predicted_age"))
    assert test["count"] == len({row["path"] for row in rows}) == len(rows) == 240  # Not a multiple of the batch.
    assert test["mae"] == pytest.approx(np.abs(predicted - ages).mean())
    assert test["mae"] < 0.5 * np.abs(ages - np.median(ages)).mean()


@pytest.mark.charts
@pytest.mark.parametrize(
    ("head", "epochs"),
    [("forest", 2), *(pytest.param(head, 4, marks=LONG) for head in ("softmax", "ordinal", "mean_variance"))],
)
def test_every_head_learns_years_from_ranges(tmp_path, head, epochs):
    name = demo_with_labels("ranges", lambda age: (65, 122) if age >= 65 else (age // 13 * 13, age // 13 * 13 + 12))
    config = f"{CA_XTREE},epochs={epochs},head={head},dataset={name},size=nano"
    workdir = faceage_jax.train(config, workdir=tmp_path).workdir
    ages = {row.path: row.age for row in storage.open_dataset("demo", dataset.data_root()).rows}
    true, predicted = np.array([(ages[row["path"]], float(row["predicted_age"])) for row in predictions_of(workdir)]).T
    assert np.abs(predicted - true).mean() < 0.5 * np.abs(true - np.median(true)).mean()
    test = metrics_of(workdir)["test"]
    assert test["ranges"] == 240
    assert not test.keys() & {"mae", "coverage"}
    assert "Inside the range" in (workdir / "report.html").read_text()


def test_the_best_epoch_is_kept_and_not_the_last(tmp_path, monkeypatch):
    errors, weights, end_epoch = iter([3, 1, 2, 4]), [], loop._Loop._end_epoch

    def watched(self):
        weights.append(mesh.to_host(self.state.weights.params))
        monkeypatch.setattr(Job, "validation_misses", lambda job, _, error=next(errors): np.full(len(job.val), error))  # noqa: B008
        end_epoch(self)

    monkeypatch.setattr(loop._Loop, "_end_epoch", watched)
    run = faceage_jax.train(FROZEN, workdir=tmp_path, overrides={"epochs": 4, "cross_fit": 0})
    assert run.metrics["folds"][0]["best_epoch"] == 2
    kept = model_folder.load(tmp_path).arrays
    assert [all((kept[name] == epoch[name]).all() for name in epoch) for epoch in weights] == [
        False,
        True,
        False,
        False,
    ]


def test_the_tuned_forest_draws_images_only_for_its_last_update(tmp_path, monkeypatch):
    steps, draw = [], loop._Loop._refit_on_a_draw
    monkeypatch.setattr(loop._Loop, "_refit_on_a_draw", lambda self: steps.append(self.progress.step) or draw(self))
    faceage_jax.train(f"{CA_XTREE},epochs=2,train_blocks=0", workdir=tmp_path)
    assert steps == [54]  # And not 27 or 50.


@LONG
def test_the_papers_schedule_can_reach_its_floor_in_its_15_epochs(tmp_path, monkeypatch):
    monkeypatch.setattr(Job, "validation_misses", lambda job, _: np.ones(len(job.val)))  # It never improves.
    rates = []
    faceage_jax.train(
        "ca_xtree:recipe=paper,res=28",
        workdir=tmp_path,
        overrides={"runtime.log_steps": 1},
        callback=lambda _, scalars: rates.append(scalars.get("train/learning_rate", 0.5)),
    )
    assert sorted(set(rates), reverse=True) == pytest.approx([0.5 / 2**cuts for cuts in range(6)] + [0.01])


def test_without_validation_everyone_else_trains_and_the_last_epoch_is_kept(faceage, tmp_path):
    _, out, _ = train(faceage, tmp_path, "--config.validation_share=0")
    assert collections.Counter(parts_of(tmp_path).values()) == {"train": 960, "test": 240}
    assert metrics_of(tmp_path)["folds"][0]["best_epoch"] == 2
    assert "uncalibrated" in out


def test_a_finished_run_continues_with_its_own_split_and_stays_calibrated(demo_run, faceage, tmp_path):
    first = demo_run(CA_XTREE)
    assert f"init={first}" in faceage("train", f"--config={CA_XTREE},epochs=9", f"--workdir={first}")[2]
    faceage("train", f"--config={CA_XTREE},epochs=1,init={first}", f"--workdir={tmp_path}")
    assert parts_of(tmp_path) == parts_of(first)
    assert metrics_of(tmp_path)["test"]["calibrated"]
    assert metrics_of(tmp_path)["test"]["calibration_people"] == [24, 24]


def test_validation_alone_picks_the_model(demo_run):
    metrics = metrics_of(demo_run(CA_XTREE))
    errors = [record["validation_error"] for record in metrics["folds"][0]["history"]]
    assert metrics["validation"]["mae"] == pytest.approx(min(errors), abs=1e-4)
    assert metrics["folds"][0]["best_epoch"] == 1 + np.argmin(errors)


def test_the_attention_heads_learn_to_differ(demo_run):
    history = metrics_of(demo_run(ABC_SWIN))["folds"][0]["history"]
    assert history[-1]["head_overlap"] < 0.6  # Without the diversity loss it stays above 0.9.


@LONG
def test_the_diversity_loss_lowers_head_overlap(demo_run):
    runs = demo_run(ABC_SWIN), demo_run(ABC_SWIN, "--config.model.abc_swin.diversity_weight=0")
    with_loss, without = (metrics_of(run)["folds"][0]["history"][-1]["head_overlap"] for run in runs)
    assert with_loss < 0.7 * without


def test_a_finished_run_is_complete_and_repeating_it_changes_nothing(demo_run, faceage):
    workdir = demo_run(CA_XTREE)
    for pattern in (
        "config.json",
        "checkpoints/*",
        "model/*.safetensors",
        "report.html",
        "charts/training_loss.svg",
        "events.out.tfevents.*",
    ):
        assert list(workdir.glob(pattern)), pattern
    before = snapshot(workdir)
    status, out, _ = faceage("train", f"--config={CA_XTREE}", f"--workdir={workdir}", "--config.runtime.workers=3")
    assert status == 0
    assert snapshot(workdir) == before
    assert "synthetic" in out.splitlines()[0]


def test_a_folder_with_the_users_own_file_of_any_results_name_is_refused(demo_run, tmp_path):
    ours = [path.name for path in demo_run(FROZEN).iterdir() if not path.name.startswith((".", "events.", "config."))]
    assert "validation.csv" in ours
    for number, name in enumerate(ours):
        (folder := tmp_path / str(number)).mkdir()
        (folder / name).write_text("mine")
        with pytest.raises(UserError, match=f"holds {name} but no config.json"):
            workdirs.claim(workdirs.resolved(folder), {"data": ""}, dict)


def test_another_runs_workdir_is_refused_with_the_difference(demo_run, faceage):
    workdir = demo_run(CA_XTREE)
    before = snapshot(workdir)
    status, _, err = faceage(
        "train", f"--config={CA_XTREE},seed=1", f"--workdir={workdir}", "--config.model.forest.trees=3"
    )
    assert status == 2, err
    assert snapshot(workdir) == before
    assert "model.forest.trees: 5 -> 3; seed: 0 -> 1" in err


def test_a_run_resumes_on_its_stored_split(demo_run, faceage, tmp_path, monkeypatch):
    workdir = shutil.copytree(demo_run(CA_XTREE), tmp_path / "run")
    (workdir / "metrics.json").unlink()
    monkeypatch.setattr("faceage_jax.data.protocols.TEST_SHARE", 0.3)  # As a later release might.
    command = "train", f"--config={CA_XTREE}", f"--workdir={workdir}"
    assert faceage(*command)[0] == 0
    assert predictions_of(workdir) == predictions_of(demo_run(CA_XTREE))
    (workdir / "metrics.json").unlink()
    (workdir / "split.csv").write_text((workdir / "split.csv").read_text().replace(",test", ",train", 1))
    assert "split.csv is missing or changed" in faceage(*command)[2]


def test_a_second_live_run_is_refused(demo_run, faceage):
    workdir = demo_run(CA_XTREE)
    with files.locked(epath.Path(workdir / ".lock")):
        status, _, err = faceage("train", f"--config={CA_XTREE}", f"--workdir={workdir}")
    assert status == 2, err
    assert "Another run is live" in err


@pytest.mark.parametrize("cross_fit", [0, 2])
def test_the_test_score_can_wait_and_needs_only_the_model(faceage, tmp_path, monkeypatch, cross_fit):
    at_once, later, flag = tmp_path / "at_once", tmp_path / "later", f"--config.cross_fit={cross_fit}"
    train(faceage, at_once, flag)
    train(faceage, later, flag, "--config.runtime.score_test=false")
    assert "test" not in metrics_of(later)
    assert not (later / "predictions.csv").exists()
    shutil.rmtree(later / "checkpoints")
    model = snapshot(later / "model")
    monkeypatch.delattr(loop, "fit")
    status, _, err = train(faceage, later, flag)
    assert status == 0, err
    assert snapshot(later / "model") == model
    assert metrics_of(later) | {"speed": None} == metrics_of(at_once) | {"speed": None}
    for name in ("predictions.csv", "estimates.safetensors"):
        assert (later / name).read_bytes() == (at_once / name).read_bytes()


def test_a_model_without_metrics_or_checkpoints_is_not_trained_over(demo_run, faceage, tmp_path):
    workdir = shutil.copytree(demo_run(*VALIDATED), tmp_path / "run")
    (workdir / "metrics.json").unlink()
    (workdir / "checkpoints/28").rename(workdir / "checkpoints/damaged-28")
    before = snapshot(workdir)
    status, _, err = train(faceage, workdir)
    assert status == 2, err
    assert "neither metrics.json nor a checkpoint" in err
    assert snapshot(workdir) == before


def test_an_accelerators_settings_change_no_result(demo_run, faceage, tmp_path, monkeypatch):
    workdir = shutil.copytree(demo_run(CA_XTREE), tmp_path / "run")
    (workdir / "metrics.json").unlink()
    shutil.rmtree(workdir / "checkpoints/108")
    monkeypatch.setattr(loop, "steps_ahead", lambda: 1)
    runtime = "--config.runtime.profile_steps=1", "--config.runtime.input_processes=1"
    status, _, err = faceage("train", f"--config={CA_XTREE}", f"--workdir={workdir}", *runtime)
    assert status == 0, err
    assert metrics_of(workdir)["resumed_from_step"] == 100
    assert list(workdir.glob("plugins/profile/*/*.xplane.pb"))
    assert metrics_of(workdir)["folds"] == metrics_of(demo_run(CA_XTREE))["folds"]
    assert predictions_of(workdir) == predictions_of(demo_run(CA_XTREE))


def test_reading_results_a_step_late_changes_no_result(demo_run, faceage, tmp_path, monkeypatch):
    expected = demo_run(config := f"{CA_XTREE},epochs=2,train_blocks=0")
    monkeypatch.setattr(loop, "steps_ahead", lambda: 1)
    faceage("train", f"--config={config}", f"--workdir={tmp_path}")
    assert metrics_of(tmp_path)["folds"] == metrics_of(expected)["folds"]
    assert predictions_of(tmp_path) == predictions_of(expected)


@LONG
def test_a_student_learns_ages_from_unlabelled_photos_alone(demo_run, tmp_path):
    teacher, bare = demo_run(ABC_SWIN), demo_with_labels("bare_demo", lambda age: (None, None))
    run = faceage_jax.train(f"{CA_XTREE},size=nano,dataset={bare},teacher={teacher}", workdir=tmp_path / "student")
    assert "test" not in run.metrics
    assert "faceage calibrate" in run.metrics["notes"][0]
    student, demo = model_folder.load(run.workdir), storage.open_dataset("demo", dataset.data_root())
    ages = RowPredictor(student, demo)(np.arange(128)).estimate.age
    assert np.abs(ages - demo.labels[:128, 0]).mean() < 10  # A constant guess gets 20.


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(faceage, tmp_path, monkeypatch, ahead):
    monkeypatch.setattr(loop, "steps_ahead", lambda: ahead)
    ages, make_batch = iter([1.0] * 5 + [np.nan] * 999), pipeline.Batch
    monkeypatch.setattr(pipeline, "Batch", lambda images, labels, _: make_batch(images, labels * next(ages)))
    status, _, err = faceage(
        "train", f"--config={CA_XTREE}", f"--workdir={tmp_path}", "--config.runtime.checkpoint_steps=2"
    )
    assert status == 65, err
    assert "not finite at step 6" in err
    assert "step 4 is kept" in err
    kept = checkpoints.Checkpoints(epath.Path(tmp_path / "checkpoints")).restore_newest()
    assert kept.progress["step"] == 4
    assert all(np.isfinite(array).all() for name, array in kept.arrays.items() if ":weights:" in name)


def test_a_damaged_newest_checkpoint_falls_back_on_the_older(demo_run, faceage, tmp_path):
    workdir = shutil.copytree(demo_run(CA_XTREE), tmp_path / "run")
    (workdir / "metrics.json").unlink()
    victim = max((workdir / "checkpoints/108").rglob("*"), key=lambda path: path.stat().st_size)
    content = victim.read_bytes()
    half = len(content) // 2
    victim.write_bytes(content[:half] + bytes(byte ^ 1 for byte in content[half:]))
    status, _, err = faceage("train", f"--config={CA_XTREE}", f"--workdir={workdir}")
    assert status == 0, err
    assert "108 is damaged" in err
    assert metrics_of(workdir)["resumed_from_step"] == 100
    assert predictions_of(workdir) == predictions_of(demo_run(CA_XTREE))


def test_events_that_cannot_be_written_stop_nothing(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    events = Events(epath.Path(tmp_path), 1)
    events.scalars(1, {"train/first": 1.0})
    monkeypatch.setattr("tensorboardX.event_file_writer.EventsWriter.flush", full)
    for step in range(2, 99):
        events.scalars(step, {"train/later": 1.0})
    (file,) = tmp_path.iterdir()
    assert file.read_bytes().count(b"train/first") == 1
    assert file.read_bytes().count(b"train/later") <= 1


def test_config_json_records_the_run(demo_run):
    stored = json.loads((demo_run(CA_XTREE) / "config.json").read_text())
    assert stored["config"]["protocol"] == "holdout"
    assert stored["config"]["res"] == 28
    assert stored["dataset_fingerprint"]
    assert stored["versions"]["jax"]


def test_scores_are_those_of_the_served_precision_whatever_trained(demo_run, faceage, tmp_path):
    workdir = demo_run(*VALIDATED, "--config.runtime.dtype=bfloat16", "--config.runtime.accumulate=2")
    assert [metrics_of(workdir)["run"][key] for key in ("dtype", "accumulate")] == ["bfloat16", 2]
    faceage("evaluate", f"--model={workdir}", "--dataset=demo", f"--workdir={tmp_path}")
    trained, served = ([float(row["high"]) for row in predictions_of(run)] for run in (workdir, tmp_path))
    assert trained == pytest.approx(served, abs=1e-3)
