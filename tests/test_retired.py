"""Runs that began with an earlier built-in model, as `init` or as `teacher`, end as they would have.

`retired_runs.tar.xz` holds four half-done runs of format 4, and the predictions with which that version finished them.
Their data set is in `format_4_runs.tar.xz`. The long test downloads SigLIP.
"""

import csv
import shutil
import types
from pathlib import Path

import pytest
from support import predictions_of

import faceage_jax
from faceage_jax.experiments.setup import resolve
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.experiments.setup.identity import differences, settings_of
from faceage_jax.stored import model_info, run_migrations

CHOICES = {
    "default": "seed=0",
    "adapted": "init=builtin",
    "student": "size=nano,res=32,teacher=builtin",
    "pupil": "size=nano,res=32,teacher=zero-shot",
}


@pytest.fixture(autouse=True)
def stored_runs(tmp_path, monkeypatch):
    for archive in ("format_4_runs", "retired_runs"):
        shutil.unpack_archive(Path(__file__).parent / f"{archive}.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FACEAGE_PRECISION", "float32")


def command(name):
    overrides = {"cross_fit": 0} | ({} if "teacher" in CHOICES[name] else {"model.prior.hidden": 0})
    return f"siglip:dataset=fourth,epochs=4,batch=8,{CHOICES[name]}", overrides


def config_in(name, named, overrides, monkeypatch):
    """The config that a command gets in the workdir of a stored run. No weights are loaded."""
    monkeypatch.setattr(resolve, "make_plan", lambda config, *_: types.SimpleNamespace(config=config))
    with resolve.Request(named, overrides, Path("data")).planned(Path(name).resolve()) as (plan, _):
        return plan.config


@pytest.mark.parametrize(
    ("name", "field", "folder"),
    [
        ("default", "init", "zero-shot"),
        ("adapted", "init", "builtin-1"),
        ("student", "teacher", "builtin-1"),
        ("pupil", "teacher", "zero-shot"),
    ],
)
def test_a_run_keeps_its_settings_and_finds_its_model_by_digest(name, field, folder, monkeypatch):
    record, config = workdirs.read_record(Path(name)), config_in(name, *command(name), monkeypatch)
    assert not differences(settings_of(record["config"]), settings_of(config.to_dict()))
    assert run_migrations.model_of(record, field, config[field]) == str(model_info.RETIRED / folder)


def test_other_runs_get_todays_builtin():
    for record in ({}, workdirs.read_record(Path("default"))):
        assert run_migrations.model_of(record, "init", "builtin") == "builtin"


def test_a_run_from_other_weights_takes_no_stored_default(monkeypatch):
    assert config_in("default", *command("default"), monkeypatch).views == 1
    assert config_in("default", *command("adapted"), monkeypatch).views == 2


def test_a_default_command_does_not_adopt_a_run_that_named_the_earlier_builtin(monkeypatch):
    Path("adapted").rename("runs/siglip-fourth-01234567")
    monkeypatch.setattr(resolve, "make_plan", lambda *_: pytest.fail("It took the stored run for its own."))
    assert resolve.Request(*command("default"), Path("data"))._in_default_workdir(0) is None


@pytest.mark.parametrize(
    "arguments",
    [
        ["predict", "--model=zero-shot", "photo.jpg"],
        ["evaluate", "--model=zero-shot", "--dataset=fourth"],
        ["train", "--config=siglip:dataset=fourth,init=zero-shot", "--config.model.prior.hidden=0"],
        ["train", "--config=siglip:dataset=fourth,size=nano,teacher=zero-shot"],
    ],
)
def test_a_new_use_of_zero_shot_is_refused_with_the_remedy(arguments, faceage, monkeypatch):
    monkeypatch.setenv("FACEAGE_DATA_DIR", "data")
    status, out, err = faceage(*arguments)
    assert (status, out) == (2, "")
    assert "zero-shot is retired" in err
    assert "Use builtin or large" in err


def test_the_retired_models_are_whole():
    models = [model_info.load(path.parent) for path in model_info.RETIRED.glob("*/model.safetensors")]
    assert len(models) == 2
    for model in models:
        assert "head.captions" in model_info.checked_arrays(
            model.locate("model.safetensors"), model.record["weights_sha256"]
        )
        assert model.seen().validated.photos


@pytest.mark.long
@pytest.mark.parametrize("name", CHOICES)
def test_a_half_done_run_is_found_and_ends_as_it_would_have(name):
    for number, own in enumerate(reversed(CHOICES)):  # So that `default` meets all others first.
        Path(own).rename(f"runs/siglip-fourth-{number:08}")
    named, overrides = command(name)
    run = faceage_jax.train(named, overrides=overrides, data_dir="data")
    assert run.metrics["resumed_from_step"] == 3
    assert any("captions" in note for note in run.metrics["notes"]) == ("teacher" not in CHOICES[name])
    with open(f"expected/{name}.csv", newline="") as file:
        expected = {row["path"]: float(row["predicted_age"]) for row in csv.DictReader(file)}
    ours = {row["path"]: float(row["predicted_age"]) for row in predictions_of(run.workdir)}
    assert ours == pytest.approx(expected, abs=0.01)
