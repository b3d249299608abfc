"""Format version 1 keeps its meaning: the same files must open, and give the same ages, in every release.

`format_1.json` holds what that version wrote. The weights are too large to keep, so they follow from their names.
`format_1.tar.xz` holds whole folders that it wrote: data sets of drawn faces, finished runs and a half-done one.
`format_2_runs.tar.xz` holds what version 2 made of one of those sets: a finished run, and a half-done one in `runs/`.
`format_3_runs.tar.xz` holds the same of version 3, with augmented views of frozen features.
`format_4_runs.tar.xz` holds version 4's: a finished run, half-done frozen and distilled runs, one fold of five, and the
predictions with which that version finished them.
"""

import csv
import hashlib
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import metrics_of, predictions_of, snapshot

import faceage_jax
from faceage_jax import AgeEstimator, cli
from faceage_jax.configs import common
from faceage_jax.experiments.setup.machine import Machine

STORED = json.loads((Path(__file__).parent / "format_1.json").read_text())
PHOTO = (np.indices((256, 256, 3)).prod(0) // 300 % 256).astype(np.uint8)


def array_for(name, shape):
    values = np.sin(zlib.crc32(name.encode()) % 1000 + np.arange(np.prod(shape)) ** 2 % 997).reshape(shape)
    if name.endswith("split_units"):
        return (64 + 63 * values).astype(np.int32)
    if name.endswith(("var", "scale")):
        return (1 + values / 4).astype(np.float32)
    if "leaf" in name:
        return ((1.1 + values) / (100 if name.endswith("variance") else 3)).astype(np.float32)
    return (values * (2 / np.sqrt(np.prod(shape[:-1])) if len(shape) > 1 else 0.2)).astype(np.float32)


def predict_with(model, folder):
    weights = safetensors.numpy.save({name: array_for(name, shape) for name, shape in model["shapes"].items()})
    (folder / "model.safetensors").write_bytes(weights)
    record = model["record"] | {"weights_sha256": hashlib.sha256(weights).hexdigest()}
    (folder / "model.json").write_text(json.dumps(record))
    (face,) = AgeEstimator.load(folder).predict(PHOTO, at_least=60)
    return [face.age, face.low, face.high, face.p_at_least]


@pytest.mark.parametrize("name", ["abc_swin", "ca_xtree"])
def test_a_model(name, tmp_path):
    model = STORED["models"][name]
    assert predict_with(model, tmp_path) == pytest.approx(model["answer"], abs=0.01)


@pytest.fixture
def old(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "format_1.tar.xz", tmp_path, filter="data")
    monkeypatch.setenv("FACEAGE_DATA_DIR", str(tmp_path / "data"))
    return tmp_path


def command(name, dataset, workdir):
    config = f"--config=ca_xtree:size=nano,res=28,epochs=4,dataset={dataset}"
    return name, config, "--config.model.forest.hidden=8", f"--workdir={workdir}"


def test_finished_models_give_the_same_answers(old):
    answers = json.loads((old / "answers.json").read_text())
    (face,) = AgeEstimator.load(old / "finished").predict(PHOTO, at_least=40)
    assert [face.age, face.low, face.high, face.p_at_least] == pytest.approx(answers["finished"], abs=0.01)
    (face,) = AgeEstimator.load(old / "adience/fold_01").predict(PHOTO)
    assert face.group == answers["adience"][0]
    assert face.age is None
    assert face.probabilities == pytest.approx(answers["adience"][1], abs=1e-4)


def test_a_finished_run_is_shown_and_left_alone(old, faceage):
    before = snapshot(old / "finished")
    status, out, err = faceage(*command("train", "old", old / "finished"))
    assert status == 0, err
    assert snapshot(old / "finished") == before
    assert f"MAE {metrics_of(old / 'finished')['test']['mae']:.2f}" in out
    assert "flip_average" in faceage(*command("train", "old", old / "finished"), "--config.model.flip_average=0")[2]


def test_a_half_done_run_is_found_and_ends_as_it_would_have(old, faceage, monkeypatch):
    monkeypatch.chdir(old)
    (old / "runs").mkdir()
    (old / "half").rename(default := old / "runs/ca_xtree-old-0123abcd")
    assert faceage(*command("train", "old", None)[:3])[0] == 0
    default.rename(old / "half")
    ours, theirs = metrics_of(old / "half"), metrics_of(old / "finished")
    assert ours["resumed_from_step"] == 3
    assert {key: ours["validation"][key] for key in theirs["validation"]} == pytest.approx(
        theirs["validation"], abs=0.01
    )
    ages = [
        {row["path"]: float(row["predicted_age"]) for row in predictions_of(old / run)} for run in ("half", "finished")
    ]
    assert ages[0] == pytest.approx(ages[1], abs=0.01)


def test_a_run_of_the_first_tuned_recipe_keeps_that_recipe(old):
    later = {"recipe_revision", "face_zoom", "median", "ordered", "reopen_last_stage", "stage_decay"}
    path = old / "finished/config.json"
    text = path.read_text().replace('"linear"', '"cosine"')
    path.write_text(
        json.dumps(json.loads(text, object_hook=lambda part: {key: part[key] for key in part.keys() - later}))
    )
    assert cli.run(list(command("train", "old", old / "finished"))) == 0


def test_folds_of_age_groups_continue_and_pool_with_the_finished_one(old, faceage):
    before = predictions_of(old / "adience")
    status, out, err = faceage(*command("evaluate", "adience", old / "adience"), "--folds=2")
    assert status == 0, err
    assert "2 of 5 folds" in out
    assert all(now.items() >= then.items() for now, then in zip(predictions_of(old / "adience"), before, strict=False))


@pytest.fixture
def second(old, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "format_2_runs.tar.xz", old, filter="data")
    monkeypatch.chdir(old)
    return old / "format_2/finished", *(old / "runs").iterdir()


def test_a_finished_run_of_format_2_is_shown_and_left_alone(second, faceage):
    before = snapshot(finished := second[0])
    status, out, err = faceage(*command("train", "old", finished))
    assert status == 0, err
    assert snapshot(finished) == before
    assert f"MAE {metrics_of(finished)['test']['mae']:.2f}" in out
    assert "refit_from_steps" in faceage(*command("train", "old", finished), "--config.refit_from_steps=true")[2]


@pytest.mark.parametrize("named", [True, False])
def test_a_half_done_run_of_format_2_ends_as_it_would_have_on_any_machine(second, faceage, monkeypatch, named):
    finished, half = second
    monkeypatch.setattr(Machine, "batch_sizes", lambda *_: [64])
    assert faceage(*command("train", "old", half)[: 4 if named else 3])[0] == 0
    assert list(half.parent.iterdir()) == [half]
    assert metrics_of(half)["resumed_from_step"] == 3
    ours, theirs = ([float(row["predicted_age"]) for row in predictions_of(run)] for run in (half, finished))
    assert ours == pytest.approx(theirs, abs=0.01)


def test_a_half_done_run_of_format_3_takes_no_later_augmentation(old, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "format_3_runs.tar.xz", old, filter="data")
    monkeypatch.chdir(old)
    tuned = common.use_tuned_recipe
    monkeypatch.setattr(
        common, "use_tuned_recipe", lambda config, rate, **_: (tuned(config, rate), config.augment.update(dark=1.0))
    )
    config = "siglip:dataset=old,size=nano,res=32,head=softmax,epochs=4,batch=8"
    run = faceage_jax.train(config, overrides={"views": 2, "cross_fit": 0})
    assert list(Path("runs").resolve().iterdir()) == [run.workdir]
    assert run.metrics["resumed_from_step"] == 3
    ours, theirs = (
        [float(row["predicted_age"]) for row in predictions_of(own)] for own in (run.workdir, old / "format_3/finished")
    )
    assert ours == pytest.approx(theirs, abs=0.01)


@pytest.mark.parametrize(
    ("name", "choices"),
    [("frozen", "head=ordinal"), ("distilled", "teacher=frozen,seed=1"), ("folds", "protocol=kfold")],
)
def test_half_done_runs_of_format_4_end_as_they_would_have(tmp_path, monkeypatch, name, choices):
    shutil.unpack_archive(Path(__file__).parent / "format_4_runs.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FACEAGE_PRECISION", "float32")
    config = f"siglip:dataset=fourth,size=nano,res=32,epochs=4,batch=8,{choices}"
    options = {"overrides": {"cross_fit": 0}, "data_dir": "data"}
    if name == "folds":
        run = faceage_jax.evaluate(config, workdir="folds", folds=[0, 1], **options)
    else:
        run = faceage_jax.train(config, **options)
        assert run.metrics["resumed_from_step"] == 3
    with open(f"expected/{name}.csv", newline="") as file:
        expected = {row["path"]: float(row["predicted_age"]) for row in csv.DictReader(file)}
    ours = {row["path"]: float(row["predicted_age"]) for row in predictions_of(run.workdir)}
    assert ours == pytest.approx(expected, abs=0.01)


def test_old_results_can_be_compared(second, faceage, tmp_path):
    for run, figure in ((tmp_path / "finished", "mae"), (second[0], "mae"), (tmp_path / "adience", "exact")):
        assert faceage_jax.compare(run)["groups"][0]["mean"] == pytest.approx(metrics_of(run)["test"][figure], abs=1e-4)
    assert "different test sets" in faceage("compare", tmp_path / "finished", tmp_path / "adience")[2]


def test_what_an_old_model_saw_stays_out_of_a_score(old, faceage):
    faceage("evaluate", f"--model={old}/finished", "--dataset=old", f"--workdir={old}/score")
    scored, tested = ({row["path"] for row in predictions_of(old / run)} for run in ("score", "finished"))
    assert scored <= tested
    assert len(scored) >= len(tested) - 1  # Jose and José are one person now.
