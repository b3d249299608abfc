"""`faceage plan` for this machine. test_gpu_compile.py covers described GPUs."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import pytest
from support import CA_XTREE

from faceage_jax import api
from faceage_jax.distributed import hlo, mesh
from faceage_jax.experiments.setup import dry_run
from faceage_jax.experiments.setup.machine import Machine

FROZEN = "siglip:res=32,epochs=2"


def test_the_plan_is_that_of_the_real_run_and_nothing_is_written(faceage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = faceage("plan", f"--config={FROZEN}", "--format=json")
    assert status == 0, err
    assert not list(tmp_path.iterdir())
    plan, run = json.loads(out), api.train(FROZEN)
    (fold,) = run.metrics["folds"]
    assert plan["fits"]
    assert plan["batch"] == run.metrics["run"]["batch"]
    assert plan["steps"] == fold["history"][-1]["step"]
    assert plan["split"]["test"] == run.metrics["test"]["count"]
    parameters = (64 + 1) * 123  # Only the softmax head learns.
    assert plan["collective_bytes"] == pytest.approx(4 * parameters, rel=0.02)
    assert plan["memory_bytes"] > 3 * 4 * parameters  # The weights, and Adam's two moments.
    assert plan["flops"] == pytest.approx(2 * 2 * 32 * parameters, rel=0.6)  # Two products for 32 images a device.
    assert 0 < plan["least_seconds"] < plan["steps"] * plan["batch"] / run.metrics["speed"]["images_per_second"]
    assert "frozen blocks" in plan["notes"][0]
    assert "The run fits." in faceage("plan", f"--config={FROZEN}")[1]


@pytest.mark.parametrize(
    ("memory", "advice"),
    [
        (110, "--config.runtime.remat=true --config.runtime.accumulate=1"),
        (40, "--config.runtime.remat=true --config.runtime.accumulate=4"),
        (11, "even one image at a time"),
    ],
)
def test_a_run_that_does_not_fit_gets_settings_that_do(faceage, monkeypatch, memory, advice):
    def compile_step(plan, machine, steps=None):
        steps = steps or plan.steps
        scratch = (100 if steps.compute.remat else 400) // steps.accumulate
        return dry_run.CompiledStep(10 + scratch <= machine.memory_bytes, 10, scratch)

    small = dataclasses.replace(Machine.here(), memory_bytes=memory)
    monkeypatch.setattr(Machine, "here", lambda: small)
    monkeypatch.setattr(Machine, "flops_per_second", lambda *_: 1e9)
    monkeypatch.setattr(dry_run, "compile_step", compile_step)
    monkeypatch.setattr(dry_run, "count_flops", lambda *_: 1e9)
    assert advice in faceage("plan", f"--config={CA_XTREE}")[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--devices=8"], "--devices needs --device"),
        (["--device=v100"], "h100, a100, l4"),
        (["--device=h100", "--devices=0"], "from 1 to 1024"),
        (["--device=h100", "--devices=8", "--config.batch=12"], "batch=8 or batch=16"),
        (["--config.dataset=absent"], "faceage prepare"),
    ],
)
def test_a_mistake_gets_one_message(faceage, flags, message):
    status, out, err = faceage("plan", f"--config={CA_XTREE}", *flags)
    assert status == 2, err
    assert out == ""
    assert message in err.splitlines()[-1]


def test_traffic_and_collectives_match_a_hand_count():
    def three_times(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: jnp.sin(x) + x.sum(0, keepdims=True), x)

    x = mesh.shard(jnp.zeros((6, 1000)))
    kernels = hlo.kernels(jax.jit(three_times).lower(x).compile().as_text())
    (collective,) = [kernel for kernel in kernels if kernel.is_collective]
    assert (collective.opcode, collective.repeats, collective.payload) == ("all-reduce", 3, [(1000, 4000)])
    # In each round: the sum reads 3 rows and writes 1, the all-reduce moves 2, and the rest reads 4 and writes 3.
    assert sum(kernel.traffic_bytes for kernel in kernels if kernel.repeats == 3) == pytest.approx(3 * 13 * 4000, 0.01)
