"""benchmarks/accelerator.py at toy sizes, on the CPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def run(*flags, **environment):
    """The status, and what was said of each subject."""
    command = [sys.executable, BENCHMARKS / "accelerator.py", "--small", *flags]
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)
    return done.returncode, dict(re.findall(r"^\[ *\d+ s\] (.*?): (.*)$", done.stdout, re.MULTILINE))


@pytest.mark.long
def test_without_the_trainers_packages_the_demo_says_why_and_the_rest_runs(tmp_path):
    for package in ("array_record", "cv2", "grain", "ml_collections", "msgspec", "tensorflow_datasets"):
        (tmp_path / f"{package}.py").write_text(f"raise ModuleNotFoundError('No module named {package}')")
    status, said = run(PYTHONPATH=str(tmp_path), XLA_FLAGS="--xla_backend_optimization_level=0")
    assert status == 0, said
    assert said["demo"].startswith("not run, ModuleNotFoundError: No module named")
    checks = [
        f"{name} nano, {what}"
        for name in ("abc_swin", "resnext", "siglip")
        for what in ("gradients", "bfloat16 features", "served features")
    ]
    assert all(said[check].startswith("ok, ") for check in checks)
    assert re.match(r"trains on [\d,]+ images/s", said["resnext_nano"])
    assert said["resnext_nano's share"].endswith("% of the matrix rate")
    assert "needs a GPU" in said["resnext_nano beside timm"]
    assert said.pop("attention, 14 px, padded, cuDNN (never run before)").startswith("not run")
    raced = [text for subject, text in said.items() if subject.startswith(("attention", "convolution"))]
    assert len(raced) == 5
    assert max(float(re.fullmatch(r"[\d.]+ ms, (\S+) from the first", text)[1]) for text in raced) < 1e-4


def test_out_of_time_it_names_what_is_left():
    status, said = run("--parts=agreement,demo", "--minutes=0")
    assert status == 1
    assert "--parts=agreement,demo" in said["out of time"]


def test_flops_are_the_published_ones(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from our_backbones import forward_flops

    assert forward_flops("resnext50", 224) == pytest.approx(2 * 4.23e9, rel=0.03)  # torchvision counts multiply-adds.


@pytest.mark.long
def test_the_demo_resumes_in_bfloat16():
    status, said = run("--parts=demo")
    assert status == 0
    assert said["demo"].startswith("ok, resumed from step")
