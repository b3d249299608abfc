import json
import logging
import shutil
import types

import pytest
from support import ABC_SWIN, CA_XTREE

from faceage_jax.ages import AgeScale
from faceage_jax.data.dataset import data_root
from faceage_jax.experiments import duration, machine, settle
from faceage_jax.experiments.load_config import load_config
from faceage_jax.experiments.machine import Machine
from faceage_jax.experiments.planning import make_plan, steps_of

GB = 10**9
CPU, H100, EIGHT = Machine(1, 1, 0, 64), Machine(1, 1, 60 * GB, 16), Machine(8, 8, 60 * GB, 208)


@pytest.fixture
def on(monkeypatch):
    return lambda found: monkeypatch.setattr(Machine, "here", lambda: found)


@pytest.mark.parametrize(
    ("found", "config", "photos", "batch"),
    [
        (CPU, "abc_swin:dataset=x", 50_000, 16),
        (CPU._replace(devices=32), "abc_swin:dataset=x", 50_000, 32),
        (H100, "abc_swin:dataset=x", 50_000, 64),
        (H100, "abc_swin:dataset=x,res=512", 50_000, 16),
        (H100._replace(accelerator_bytes=15 * GB), "abc_swin:dataset=x", 50_000, 32),
        (EIGHT, "ca_xtree:dataset=x", 50_000, 512),
        (EIGHT, "ca_xtree:dataset=x", 10_000, 256),
        (EIGHT, "ca_xtree:dataset=x", 1000, 16),
        (EIGHT._replace(devices=32), "abc_swin:dataset=x", 1000, 32),
        (EIGHT._replace(devices=24), "abc_swin:dataset=x", 50_000, 384),
        (EIGHT._replace(devices=256), "abc_swin:dataset=x", 160_000, 512),
        (EIGHT, "siglip:dataset=x", 50_000, 64),
        (EIGHT, "abc_swin:dataset=x,batch=24", 50_000, 24),
        (EIGHT, "abc_swin:dataset=x,recipe=paper", 50_000, 64),
    ],
)
def test_the_tuned_batch_follows_the_machine(on, found, config, photos, batch):
    on(found)
    fitted = load_config(config, kept={"machine_batch": machine.batch(load_config(config), lambda: photos)})
    assert fitted.batch == batch
    assert fitted.optimizer == load_config(config, {"batch": batch}).optimizer


def test_a_run_keeps_its_batch_on_another_machine_and_is_found_there(on, faceage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("faceage_jax.experiments.one_run._own_split", lambda *_: 1 / 0)  # Just past the claim.
    on(CPU._replace(devices=12))
    with pytest.raises(ZeroDivisionError):
        faceage("train", f"--config={CA_XTREE}")
    (workdir,) = (tmp_path / "runs").iterdir()
    assert json.loads((workdir / "config.json").read_text())["identity"]["batch"] == 36

    def settled(named=None, **overrides):
        with settle.planned(CA_XTREE, overrides, named, data_root()) as (plan, folder):
            return plan.config.batch, str(folder) == str(workdir)

    on(CPU._replace(devices=2))
    assert settled() == settled(workdir) == (36, True)
    assert settled(seed=1) == settled(batch=32) == (32, False)
    status, _, err = faceage("train", f"--config={CA_XTREE}", f"--workdir={workdir}", "--config.runtime.accumulate=4")
    assert (status, "A run keeps its batch" in err) == (2, True)


@pytest.mark.parametrize(
    ("config", "changed"), [(CA_XTREE, True), (ABC_SWIN, False), (f"{CA_XTREE},recipe=paper", False)]
)
def test_reusing_steps_is_in_the_identity_only_where_it_changes_the_run(config, changed):
    assert ("refit_from_steps" in make_plan(load_config(config), data_root()).identity(0)) == changed


def test_processes_feed_long_runs_on_accelerators_where_shared_memory_allows(on, monkeypatch, caplog):
    def processes(found, images=10**6, shared=100 * GB, **overrides):
        on(found)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=shared))
        return machine.input_processes(load_config("abc_swin:dataset=x,batch=512", overrides), images)

    assert [processes(found) for found in (CPU, H100, EIGHT, EIGHT._replace(cores=32))] == [0, 6, 48, 24]
    assert processes(EIGHT, images=30_000) == processes(EIGHT, train_blocks=1) == 0
    assert processes(EIGHT, runtime={"workers": 8}) == processes(EIGHT, runtime={"input_processes": 0}) == 0
    assert processes(CPU, runtime={"input_processes": 3}) == 3
    monkeypatch.setattr(machine, "log", logging.getLogger("test"))
    assert processes(EIGHT, shared=64 * 10**6) == 0
    assert "18.9 GB free in /dev/shm" in caplog.text


def test_the_estimate_is_near_a_measured_speed(monkeypatch):
    monkeypatch.setattr("faceage_jax.parallel.core_count", lambda: 2)
    architecture = steps_of(load_config("ca_xtree:dataset=x"), AgeScale()).architecture
    assert 1 / (3600 * duration._hours(architecture, 1)) == pytest.approx(4.13, rel=0.25)  # In docs/benchmarks.md.


def test_a_run_of_days_says_so_first_and_names_one_that_is_not(faceage, tmp_path, monkeypatch):
    monkeypatch.setattr("faceage_jax.parallel.core_count", lambda: 2)
    monkeypatch.setattr("faceage_jax.experiments.workdir.claim", lambda *_: 1 / 0)
    warnings = []
    monkeypatch.setattr(duration.log, "warning", lambda text, *values: warnings.append(text % values))

    def warning(command, choices):
        with pytest.raises(ZeroDivisionError):
            faceage(command, f"--config=ca_xtree:size=base,init=random,protocol=kfold,{choices}")
        return warnings.pop() if warnings else ""

    monkeypatch.chdir(tmp_path)
    assert not warning("train", "epochs=150")
    assert "days. With res=112,epochs=150 " in warning("evaluate", "epochs=150")
    assert not warning("evaluate", "res=112,epochs=150")
