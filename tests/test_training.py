import json
import shutil

import numpy as np
import pytest
from etils import epath
from support import ABC_SWIN, CA_XTREE, metrics_of, predictions_of, snapshot

from faceage_jax import files
from faceage_jax.data import pipeline
from faceage_jax.errors import UserError
from faceage_jax.training import checkpoints, loop
from faceage_jax.training.events import Events


@pytest.mark.parametrize(
    "run",
    [
        (ABC_SWIN,),
        (CA_XTREE,),
        (ABC_SWIN, "--config.model.head=forest"),
        (CA_XTREE, "--config.model.head=softmax"),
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


def test_validation_alone_picks_the_model(demo_run):
    metrics = metrics_of(demo_run(CA_XTREE))
    errors = [record["validation_error"] for record in metrics["folds"][0]["history"]]
    assert metrics["validation"]["mae"] == pytest.approx(min(errors), abs=1e-4)
    assert metrics["folds"][0]["best_epoch"] == 1 + np.argmin(errors)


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
        "events.out.tfevents.*",
    ):
        assert list(workdir.glob(pattern)), pattern
    before = snapshot(workdir)
    status, out, _ = faceage("train", f"--config={CA_XTREE}", f"--workdir={workdir}", "--config.runtime.workers=3")
    assert (status, snapshot(workdir)) == (0, before)
    assert "synthetic" in out.splitlines()[0]


def test_another_runs_workdir_is_refused_with_the_difference(demo_run, faceage):
    workdir = demo_run(CA_XTREE)
    before = snapshot(workdir)
    status, _, err = faceage(
        "train", f"--config={CA_XTREE},seed=1", f"--workdir={workdir}", "--config.model.forest.trees=3"
    )
    assert (status, snapshot(workdir)) == (2, before)
    assert "model.head.trees: 5 -> 3; seed: 0 -> 1" in err


def without_later_fields(workdir):
    """Makes config.json what a release with the first tuned recipe wrote."""
    later = {"recipe_revision", "face_zoom", "median", "ordered", "reopen_last_stage", "stage_decay"}
    path = workdir / "config.json"
    record = json.loads(path.read_text(), object_hook=lambda part: {key: part[key] for key in part.keys() - later})
    path.write_text(json.dumps(record))
    return workdir


def test_a_run_begun_under_an_earlier_recipe_ends_under_it(demo_run, faceage, tmp_path):
    earlier = ("--config.optimizer.schedule=cosine", "--config.model.median=0", "--config.model.forest.ordered=0")
    finished = demo_run(CA_XTREE, *earlier)
    workdir = without_later_fields(shutil.copytree(finished, tmp_path / "run"))
    (workdir / "metrics.json").unlink()
    shutil.rmtree(max((workdir / "checkpoints").iterdir(), key=lambda path: int(path.name)))
    command = "train", f"--config={CA_XTREE}", f"--workdir={workdir}"
    assert "learning_rate" in faceage(*command, "--config.optimizer.learning_rate=0.1")[2]
    assert faceage(*command)[0] == 0
    assert metrics_of(workdir)["resumed_from_step"] > 0
    assert metrics_of(workdir)["test"] == metrics_of(finished)["test"]


def test_a_default_workdir_of_an_earlier_release_is_found(demo_run, faceage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workdir = shutil.copytree(demo_run(CA_XTREE), tmp_path / "runs/ca_xtree-demo-0123abcd")
    record = json.loads((workdir / "config.json").read_text())
    del record["identity"]["face_zoom"], record["identity"]["optimizer"]["stage_decay"]
    (workdir / "config.json").write_text(json.dumps(record))
    (tmp_path / "runs/ca_xtree-demo-00000000").mkdir()
    assert str(workdir) in faceage("train", f"--config={CA_XTREE}")[1]


def test_a_second_live_run_is_refused(demo_run, faceage):
    workdir = demo_run(CA_XTREE)
    with files.locked(epath.Path(workdir / ".lock")):
        status, _, err = faceage("train", f"--config={CA_XTREE}", f"--workdir={workdir}")
    assert (status, "Another run is live" in err) == (2, True)


def test_the_test_score_can_wait(demo_run, faceage, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "steps_ahead", lambda: 1)  # As on an accelerator; that changes nothing either.
    command = "train", f"--config={CA_XTREE}", f"--workdir={tmp_path}"
    faceage(*command, "--config.runtime.score_test=false", "--config.runtime.profile_steps=1")
    assert "test" not in metrics_of(tmp_path)
    assert not (tmp_path / "predictions.csv").exists()
    assert list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))
    faceage(*command)
    assert predictions_of(tmp_path) == predictions_of(demo_run(CA_XTREE))


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(faceage, tmp_path, monkeypatch, ahead):
    monkeypatch.setattr(loop, "steps_ahead", lambda: ahead)
    ages, make_batch = iter([1.0] * 5 + [np.nan] * 999), pipeline.Batch
    monkeypatch.setattr(pipeline, "Batch", lambda images, labels: make_batch(images, labels * next(ages)))
    status, _, err = faceage(
        "train", f"--config={CA_XTREE}", f"--workdir={tmp_path}", "--config.runtime.checkpoint_steps=2"
    )
    assert (status, "not finite at step 6" in err, "step 4 is kept" in err) == (65, True, True)
    kept = checkpoints.Checkpoints(epath.Path(tmp_path / "checkpoints")).restore_newest()
    assert kept.progress["step"] == 4
    assert all(np.isfinite(array).all() for array in kept.arrays.values() if array.ndim)


@pytest.mark.parametrize("damage", ["flip", "truncate", "remove"])
def test_a_damaged_newest_checkpoint_falls_back_on_the_older(demo_run, faceage, tmp_path, damage):
    workdir = shutil.copytree(demo_run(CA_XTREE), tmp_path / "run")
    (workdir / "metrics.json").unlink()
    victim = max(
        (path for path in (workdir / "checkpoints/108").rglob("*") if path.is_file()),
        key=lambda p: p.stat().st_size,
    )
    content = victim.read_bytes()
    half = len(content) // 2
    victim.write_bytes(content[:half] + (bytes(byte ^ 1 for byte in content[half:]) if damage == "flip" else b""))
    if damage == "remove":
        victim.unlink()
    status, _, err = faceage("train", f"--config={CA_XTREE}", f"--workdir={workdir}")
    assert (status, "108 is damaged" in err, metrics_of(workdir)["resumed_from_step"]) == (0, True, 100)
    assert predictions_of(workdir) == predictions_of(demo_run(CA_XTREE))


def test_a_checkpoint_of_a_newer_format_is_not_taken_for_damage(tmp_path, monkeypatch):
    store = checkpoints.Checkpoints(epath.Path(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 99)
        store.save(1, checkpoints.Checkpoint({"a": np.ones(3)}, {}))
        store.wait()
    with pytest.raises(UserError, match="Upgrade"):
        store.restore_newest()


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
    assert (stored["config"]["protocol"], stored["config"]["res"]) == ("holdout", 28)
    assert stored["dataset_fingerprint"] and stored["versions"]["jax"]
