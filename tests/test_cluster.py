"""Real processes over loopback. FACEAGE_LONG_TESTS=1 runs the full forms, where FACEAGE_KILLS counts the kills."""

import functools
import os
import random
import resource
import signal
import time

import numpy as np
import pytest
from etils import epath
from forked import TIMEOUT, finish, kill, signal_at_step_3
from support import FROZEN, metrics_of, predictions_of

from faceage_jax.commands import cache
from faceage_jax.data import dataset, demo
from faceage_jax.training.checkpoints import Checkpoints

KILLS = int(os.environ.get("FACEAGE_KILLS", 100))
FOREST = [
    *("model.forest.update_every=10", "model.forest.update_samples=70"),
    *("optimizer.plateau_patience=1", "optimizer.plateau_checks=2", "optimizer.plateau_floor=0.001"),
]
PAPERS = ("abc_swin", "ca_xtree")
MODELS = {
    "abc_swin": ("abc_swin:res=28", ["model.abc_swin.drop_path=0.1"]),
    "ca_xtree": ("ca_xtree:res=28", FOREST),
    "small": ("ca_xtree:res=32", [*FOREST, "model.backbone=siglip"]),  # Two blocks, which compile quickly.
}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def command(model, workdir, epochs=1):
    """Ten steps an epoch and, for the forest, a leaf update."""
    config, fields = MODELS[model]
    # The paper's recipe, for its plateau schedule and because Adam turns rounding noise into whole steps.
    return [
        "train",
        f"--config={config},recipe=paper,epochs={epochs},batch=88",
        "--config.optimizer.learning_rate=0.02",
        *(f"--config.{field}" for field in fields),
        f"--workdir={workdir}",
    ]


def wait_until(condition, processes, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not condition():
        for process in processes:
            assert process.is_alive(), process.stderr()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def newest_step(workdir):
    return max((int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdecimal()), default=0)


def last_state(workdir):
    return Checkpoints(epath.Path(workdir / "checkpoints")).restore_newest()


def assert_close(workdir, reference):
    ours, theirs = last_state(workdir).arrays, last_state(reference).arrays
    weights = [name for name in ours if name.startswith("latest:weights")]
    print(f"largest difference: {max(np.abs(ours[name] - theirs[name]).max() for name in weights):.1e}")
    for name in weights:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4, err_msg=name)
    assert [row["path"] for row in predictions_of(workdir)] == [row["path"] for row in predictions_of(reference)]
    assert metrics_of(workdir)["test"]["mae"] == pytest.approx(metrics_of(reference)["test"]["mae"], abs=1e-3)


@pytest.fixture(scope="module")
def reference(fork, tmp_path_factory):
    """Returns the workdir of a model's run on one device."""

    @functools.cache
    def run(model):
        finish(fork(command(model, workdir := tmp_path_factory.mktemp("reference"))))
        assert newest_step(workdir) == 10
        return workdir

    return run


@pytest.mark.parametrize(
    ("model", "hosts", "devices"),
    [("small", 2, 2), *(long(model, *layout) for model in PAPERS for layout in ((2, 2), (1, 4)))],
)
def test_any_layout_gives_the_same_run(reference, fork, tmp_path, model, hosts, devices):
    logs = finish(fork(command(model, tmp_path), hosts, devices))
    assert_close(tmp_path, reference(model))
    assert ["Step 10/10" in log for log in logs] == [True, False][:hosts]
    assert len(list(tmp_path.glob("events.*"))) == 1


@pytest.mark.parametrize(
    ("model", "before", "after"),
    [
        ("small", (2, 2), (1, 1)),
        *(long(model, *layouts) for model in PAPERS for layouts in (((2, 2), (1, 1)), ((1, 1), (2, 2)))),
    ],
    ids=str,
)
def test_sigterm_to_one_host_saves_for_another_layout(reference, fork, tmp_path, model, before, after):
    finish(fork(command(model, tmp_path), *before, setup=functools.partial(signal_at_step_3, signal.SIGTERM)), 75)
    finish(fork(command(model, tmp_path), *after))
    assert metrics_of(tmp_path)["resumed_from_step"] == 4
    assert_close(tmp_path, reference(model))


