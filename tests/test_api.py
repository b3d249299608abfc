import json
import subprocess
import sys

import pytest
from support import CA_XTREE, metrics_of, write_photo_table

import faceage_jax
from faceage_jax import UserError

# As in a notebook: inside a running event loop, and more than once.
SCRIPT = """
import asyncio, json, logging, signal, sys
import faceage_jax

def settings():
    loggers = [logging.root, logging.getLogger("faceage_jax")]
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
    command = [sys.executable, "-c", SCRIPT, f"{CA_XTREE},dataset=mine,size=nano"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    runs = dict(json.loads(done.stdout))
    assert runs == {str(workdir): metrics_of(workdir)["test"]["mae"] for workdir in (tmp_path / "runs").iterdir()}
    assert len(set(runs.values())) == 2


def test_a_callback_gets_each_folds_scalars(tmp_path):
    calls = []
    run = faceage_jax.evaluate(
        f"{CA_XTREE},protocol=kfold",
        overrides={"epochs": 1},
        folds=[1, 3],
        workdir=tmp_path,
        callback=lambda step, scalars: calls.append((step, scalars)),
    )
    assert run.metrics == metrics_of(run.workdir)
    assert [(step, scalars["fold"]) for step, scalars in calls if "train/loss" in scalars] == [
        (10, 1),
        (20, 1),
        (10, 3),
        (20, 3),
    ]
    assert [scalars["epoch/validation_error"] for _, scalars in calls if "epoch/loss" in scalars] == [
        fold["history"][0]["validation_error"] for fold in run.metrics["folds"]
    ]


def test_mistakes_raise_user_errors(tmp_path):
    (tmp_path / "file").touch()
    for call, message in [
        (lambda: faceage_jax.train(CA_XTREE, workdir=tmp_path / "file/run"), "Check the path"),
        (lambda: faceage_jax.train(CA_XTREE, overrides={"epoch": 1}), "Valid keys"),
        (lambda: faceage_jax.evaluate(), "Give a config"),
        (lambda: faceage_jax.evaluate(model="runs/a"), "needs --dataset"),
        (lambda: faceage_jax.evaluate(CA_XTREE, folds=[7]), "no fold 7"),
        (lambda: faceage_jax.prepare("csv", tmp_path / "gone.csv"), "gone.csv"),
    ]:
        with pytest.raises(UserError, match=message):
            call()
