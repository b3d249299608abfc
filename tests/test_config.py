import dataclasses
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from faceage_jax.config import load_config
from faceage_jax.training.optimizer import OptimizerSpec


def test_defaults_follow_the_data_set():
    demo, real = load_config("abc_swin"), load_config("abc_swin:dataset=fgnet")
    assert (demo.size, demo.init, demo.recipe) == ("nano", "random", "tuned")
    assert (real.size, real.init, real.res) == ("base", "imagenet", 224)


def test_a_file_a_name_and_a_flag_give_the_same_config():
    file = Path(__file__).parent.parent / "configs/ca_xtree.py"
    by_colon = load_config(f"{file}:dataset=x,batch=128")
    assert by_colon == load_config("ca_xtree", {"dataset": "x", "batch": "128"})
    assert by_colon.optimizer.learning_rate == 2 * load_config("ca_xtree:dataset=x,batch=32").optimizer.learning_rate


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config=abc_swin:epoch=3"], "Valid keys there: augment, batch, dataset, epochs"),
        (["--config=abc_swin:epochs=0"], "1 or more"),
        (["--config=abc_swin:size=huge"], "nano, tiny, base"),
        (["--config=ca_xtree:size=tiny"], "nano, base"),
        (["--config=abc_swin:res=113"], "multiple of 4"),
        (["--config=abc_swin:batch=33"], "batch=32 or batch=34"),
        (["--config=abc_swin:dataset=nope"], "faceage prepare"),
        (["--config=abc_swin:init=imagenet"], "no ImageNet weights"),
        (["--config=abc_swin:init=/no/such.safetensors"], "does not exist"),
        (["--config=swin.py"], "abc_swin or ca_xtree"),
        (["--config=abc_swin", "--config.optimizer.lr=1"], "optimizer.learning_rate"),
        (["--config=abc_swin", "--config.optimizer.learning_rate=nan"], "a number"),
        (["--config=abc_swin", "--config.model.flip_average=maybe"], "true or false"),
        (["--config=abc_swin", "--config.model.max_age=60"], "outside the model's ages 0-60"),
        (["--config=abc_swin", "--config.face_zoom=0.5"], "from 1 to 2"),
        (["--config=abc_swin", "--config.optimizer.stage_decay=2"], "1 at most"),
        (["--config=ca_xtree", "--config.model.resnext.cardinality=12"], "does not divide"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(faceage, tmp_path, flags, message):
    status, out, err = faceage("train", *flags, f"--workdir={tmp_path}/run")
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_missing_imagenet_weights_stop_the_run_and_say_how_to_go_on(faceage, monkeypatch):
    def offline(*_):
        raise FileNotFoundError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    status, _, err = faceage("train", "--config=abc_swin:size=base")
    assert (status, "init=PATH" in err, "init=random" in err) == (2, True, True)


def test_help_imports_nothing_heavy():
    check = "import sys, faceage_jax.cli as c; c.build_parser(); assert not {'jax', 'numpy'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def optimizer(config):
    return OptimizerSpec(**load_config(config).optimizer)


def test_schedules():
    paper, tuned = optimizer("abc_swin:recipe=paper"), optimizer("abc_swin:dataset=x,batch=32")
    np.testing.assert_allclose(
        [paper.rate(e / 800) for e in (0, 499, 501, 649, 651)], [1e-4, 1e-4, 1e-5, 1e-5, 1e-6], 1e-5
    )
    np.testing.assert_allclose(
        [tuned.rate(share) for share in (0.05, 0.1, 0.325, 1)], [1e-4, 2e-4, 1.5e-4, 0], atol=1e-9
    )
    cosine = dataclasses.replace(tuned, schedule="cosine")
    assert cosine.rate(0.325) == pytest.approx(1e-4 * (1 + 0.5**0.5))


@pytest.mark.parametrize(
    ("config", "rates"),
    [("ca_xtree:recipe=paper", [0.5, 0.25, 0.125, 0.01]), ("ca_xtree", [2e-3] * 4)],
)
def test_only_the_plateau_schedule_halves_the_rate(config, rates):
    spec, seen = optimizer(config), []
    state = spec.plateau().init(np.zeros(()))
    update = jax.jit(lambda state: spec.plateau().update((), state, value=5.0)[1])
    for _ in range(100):
        state = update(state)
        seen.append(spec.learning_rate * float(state.scale))
    np.testing.assert_allclose([seen[9], seen[10], seen[20], seen[-1]], rates, 1e-5)


def test_each_stage_learns_at_a_share_of_the_next_ones_rate():
    spec = dataclasses.replace(optimizer("abc_swin:recipe=paper"), stage_decay=0.5, head_rate_scale=3, weight_decay=0)
    expected = {
        "backbone.embedding.proj.kernel": 1 / 8,
        "backbone.conv1.kernel": 1 / 8,
        "backbone.stages.0.2.conv1.kernel": 1 / 4,
        "backbone.trunk.stages.1.blocks.0.fc1.bias": 1 / 2,
        "backbone.stages.2.0.bn1.scale": 1,
        "backbone.branch.proj.kernel": 1,
        "head.fc1.kernel": 3,
    }
    ones, descend = dict.fromkeys(expected, np.float32(1)), spec.transformation()
    assert {name: -float(step) for name, step in descend.update(ones, descend.init(ones), ones)[0].items()} == expected