@pytest.mark.parametrize(("model", "hosts"), [("ca_xtree", 1), long("ca_xtree", 2), long("abc_swin", 2)])
def test_a_run_killed_again_and_again_ends_bit_identical(model, hosts, fork, demo_run, tmp_path):
    """Under the default recipe. Each kill is of a random one of the processes."""
    killed, chance = tmp_path / "killed", random.Random(0)
    kills, devices = (KILLS, 1) if hosts > 1 else (1, 2)
    epochs = max(4, 2 + kills // 2)
    config, last_step = f"{model}:res=28,epochs={epochs}", 27 * epochs
    if hosts > 1:
        finish(fork(["train", f"--config={config}", f"--workdir={(alone := tmp_path / 'alone')}"], hosts))
    else:  # The demo run has this layout, and its step is compiled already.
        alone = demo_run(config)
    arguments = ["train", f"--config={config}", f"--workdir={killed}"]
    moments, to_first_save = ["saving", "stepping", "starting", "stepping"], 0
    for count in range(kills):
        before, began = newest_step(killed), time.monotonic()
        # It saves by the clock, about as often as it can.
        processes = fork([*arguments, "--config.runtime.checkpoint_minutes=0.001"], hosts, devices)
        moment = "concluding" if count == kills - 1 > 0 else moments[count % 4]
        if moment == "starting":
            time.sleep(chance.uniform(0, to_first_save))
        else:
            wait_until(lambda before=before: newest_step(killed) > before, processes)
            to_first_save = time.monotonic() - began
            target = last_step if moment == "concluding" else before + chance.randint(1, 12)
            wait_until(lambda target=target: newest_step(killed) >= target, processes, 6 * TIMEOUT)
            time.sleep(chance.uniform(0, 0.1))
        if moment == "saving":
            wait_until(lambda: any(killed.glob("checkpoints/*tmp*")), processes)
        victim = chance.choice(processes)
        if moment == "stepping" and count % 8 == 1:
            victim.terminate()
            finish(processes, 75)
        else:
            victim.kill()
            finish([victim], -signal.SIGKILL)
            time.sleep(chance.uniform(0, 0.3))  # Until the scheduler ends the rest.
            kill(processes)
        print(f"kill {count}, {moment}: steps {before} to {newest_step(killed)} of {last_step}")
    finish(fork(arguments, hosts, devices))
    assert metrics_of(killed)["resumed_from_step"] > 0
    ours, theirs = last_state(killed), last_state(alone)
    assert ours.progress == theirs.progress
    assert {name: array.tobytes() for name, array in ours.arrays.items()} == {
        name: array.tobytes() for name, array in theirs.arrays.items()
    }
    for name in ("predictions.csv", "model/model.safetensors", "model/model.json"):
        assert (killed / name).read_bytes() == (alone / name).read_bytes(), name


@pytest.mark.long
def test_when_a_host_dies_the_other_exits(fork, tmp_path):
    survivor, victim = fork([*command("small", tmp_path, 9999), "--config.runtime.checkpoint_steps=1"], 2, 2)
    wait_until(lambda: newest_step(tmp_path), [survivor])
    victim.kill()
    survivor.join(120)
    assert survivor.exitcode not in (None, 0, 2, 65), survivor.stderr()


def test_hosts_that_share_no_workdir_refuse_together(fork, tmp_path):
    processes = fork(["train", f"--config={FROZEN}"], 2, own=lambda index: [f"--workdir={tmp_path}/disk{index}"])
    for log in finish(processes, 2):
        assert "Host 1 does not see host 0's workdir" in log


def draw_the_demo(root):
    demo._PEOPLE = 30
    cache.run = lambda _: demo.draw_if_needed("demo", dataset.data_root(root))


def test_jobs_that_draw_the_demo_at_once_do_not_collide(fork, tmp_path):
    finish([job for _ in range(2) for job in fork(["cache"], setup=functools.partial(draw_the_demo, tmp_path))])
    assert len(list(tmp_path.glob("demo/shards-*"))) == 1


def test_a_save_that_fails_loses_nothing_older(fork, tmp_path):
    (process,) = fork([*command("small", tmp_path, 9999), "--config.runtime.checkpoint_steps=2"])
    wait_until(lambda: newest_step(tmp_path), [process])
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))  # Writes fail as on a full disk.
    (log,) = finish([process], 2)
    assert f"The checkpoint of step {newest_step(tmp_path)} is kept" in log
    assert "faceage_jax/cli.py" not in log  # A message, not a traceback of ours.
    assert last_state(tmp_path).progress["step"] == newest_step(tmp_path)
