import contextlib
import importlib
import json
import logging
import os
import pkgutil
import signal
import subprocess
import sys

import pytest
from support import FROZEN, metrics_of, write_photo_table

import faceage_jax
from faceage_jax import UserError
from faceage_jax.runtime.library_call import library_call

# As in a notebook: inside a running event loop, and more than once.
SCRIPT = """
import asyncio, json, logging, signal, sys
import faceage_jax

def settings():
    loggers = [logging.root, *map(logging.getLogger, ("faceage_jax", "asyncio"))]
    return [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)), *[(one.level, one.handlers[:]) for one in loggers]]

async def notebook():
    before = settings()
    faceage_jax.prepare("csv", "photos.csv", name="mine", align="none")
    runs = [faceage_jax.train(sys.argv[1], overrides={"epochs": 1, "seed": seed}) for seed in (0, 1)]
    assert settings() == before
    print(json.dumps([[str(run.workdir), run.metrics["test"]["mae"]] for run in runs]))

asyncio.run(notebook())
"""


def test_twice_in_one_process_silently_and_without_touching_signals_or_logging(tmp_path):
    write_photo_table(tmp_path)
    command = [sys.executable, "-c", SCRIPT, f"{FROZEN},dataset=mine,size=nano,init=random"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr == ""
    assert done.returncode == 0
    runs = dict(json.loads(done.stdout))
    assert runs == {str(workdir): metrics_of(workdir)["test"]["mae"] for workdir in (tmp_path / "runs").iterdir()}
    assert len(set(runs.values())) == 2


def test_a_callback_gets_each_folds_scalars(tmp_path):
    calls = []
    run = faceage_jax.evaluate(
        f"{FROZEN},protocol=kfold",
        overrides={"epochs": 1, "cross_fit": 0, "runtime.log_steps": 5},
        folds=[1, 3],
        workdir=tmp_path,
        callback=lambda step, scalars: calls.append((step, scalars)),
    )
    assert run.metrics == metrics_of(run.workdir)
    logged = [(scalars["fold"], step) for step, scalars in calls if "train/loss" in scalars]
    assert logged == [(1, 5), (1, 10), (3, 5), (3, 10)]
    assert [scalars["epoch/validation_error"] for _, scalars in calls if "epoch/loss" in scalars] == [
        fold["history"][0]["validation_error"] for fold in run.metrics["folds"]
    ]
    assert all(scalars["speed/images_per_second"] > 0 for _, scalars in calls if "train/loss" in scalars)
    assert {scalars["fold"]: scalars["test/mae"] for _, scalars in calls if "test/mae" in scalars} == {
        fold: metrics_of(tmp_path / f"fold_0{fold}")["test"]["mae"] for fold in (1, 3)
    }
    assert (calls[-1][1]["pooled/mae"], calls[-1][1]["pooled/folds"]) == (run.metrics["test"]["mae"], 2)


TRACKED = """
import json
from faceage_jax.configs import siglip

def track(step, scalars):
    with open(__file__ + ".log", "a") as file:
        print(json.dumps({"step": step, **scalars}), file=file)

def get_config(options):
    config = siglip.get_config(options)
    config.runtime.callback = track
    return config
"""


def test_a_config_file_sets_a_callback_that_is_no_part_of_the_run(demo_run, faceage, tmp_path):
    (tmp_path / "mine.py").write_text(TRACKED)
    command = "train", f"--config={FROZEN.replace('siglip', str(tmp_path / 'mine.py'))}", f"--workdir={tmp_path}/run"

    def calls(*flags):
        (log := tmp_path / "mine.py.log").write_text("")
        assert faceage(*command, *flags)[0] == 0
        return [json.loads(line) for line in log.read_text().splitlines()]

    first, *_, last = calls("--config.runtime.score_test=false")
    assert (first["step"], first["seed"], "train/loss" in first) == (10, 0, True)
    assert last["validation/mae"] == metrics_of(tmp_path / "run")["validation"]["mae"]
    assert not [name for name in last if name.startswith("test/")]
    (scored,) = calls()
    assert (scored["step"], scored["test/mae"]) == (last["step"], metrics_of(demo_run(FROZEN))["test"]["mae"])
    assert calls() == []

    own, plain = ((workdir / "config.json").read_text() for workdir in (tmp_path / "run", demo_run(FROZEN)))
    assert json.loads(own)["identity"] == json.loads(plain)["identity"]
    assert "callback" not in own.replace(str(tmp_path), "")
    assert "takes a function" in faceage(*command, "--config.runtime.callback=mine.track")[2]


def test_mistakes_raise_user_errors(tmp_path):
    (tmp_path / "file").touch()
    for call, message in [
        (lambda: faceage_jax.train(FROZEN, workdir=tmp_path / "file/run"), "Check the path"),
        (lambda: faceage_jax.train(FROZEN, overrides={"epoch": 1}), "Valid keys"),
        (lambda: faceage_jax.evaluate(), "Give a config"),
        (lambda: faceage_jax.evaluate(model="runs/a"), "needs --dataset"),
        (lambda: faceage_jax.evaluate(FROZEN, folds=[7]), "no fold 7"),
        (lambda: faceage_jax.prepare("csv", tmp_path / "gone.csv"), "gone.csv"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


@pytest.mark.parametrize("seed", ["0", "0-1"])
def test_an_error_in_a_callback_reaches_the_caller_unchanged(tmp_path, seed):
    def callback(*_):
        (tmp_path / "missing/log.txt").write_text("")

    with pytest.raises(FileNotFoundError, match=r"log\.txt"):
        faceage_jax.train(f"{FROZEN},seed={seed}", workdir=tmp_path, callback=callback)


def test_an_error_in_a_config_file_reaches_the_caller_unchanged(tmp_path):
    (tmp_path / "mine.py").write_text("open(__file__ + '.missing')")
    with pytest.raises(FileNotFoundError):
        faceage_jax.train(tmp_path / "mine.py", workdir=tmp_path / "run")


@pytest.fixture
def sigint():
    """Sets Python's own handler, even where the tests run in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(("pressed_at", "saved"), [(3, 4), (28, 28)])
def test_ctrl_c_saves_a_checkpoint_and_the_run_resumes_from_it(sigint, tmp_path, pressed_at, saved):
    def press(step, _):
        if step == pressed_at:
            signal.raise_signal(signal.SIGINT)

    settings = {"workdir": tmp_path, "overrides": {"runtime.log_steps": 1, "cross_fit": 0}}
    with pytest.raises(KeyboardInterrupt):
        faceage_jax.train(FROZEN, callback=press, **settings)
    assert os.listdir(tmp_path / "checkpoints") == [str(saved)]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert faceage_jax.train(FROZEN, **settings).metrics["resumed_from_step"] == saved


def test_a_sigint_handler_of_the_callers_own_stays_in_charge(sigint, tmp_path):
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    run = faceage_jax.train(
        FROZEN, workdir=tmp_path, overrides={"cross_fit": 0}, callback=lambda *_: signal.raise_signal(signal.SIGINT)
    )
    assert heard
    assert "test" in run.metrics


def test_overlapping_calls_leave_logging_as_it_was(monkeypatch):
    def settings():
        return [logging.getLogger(name).level for name in ("absl", "asyncio", "gcsfs")], logging.root.handlers[:]

    monkeypatch.setattr(logging.root, "handlers", [])
    before, first = settings(), contextlib.ExitStack()
    first.enter_context(library_call())
    during = settings()
    with library_call():
        first.close()  # The call that started first also ends first, as it may in another thread.
        assert settings() == during != before
    assert settings() == before


def test_importing_a_module_hides_no_public_name():
    before = {name: getattr(faceage_jax, name) for name in faceage_jax.__all__}
    for module in pkgutil.iter_modules(faceage_jax.__path__):
        if module.name != "__main__":
            importlib.import_module(f"faceage_jax.{module.name}")
    assert {name: getattr(faceage_jax, name) for name in faceage_jax.__all__} == before
