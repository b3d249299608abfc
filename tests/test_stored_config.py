"""A stored run is loaded, not rebuilt: a later release needs no migration to add a field or to change a default."""

import dataclasses
import json

import pytest
from support import metrics_of, predictions_of

import faceage_jax
from faceage_jax import UserError
from faceage_jax.configs import common
from faceage_jax.data.dataset import data_root
from faceage_jax.distributed import hosts
from faceage_jax.experiments.setup import resolve
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.models import registry
from faceage_jax.models.heads.softmax import SoftmaxSpec

CONFIG, OVERRIDES = "siglip:res=32,epochs=4", {"cross_fit": 0, "runtime.checkpoint_steps": 10}


class StoppedError(Exception):
    pass


def stop(step, scalars):
    if step > 20:
        raise StoppedError


@pytest.fixture
def half_done(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoppedError):
        faceage_jax.train(CONFIG, overrides=OVERRIDES, callback=stop)
    (workdir,) = (tmp_path / "runs").iterdir()
    return workdir


def later_release(monkeypatch):
    """It adds two fields that its recipe turns on, and changes three defaults."""
    base, tuned = common.base_config, common.use_tuned_recipe

    @dataclasses.dataclass(frozen=True)
    class NewSoftmax(SoftmaxSpec):
        __module__ = SoftmaxSpec.__module__
        smoothing: float = 0.0

    def base_config(name, choices, *, epochs, batch):
        config = base(name, choices, epochs=epochs, batch=batch // 2)
        config.mixup = 0.0
        return config

    def use_tuned_recipe(config, rate, **options):
        tuned(config, 3 * rate, **options)
        config.mixup, config.model.softmax.smoothing, config.model.median = 0.2, 0.1, False

    monkeypatch.setitem(registry._SPECS, "softmax", NewSoftmax)
    monkeypatch.setattr(common, "base_config", base_config)
    monkeypatch.setattr(common, "use_tuned_recipe", use_tuned_recipe)


@pytest.mark.parametrize("named", [True, False])
def test_a_later_release_finishes_the_run_as_it_began(half_done, monkeypatch, named):
    reference = faceage_jax.train(CONFIG, overrides=OVERRIDES, workdir="reference").workdir
    stored = (half_done / "config.json").read_bytes()
    later_release(monkeypatch)
    run = faceage_jax.train(CONFIG, overrides=OVERRIDES, workdir=half_done if named else None)
    assert run.workdir == half_done
    assert run.metrics["resumed_from_step"] >= 10
    assert predictions_of(half_done) == predictions_of(reference)
    assert metrics_of(half_done)["run"]["settings"] == metrics_of(reference)["run"]["settings"]
    assert (half_done / "config.json").read_bytes() == stored


@pytest.mark.parametrize(
    ("config", "overrides", "difference"),
    [
        (CONFIG, OVERRIDES | {"model.softmax.sigma": 3}, "model.softmax.sigma: 2.0 -> 3.0"),
        (CONFIG, {}, "cross_fit: 0 -> 5"),
        ("siglip:res=32", OVERRIDES, "epochs: 4 -> 30"),
        ("ca_xtree:res=32,epochs=4", OVERRIDES, "model.backbone: siglip -> resnext"),
    ],
)
def test_a_setting_that_is_added_or_left_out_makes_another_run(half_done, config, overrides, difference):
    with pytest.raises(UserError, match=difference):
        faceage_jax.train(config, overrides=overrides, workdir=half_done)


def test_editing_a_config_file_makes_another_run(tmp_path, monkeypatch):
    def train(line):
        (file := tmp_path / "mine.py").write_text(
            "from faceage_jax.configs import siglip\n"
            f"def get_config(options):\n    config = siglip.get_config(options)\n    {line}\n    return config\n"
        )
        return faceage_jax.train(f"{file}:res=32,epochs=4", overrides=OVERRIDES, workdir=tmp_path / "run")

    train("config.name, config.seed = 'mine', 3")
    assert json.loads((tmp_path / "run/config.json").read_text())["config"]["seed"] == 3
    for edited in ("config.name = 'mine'", "config.seed, config.face_zoom = 3, 1.5"):
        with pytest.raises(UserError, match="holds another run"):
            train(edited)


def test_only_host_0_looks_at_the_workdir(half_done, monkeypatch):
    """This process plays host 1, whose own view of the workdir may be out of date."""
    later_release(monkeypatch)
    answers = iter([workdirs.read_record(workdirs.resolved(half_done)), workdirs.default_runs("siglip", "demo")])
    monkeypatch.setattr(
        resolve, "hosts", type("Hosts", (), {"together": hosts.together, "on_lead": lambda _: next(answers)})
    )
    monkeypatch.setattr(workdirs, "read_record", lambda _: 1 / 0)
    for named in (half_done, None):
        with resolve.Request(CONFIG, OVERRIDES, data_root()).planned(named) as (plan, folder):
            assert plan.config.batch == 64
            assert str(folder) == str(half_done)
