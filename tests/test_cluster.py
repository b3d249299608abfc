"""Real processes over loopback. FACEAGE_LONG_TESTS=1 runs the full forms, and FACEAGE_KILLS sets how many kills."""

import multiprocessing
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from etils import epath
from support import metrics_of, predictions_of

from faceage_jax import cli
from faceage_jax.training.checkpoints import Checkpoints

LONG = bool(os.environ.get("FACEAGE_LONG_TESTS"))
MODELS = ["ca_xtree", "abc_swin"] if LONG else ["ca_xtree"]
KILLS = int(os.environ.get("FACEAGE_KILLS", 100 if LONG else 2))
TIMEOUT = 600
FIELDS = {
    "abc_swin": ["model.abc_swin.drop_path=0.1"],
    "ca_xtree": [
        *("model.forest.update_every=10", "model.forest.update_samples=70"),
        *("optimizer.plateau_patience=1", "optimizer.plateau_checks=2", "optimizer.plateau_floor=0.001"),
    ],
}


def flags(model, workdir, batch=32, epochs=2):
    # The paper's recipe, for its plateau schedule and because Adam turns rounding noise into whole steps.
    return [
        f"--config={model}:res=28,recipe=paper,epochs={epochs},batch={batch}",
        "--config.optimizer.learning_rate=0.02",
        *(f"--config.{field}" for field in FIELDS[model]),
        f"--workdir={workdir}",
    ]


def joining(processes):
    """Each process's flags."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", f"--num_processes={processes}"]
    return lambda index: [*shared, f"--process_id={index}"] if processes > 1 else []


@pytest.fixture(scope="module")
def start():
    """Starts a run's processes, and ends any that a failing test leaves behind."""
    started = []

    def start(arguments, processes=1, devices=1, own=lambda index: [], **options):
        join, environment = joining(processes), os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        for index in range(processes):
            command = [sys.executable, "-m", "faceage_jax.main", *arguments, *own(index), *join(index)]
            started.append(subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, **options))
        return started[-processes:]

    yield start
    for process in started:
        process.kill()


def finish(processes, status=0):
    logs = [process.communicate(timeout=TIMEOUT)[1] for process in processes]
    assert [process.returncode for process in processes] == [status] * len(processes), "\n".join(logs)
    return logs


def wait_until(condition, process):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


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


@pytest.fixture(scope="module", params=MODELS)
def ten_steps(request, start, tmp_path_factory):
    """A run of ten steps and, for the forest, a leaf update: its flags, and its workdir on one device."""

    def arguments(workdir):
        return flags(request.param, workdir, batch=88, epochs=1)

    reference = tmp_path_factory.mktemp("reference")
    finish(start(arguments(reference)))
    assert newest_step(reference) == 10
    return arguments, reference


@pytest.mark.parametrize(("processes", "devices"), [(2, 2), (1, 4)][: 2 if LONG else 1])
def test_any_layout_gives_the_same_run(ten_steps, start, tmp_path, processes, devices):
    arguments, reference = ten_steps
    logs = finish(start(arguments(tmp_path), processes, devices))
    assert_close(tmp_path, reference)
    assert ["Step 10/10" in log for log in logs] == [True, False][:processes]
    assert len(list(tmp_path.glob("events.*"))) == 1


@pytest.mark.parametrize("layouts", [((2, 2), (1, 1)), ((1, 1), (2, 2))][: 2 if LONG else 1])
def test_sigterm_to_one_host_saves_for_another_layout(ten_steps, start, tmp_path, layouts):
    arguments, reference = ten_steps
    processes = start(arguments(tmp_path), *layouts[0])
    wait_until((tmp_path / "config.json").exists, processes[0])
    processes[-1].terminate()
    finish(processes, 75)
    finish(start(arguments(tmp_path), *layouts[1]))
    assert 0 < metrics_of(tmp_path)["resumed_from_step"] < 10
    assert_close(tmp_path, reference)


def end_all(processes):
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


@pytest.fixture
def fork():
    """Starts a run's processes from one that has done the imports, which are half of a start and write nothing."""
    context, started = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["faceage_jax.commands.train"])

    def fork(arguments, processes):
        join = joining(processes)
        for index in range(processes):
            started.append(context.Process(target=cli.main, args=[["train", *arguments, *join(index)]]))
            started[-1].start()
        return started[-processes:]

    yield fork
    end_all(started)


def statuses(processes):
    for process in processes:
        process.join(TIMEOUT)
    return {process.exitcode for process in processes}


