import dataclasses
import json
import logging
import resource
import shutil
import types

import pytest
from support import CA_XTREE

from faceage_jax.data.dataset import data_root
from faceage_jax.experiments.setup import dry_run, machine, resolve
from faceage_jax.experiments.setup.load_config import load_config
from faceage_jax.experiments.setup.machine import Machine

GB = 10**9
CPU, H100, EIGHT = Machine("cpu", 1, 1, GB, 64), Machine("gpu", 1, 1, 60 * GB, 16), Machine("gpu", 8, 8, 60 * GB, 208)


@pytest.fixture
def on(monkeypatch):
    return lambda found: monkeypatch.setattr(Machine, "here", lambda: found)


def having(found, **changes):
    return dataclasses.replace(found, **changes)


@pytest.mark.parametrize(
    ("found", "config", "photos", "batch"),
    [
        (CPU, "abc_swin:dataset=x", 50_000, 16),
        (having(CPU, devices=32), "abc_swin:dataset=x", 50_000, 32),
        (H100, "abc_swin:dataset=x", 50_000, 64),
        (EIGHT, "ca_xtree:dataset=x", 50_000, 512),
        (EIGHT, "ca_xtree:dataset=x", 10_000, 256),
        (EIGHT, "ca_xtree:dataset=x", 1000, 16),
        (having(EIGHT, devices=32), "abc_swin:dataset=x", 1000, 32),
        (having(EIGHT, devices=24), "abc_swin:dataset=x", 50_000, 384),
        (having(EIGHT, devices=256), "abc_swin:dataset=x", 160_000, 512),
        (EIGHT, "siglip:dataset=x", 50_000, 64),
        (EIGHT, "abc_swin:dataset=x,batch=24", 50_000, 24),
        (EIGHT, "abc_swin:dataset=x,recipe=paper", 50_000, 64),
    ],
)
def test_the_tuned_batch_follows_the_machine(found, config, photos, batch):
    fitted = load_config(config, default_batch=found.batch_sizes(load_config(config), lambda: photos)[0])
    assert fitted.batch == batch
    assert fitted.optimizer == load_config(config, {"batch": batch}).optimizer


def test_the_default_batch_is_the_largest_that_fits_in_memory(monkeypatch):
    monkeypatch.setattr(dry_run, "compile_step", lambda plan, _: dry_run.CompiledStep(plan.config.batch <= 128))
    assert resolve.Request("ca_xtree:epochs=500", None, data_root()).new_run(EIGHT).config.batch == 128


@pytest.mark.parametrize("options", ["options", "'dataset=demo'"])
@pytest.mark.parametrize("found", [CPU, EIGHT])
def test_the_rate_follows_a_batch_that_a_config_file_sets(tmp_path, found, options):
    (file := tmp_path / "mine.py").write_text(
        "from faceage_jax.configs import abc_swin\n"
        f"def get_config(options):\n    config = abc_swin.get_config({options})\n"
        "    config.batch = 128\n    return config\n"
    )
    config = resolve.Request(f"{file}:epochs=500", None, data_root()).new_run(found).config
    assert config.batch == 128
    assert config.optimizer.learning_rate == pytest.approx(2e-3 * (128 / 32) ** 0.5)
    assert load_config(f"{file}:batch=8").optimizer.learning_rate == pytest.approx(1e-3)


def test_a_run_keeps_its_batch_on_another_machine_and_is_found_there(on, faceage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("faceage_jax.experiments.setup.workdir.exclusive", lambda *_: 1 / 0)  # Just past the claim.
    on(having(CPU, devices=12))
    with pytest.raises(ZeroDivisionError):
        faceage("train", f"--config={CA_XTREE}")
    (workdir,) = (tmp_path / "runs").iterdir()
    assert json.loads((workdir / "config.json").read_text())["identity"]["batch"] == 36

    def settled(named=None, **overrides):
        with resolve.Request(CA_XTREE, overrides, data_root()).planned(named) as (plan, folder):
            return plan.config.batch, str(folder) == str(workdir)

    on(having(CPU, devices=2))
    assert settled() == settled(workdir) == (36, True)
    assert settled(seed=1) == settled(batch=32) == (32, False)
    status, _, err = faceage("train", f"--config={CA_XTREE}", f"--workdir={workdir}", "--config.runtime.accumulate=4")
    assert status == 2
    assert "A run keeps its batch" in err


def test_processes_feed_long_runs_on_accelerators_where_shared_memory_allows(on, monkeypatch, caplog):
    def processes(found, images=10**6, shared=100 * GB, **overrides):
        on(found)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=shared))
        return machine.input_processes(load_config("abc_swin:dataset=x,batch=512", overrides), images)

    assert [processes(found) for found in (CPU, H100, EIGHT, having(EIGHT, cores=32))] == [0, 6, 48, 24]
    assert processes(EIGHT, images=30_000) == processes(EIGHT, train_blocks=1) == 0
    assert processes(EIGHT, runtime={"workers": 8}) == processes(EIGHT, runtime={"input_processes": 0}) == 0
    assert processes(CPU, runtime={"input_processes": 3}) == 3
    monkeypatch.setattr(machine, "log", logging.getLogger("test"))
    assert processes(EIGHT, shared=64 * 10**6) == 0
    assert "18.9 GB free in /dev/shm" in caplog.text


@pytest.mark.parametrize(("hard", "processes", "soft"), [(524_288, 48, 3584), (1280, 16, 1280), (1024, 0, 1024)])
def test_input_processes_get_the_file_descriptors_that_they_need(on, monkeypatch, hard, processes, soft):
    on(EIGHT)
    limits = [(1024, hard)]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100 * GB))
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    assert machine.input_processes(load_config("abc_swin:dataset=x,batch=512"), 10**6) == processes
    assert limits[-1] == (soft, hard)


@pytest.mark.parametrize(("epochs", "warned"), [(20, False), (200, True)])
def test_a_run_of_days_says_so_first(faceage, tmp_path, monkeypatch, epochs, warned):
    monkeypatch.setattr(Machine, "flops_per_second", lambda *_: 1e9)
    monkeypatch.setattr(dry_run, "count_flops", lambda *_: 32e9)  # A second for each image.
    monkeypatch.setattr("faceage_jax.experiments.setup.workdir.claim", lambda *_: 1 / 0)
    monkeypatch.setattr(dry_run.log, "warning", lambda text, *values: warnings.append(text % values))
    warnings = []
    with pytest.raises(ZeroDivisionError):
        faceage("train", f"--config=ca_xtree:epochs={epochs}", f"--workdir={tmp_path}")
    assert ["at least 2.0 days" in text for text in warnings] == [True] * warned
