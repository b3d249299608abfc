"""Compiles training, scoring and the forest's update for accelerators that are not here.

The GPU tests need JAX's CUDA plugin but no GPU: run them with `make test-gpu-compile`. A crash of the compiler ends
pytest itself. For TPUs, their forms of the layers are compiled for virtual CPU devices.
"""

import functools
import importlib.util
import json
import math

import jax
import numpy as np
import pytest

from faceage_jax.ages import AgeScale
from faceage_jax.distributed import gpus, hlo, mesh
from faceage_jax.experiments.setup.load_config import load_config
from faceage_jax.experiments.setup.plan import steps_of
from faceage_jax.inference.batched import compiled_predict
from faceage_jax.models import registry, target
from faceage_jax.models.interface import Compute
from faceage_jax.models.weights import blank_model, frozen_names, model_with, weights_of
from faceage_jax.runtime import xla
from faceage_jax.training.step import Compiled

needs_plugin = pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs the extra cuda")
long = pytest.mark.long

PER_DEVICE = 17  # No size of a model has this factor, so it marks the arrays that grow with the batch.
BACKBONES = ["abc_swin", "ca_xtree", "siglip:train_blocks=all"]


def like(sharding, tree):
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def programs(steps, devices, distilled=False):
    """Each compiled program of a run, with the number of values that it may send for an image."""
    architecture, functions = steps.architecture, Compiled(steps, devices)
    model, batch = blank_model(architecture), PER_DEVICE * steps.accumulate * devices.size
    everywhere, by_batch = (functools.partial(like, own(devices)) for own in (mesh.replicated, mesh.by_batch))
    arrays = weights_of(model).merged()
    inputs = by_batch(jax.ShapeDtypeStruct((batch, architecture.res, architecture.res, 3), np.uint8))
    if architecture.train_blocks is not None:
        frozen = mesh.jit(
            lambda own, x: model_with(architecture, Compute(), own).frozen_part(x), devices, (False, True)
        )
        features = frozen.eval_shape(everywhere(arrays), inputs)
        yield "frozen", frozen.lower(everywhere(arrays), inputs).compile(), features.size // batch
        inputs, arrays = by_batch(features), {name: arrays[name] for name in arrays.keys() - frozen_names(architecture)}
    yield "train", functions.prepare(batch, np.zeros(inputs.shape[1:], inputs.dtype), distilled), 0

    result = max(model.backbone.width, len(architecture.scale))  # Every host gets each embedding and distribution.
    yield (
        "score",
        compiled_predict(architecture, Compute(), devices).lower(everywhere(arrays), inputs).compile(),
        result,
    )
    state = everywhere(functions.blank_state)
    if state.recent:  # Before each update of the forest, the feature vectors of the last steps are gathered.
        rows = len(state.recent.filled)
        newest = by_batch(jax.tree.map(lambda x: np.zeros((batch, *x.shape[1:]), x.dtype), state.recent))
        yield "remember", functions.remember.lower(state.recent, newest).compile(), result * (1 + rows / batch)
        yield "forest update", functions.refit_on_recent.lower(state.weights, state.recent).compile(), 0


def check(config, devices, distilled=False, **overrides):
    steps = steps_of(load_config(config, overrides), AgeScale(), "gpu")
    for name, program, allowed in programs(steps, devices, distilled):
        collectives = [kernel for kernel in hlo.kernels(program.as_text()) if kernel.is_collective]
        assert bool(collectives) == (devices.size > 1 and name != "forest update"), name
        most = allowed * PER_DEVICE * steps.accumulate * devices.size
        too_large = [
            (kernel.name, buffer.elements)
            for kernel in collectives
            for buffer in kernel.payload
            if buffer.elements > most and grows_with_the_batch(kernel, buffer, steps)
        ]
        assert not too_large, f"{name} sends activations between devices"


def grows_with_the_batch(kernel, buffer, steps):
    """XLA may join several gradients into one array, whose size can have any factor. It is no larger than all."""
    parameters = sum(math.prod(leaf.shape) for leaf in weights_of(blank_model(steps.architecture)).params.values())
    return kernel.opcode != "all-reduce" or (buffer.elements % PER_DEVICE == 0 or buffer.elements > parameters)


@needs_plugin
@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("config", BACKBONES)
def test_h100(config, devices):
    check(config, gpus.GPUS["h100"].mesh(devices))


@needs_plugin
def test_ca_xtree_also_compiles_with_xlas_default_options(monkeypatch):
    """As it must in a user's own `jax.jit`. A strided slice before the shortcut's product aborts the compiler."""
    monkeypatch.setattr(xla, "compiler_options", lambda _: {})
    check("ca_xtree:res=224", gpus.GPUS["h100"].mesh(1))


@needs_plugin
def test_plan_for_eight_h100s(faceage):
    status, out, err = faceage("plan", "--config=ca_xtree:batch=136", "--device=h100", "--devices=8", "--format=json")
    assert status == 0, err
    plan = json.loads(out)
    assert plan["fits"]
    assert list(plan["collectives"]) == ["all-reduce"]
    assert plan["least_seconds"] == pytest.approx(plan["steps"] * plan["memory_traffic_bytes"] / 3.352e12)


@pytest.mark.parametrize("config", ["ca_xtree", *(pytest.param(other, marks=long) for other in BACKBONES[::2])])
def test_the_forms_for_tpus_send_no_activations(config, monkeypatch):
    monkeypatch.setattr(target, "platform_of", lambda _: "tpu")
    check(config, mesh.over(jax.devices()[::-1]), res=32)  # No other test compiles for this order of the devices.


@long
@needs_plugin
@pytest.mark.parametrize("config", ["abc_swin:size=tiny", "ca_xtree:size=base", "siglip:size=base,train_blocks=all"])
def test_the_papers_sizes(config):
    check(config, gpus.GPUS["h100"].mesh(8))


@long
@needs_plugin
def test_abc_swin_base_moves_at_most_85_gb():
    steps = steps_of(load_config("abc_swin:size=base"), AgeScale(), "gpu")
    program = Compiled(steps, gpus.GPUS["h100"].mesh(8)).prepare(512, np.zeros((224, 224, 3), np.uint8))
    kernels = hlo.kernels(program.as_text())
    assert sum(kernel.traffic_bytes for kernel in kernels) <= 85e9
    assert {kernel.opcode for kernel in kernels if kernel.is_collective} == {"all-reduce"}


@long
@needs_plugin
@pytest.mark.parametrize("head", [name for name, spec in registry.specs("head").items() if registry.is_ours(spec)])
def test_every_head_with_a_teacher(head):
    check(f"siglip:head={head},size=base,res=32", gpus.GPUS["h100"].mesh(8), distilled=True)


@long
@needs_plugin
@pytest.mark.parametrize("config", BACKBONES)
@pytest.mark.parametrize(
    "overrides", [{"runtime": {"remat": True, "accumulate": 2}}, {"train_blocks": 1}, {"runtime.dtype": "float32"}]
)
def test_other_settings(config, overrides):
    check(config, gpus.GPUS["h100"].mesh(8), **overrides)


@long
@needs_plugin
@pytest.mark.parametrize("config", BACKBONES[:2])
@pytest.mark.parametrize(("gpu", "devices"), [("a100", 8), ("l4", 1), ("h100", 64)])
def test_other_devices(config, gpu, devices):
    check(config, gpus.GPUS[gpu].mesh(devices))