@pytest.mark.parametrize("model", MODELS)
def test_a_run_killed_again_and_again_ends_bit_identical(model, fork, tmp_path):
    """Under the default recipe. Each kill is of a random one of the processes."""
    alone, killed, chance = tmp_path / "alone", tmp_path / "killed", random.Random(0)
    hosts, epochs = 2 if LONG else 1, 2 + KILLS // 2
    config, last_step = f"--config={model}:res=28,epochs={epochs}", 27 * epochs
    assert statuses(fork([config, f"--workdir={alone}"], hosts)) == {0}
    # Saving by the clock, about as often as it can.
    arguments = [config, f"--workdir={killed}", "--config.runtime.checkpoint_minutes=0.001"]
    moments, to_first_save = ["saving", "stepping", "starting", "stepping"], 0
    for kill in range(KILLS):
        before, began, processes = newest_step(killed), time.monotonic(), fork(arguments, hosts)
        moment = "concluding" if LONG and kill == KILLS - 1 else moments[kill % 4]

        def wait_for(condition, processes=processes, began=began):
            while not condition():
                assert all(process.is_alive() for process in processes) and time.monotonic() < began + 6 * TIMEOUT
                time.sleep(0.002)

        if moment == "starting":
            time.sleep(chance.uniform(0, to_first_save))
        else:
            wait_for(lambda before=before: newest_step(killed) > before)
            to_first_save = time.monotonic() - began
            target = last_step if moment == "concluding" else before + chance.randint(1, 12)
            wait_for(lambda target=target: newest_step(killed) >= target)
            time.sleep(chance.uniform(0, 0.1))
        if moment == "saving":
            wait_for(lambda: any(killed.glob("checkpoints/*tmp*")))
        victim = chance.choice(processes)
        if moment == "stepping" and kill % 8 == 1:
            victim.terminate()
            assert statuses(processes) == {75}
        else:
            victim.kill()
            assert statuses([victim]) == {-signal.SIGKILL}
            time.sleep(chance.uniform(0, 0.3))  # Until the scheduler ends the rest.
            end_all(processes)
        print(f"kill {kill}, {moment}: steps {before} to {newest_step(killed)} of {last_step}")
    assert statuses(fork(arguments, hosts)) == {0}
    ours, theirs = last_state(killed), last_state(alone)
    assert ours.progress == theirs.progress
    assert {name: array.tobytes() for name, array in ours.arrays.items()} == {
        name: array.tobytes() for name, array in theirs.arrays.items()
    }
    for name in ("predictions.csv", "model/model.safetensors", "model/model.json"):
        assert (killed / name).read_bytes() == (alone / name).read_bytes()


@pytest.mark.long
def test_when_a_host_dies_the_other_exits(start, tmp_path):
    survivor, victim = start([*flags("ca_xtree", tmp_path, 88, 999), "--config.runtime.checkpoint_steps=1"], 2, 2)
    wait_until(lambda: newest_step(tmp_path), survivor)
    victim.kill()
    survivor.communicate(timeout=120)
    assert survivor.returncode not in (0, 2, 65)


def test_hosts_that_share_no_workdir_refuse_together(start, tmp_path):
    arguments = flags("ca_xtree", tmp_path)
    logs = finish(start(arguments, 2, own=lambda index: [f"--workdir={tmp_path}/disk{index}"]), 2)
    assert all("Host 1 does not see host 0's workdir" in log for log in logs)


def test_jobs_that_draw_the_demo_at_once_do_not_collide(tmp_path):
    code = "from faceage_jax.data import dataset, demo; demo.open_or_draw('demo', dataset.data_root())"
    environment = os.environ | {"FACEAGE_DATA_DIR": str(tmp_path)}
    jobs = [subprocess.Popen([sys.executable, "-c", code], env=environment) for _ in range(2)]
    assert [job.wait(TIMEOUT) for job in jobs] == [0, 0]
    assert len(list(tmp_path.glob("demo/shards-*"))) == 1


def test_a_save_that_fails_loses_nothing_older(start, tmp_path):
    (process,) = start([*flags("ca_xtree", tmp_path, 88, 999), "--config.runtime.checkpoint_steps=2"])
    wait_until(lambda: newest_step(tmp_path), process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))  # Writes fail as on a full disk.
    (log,) = finish([process], 2)
    assert f"The checkpoint of step {newest_step(tmp_path)} is kept" in log
    assert "faceage_jax/cli.py" not in log  # A message, not a traceback of ours.
    assert last_state(tmp_path).progress["step"] == newest_step(tmp_path)
