"""A stored run is loaded, not rebuilt: a later release needs no migration to add a field or to change a default."""

import dataclasses
import json

import pytest
from ml_collections import ConfigDict
from support import FROZEN, metrics_of, predictions_of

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


def planned(config, workdir=None, **overrides):
    with resolve.Request(config, OVERRIDES | overrides, data_root()).planned(workdir) as (plan, folder):
        return plan.config, str(folder)


def test_a_new_seed_takes_a_stored_seeds_settings_only_if_nothing_else_differs(half_done, monkeypatch):
    half_done.rename("runs/seed_0")
    later_release(monkeypatch)
    assert planned(f"{CONFIG},seed=1", "runs/seed_1")[0].batch == 64
    other, _ = planned(f"{CONFIG},seed=1,batch=16", "runs/seed_1")
    assert other.optimizer.learning_rate == pytest.approx(3e-3 * 0.5**0.5)


def as_format_4(workdir, **changes):
    """Rewrites a run's record as that format held it, with `changes` to its config."""
    record = json.loads((workdir / "config.json").read_text())
    config = ConfigDict(
        {key: value for key, value in record["config"].items() if key not in ("set_by_user", "extends")}
    )
    config.update_from_flattened_dict(changes)
    model = {kind: {"name": config.model[kind]} for kind in ("backbone", "head")} | {"scale": {"groups": []}}
    identity = {key: record["identity"][key] for key in ("data", "init", "frozen", "protocol", "fold")}
    record |= {"format_version": 4, "config": config.to_dict(), "identity": identity | {"model": model}}
    (workdir / "config.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("changes", "choices", "same"),
    [
        ({}, "", True),
        ({"model.head": "prior"}, ",head=softmax", False),
        ({"batch": 16, "optimizer.learning_rate": 2e-4}, ",batch=16", False),
    ],
)
def test_a_run_of_format_4_is_found_only_by_its_own_command(half_done, changes, choices, same):
    as_format_4(half_done, **changes)
    old = half_done.rename(half_done.with_name("siglip-demo-01234567"))
    assert (planned(CONFIG + choices)[1] == str(old)) == same


def test_a_run_of_format_4_with_a_users_part_outlives_the_python_that_hashed_its_bytecode(half_done):
    as_format_4(half_done)
    stored = json.loads((half_done / "config.json").read_text())
    stored["identity"]["model"]["head"]["(code)"] = "0123456789abcdef"
    (half_done / "config.json").write_text(json.dumps(stored))
    identity = workdirs.read_record(half_done)["identity"]
    workdirs.check_same_run(half_done, identity | {"code": {"backbone": "", "head": "its source's hash"}})
    with pytest.raises(UserError, match=r"code\.backbone"):
        workdirs.check_same_run(half_done, identity | {"code": {"backbone": "a user's", "head": "its source's hash"}})


def test_a_run_of_format_4_keeps_a_resolution_that_ignored_its_source_models(demo_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = f"siglip:epochs=4,init={demo_run(FROZEN)}"
    with resolve.Request(f"{config},res=64", OVERRIDES, data_root()).planned(None) as (plan, old):
        workdirs.claim(old, plan.identity(0), lambda: {"config": plan.config.to_dict()})
    as_format_4(old)
    assert planned(config, "new")[0].res == 32
    resumed, folder = planned(config)
    assert (resumed.res, folder) == (64, str(old))


def test_a_run_of_format_4_keeps_a_rate_that_ignored_its_config_files_batch(half_done, tmp_path):
    rate = 1e-3 * (64 / 32) ** 0.5
    as_format_4(half_done, **{"batch": 16, "optimizer.learning_rate": rate})
    (file := tmp_path / "mine.py").write_text(
        "from faceage_jax.configs import siglip\n"
        "def get_config(options):\n    config = siglip.get_config(options)\n    config.batch = 16\n    return config\n"
    )
    config, folder = planned(f"{file}:res=32,epochs=4")
    assert folder == str(half_done)
    assert config.optimizer.learning_rate == rate
