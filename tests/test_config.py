import dataclasses
import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import faceage_jax
from faceage_jax import UserError, cli
from faceage_jax.ages import AgeScale
from faceage_jax.experiments.setup.load_config import load_config
from faceage_jax.experiments.setup.plan import steps_of
from faceage_jax.models.backbones import siglip
from faceage_jax.models.weights import expected_shapes, roles
from faceage_jax.stored import model_info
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
        (["--config=abc_swin:epoch=3"], "Valid keys there: also, augment, batch, cross_fit, dataset, epochs"),
        (["--config=abc_swin", "--config.views=3"], "needs frozen blocks"),
        (["--config=abc_swin", "--config.teacher_weight=0.2"], "needs a teacher"),
        (["--config=abc_swin", "--config.model.forest.trees=3"], "needs a model with the part 'forest'"),
        (["--config=abc_swin", "--config.optimizer.plateau_patience=3"], "needs optimizer.schedule=plateau"),
        (["--config=siglip:head=prior"], "init=builtin"),
        (["--config=abc_swin:machine_batch=8"], "no key 'machine_batch'"),
        (["--config=abc_swin:epochs=0"], "1 or more"),
        (["--config=abc_swin:size=huge"], "nano, tiny, base"),
        (["--config=ca_xtree:size=tiny"], "nano, base"),
        (["--config=abc_swin:res=113"], "multiple of 4"),
        (["--config=abc_swin:batch=33"], "batch=32 or batch=34"),
        (["--config=abc_swin:dataset=nope"], "faceage prepare"),
        (["--config=abc_swin:init=imagenet"], "no ImageNet weights"),
        (["--config=abc_swin:init=/no/such.safetensors"], "does not exist"),
        (["--config=swin.py"], "abc_swin, ca_xtree, siglip"),
        (["--config=abc_swin", "--config.optimizer.lr=1"], "optimizer.learning_rate"),
        (["--config=abc_swin", "--config.optimizer.learning_rate=nan"], "a number"),
        (["--config=abc_swin", "--config.model.flip_average=maybe"], "true or false"),
        (["--config=abc_swin", "--config.model.softmax.l1_weight=-1"], "0 or more"),
        (["--config=abc_swin", "--config.model=1"], "model.backbone"),
        (["--config=abc_swin:head=tree"], "mean_variance, ordinal"),
        (["--config=abc_swin", "--config.validation_share=0.9"], "from 0 to 0.5"),
        (["--config=ca_xtree:recipe=paper", "--config.validation_share=0"], "needs validation photos"),
        (["--config=abc_swin", "--config.model.max_age=60"], "outside the model's ages 0-60"),
        (["--config=abc_swin", "--config.face_zoom=0.5"], "from 1 to 2"),
        (["--config=abc_swin", "--config.optimizer.stage_decay=2"], "1 at most"),
        (["--config=ca_xtree", "--config.model.resnext.cardinality=12"], "does not divide"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(faceage, tmp_path, flags, message):
    status, out, err = faceage("train", *flags, f"--workdir={tmp_path}/run")
    assert status == 2, err
    assert out == ""
    assert message in err.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_missing_imagenet_weights_stop_the_run_and_say_how_to_go_on(faceage, monkeypatch):
    def offline(*_, **__):
        raise FileNotFoundError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    status, _, err = faceage("train", "--config=abc_swin:size=base")
    assert status == 2, err
    assert "init=PATH" in err
    assert "init=random" in err


def test_help_imports_nothing_heavy():
    check = "import sys, faceage_jax.cli as c; c.flags.build_parser(); assert not {'jax', 'numpy'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_version(capsys):
    with pytest.raises(SystemExit):
        cli.run(["--version"])
    assert capsys.readouterr().out == f"faceage-jax {importlib.metadata.version('faceage-jax')}\n"


def test_typed_overrides_are_checked_like_flags():
    typed = load_config("abc_swin", {"epochs": 3, "model.median": False, "optimizer": {"learning_rate": 1}})
    assert typed == load_config("abc_swin:epochs=3", {"model.median": "false", "optimizer.learning_rate": "1.0"})
    assert load_config("abc_swin", {"validation_share": None}) == load_config("abc_swin")
    for overrides in ({"epochs": 2.5}, {"model.forest.trees": True}, {"face_zoom": None}):
        with pytest.raises(UserError, match=next(iter(overrides))):
            load_config("abc_swin", overrides)


def test_the_tuned_recipe_is_the_one_in_the_manual():
    def in_use(config):
        return {name: value for name, value in config.augment.items() if value}

    for name in ("abc_swin", "ca_xtree"):
        config = load_config(f"{name}:dataset=x,res=112")
        mild = {"rotate": 5, "zoom": 0.05, "light": 0.2, "grey": 0.1}
        assert in_use(config) == mild | {"low_res": 0.15, "blur": 0.15, "jpeg": 0.15, "dark": 0.1}
        assert in_use(load_config(name)) == in_use(load_config("siglip")) == mild
        assert in_use(load_config("siglip:dataset=x")) == mild | {"numbers": 0.6, "colour_cast": 0.3, "resave": 0.5}
        assert (config.face_zoom, config.model.flip_average, config.model.median) == (1.3, False, True)
        assert not any(load_config(f"{name}:recipe=paper").augment.values())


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


def first_updates(config, gradient, **overrides):
    """What a step at rate 1 takes from each parameter of value 1."""
    steps = steps_of(load_config(config, overrides), AgeScale())
    shapes, parts = expected_shapes(steps.architecture), roles(steps.architecture)
    ones, descend = dict.fromkeys(parts, np.float32(1)), steps.optimizer.transformation(parts)
    updates = jax.jit(lambda: descend.update(dict.fromkeys(parts, np.float32(gradient)), descend.init(ones), ones)[0])()
    return {name: -float(step) for name, step in updates.items()}, shapes


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            "abc_swin",
            {
                "backbone.embedding.proj.kernel": 1 / 4,
                "backbone.trunk.stages.0.blocks.1.fc1.bias": 1 / 2,
                "backbone.trunk.stages.1.merge.norm.scale": 1,
                "backbone.branch.proj.kernel": 1,
                "head.logits.kernel": 3,
            },
        ),
        (
            "ca_xtree",
            {"backbone.bn1.bias": 1 / 8, "backbone.stages.0.0.conv1.kernel": 1 / 4, "backbone.stages.2.0.bn1.scale": 1},
        ),
    ],
)
def test_each_stage_learns_at_a_share_of_the_next_ones_rate(config, expected):
    optimizer = {"stage_decay": 0.5, "head_rate_scale": 3, "weight_decay": 0}
    updates, _ = first_updates(f"{config}:recipe=paper", 1.0, optimizer=optimizer)
    assert {name: updates[name] for name in expected} == expected


@pytest.mark.parametrize("config", ["abc_swin", "ca_xtree"])
def test_weight_decay_takes_the_kernels_and_spares_norms_biases_and_positions(config):
    updates, shapes = first_updates(config, 0.0, optimizer={"head_rate_scale": 1})
    kernels = {name for name in updates if name.endswith(".kernel") and len(shapes[name]) > 1}
    assert updates == pytest.approx({name: 0.05 * (name in kernels) for name in updates})


@pytest.mark.parametrize(("choices", "views"), [("", 2), (",train_blocks=2", 2), (",train_blocks=all", 1)])
def test_a_frozen_siglip_also_trains_on_an_augmented_view(choices, views):
    assert load_config(f"siglip:dataset=x{choices}").views == views


@pytest.mark.parametrize(("name", "backbone"), [("abc_swin", "abc_swin"), ("ca_xtree", "resnext"), ("siglip",) * 2])
def test_a_model_in_init_brings_its_size_and_resolution(name, backbone, tmp_path):
    record = model_info.load("builtin").record | {"familiar": None}
    record["architecture"] |= {"backbone": {"name": backbone, "size": "nano"}, "res": 48}
    (tmp_path / "model.json").write_text(json.dumps(record))
    named = f"{name}:dataset=x,init={tmp_path}"
    assert [load_config(named)[key] for key in ("size", "res")] == ["nano", 48]
    assert [load_config(f"{named},size=base,res=96")[key] for key in ("size", "res")] == ["base", 96]
    assert "size" not in load_config(named).set_by_user


@pytest.mark.parametrize(
    ("choices", "expected"),
    [
        ("", ("builtin", "v2_base", 224, "prior")),
        ("init=large", ("large", "v2_large", 256, "prior")),
        ("size=v2_large", ("large", "v2_large", 256, "prior")),
        ("size=v2_large,init=pretrained", ("pretrained", "v2_large", 256, "softmax")),
        ("size=base", ("pretrained", "base", 224, "softmax")),
        ("init=pretrained", ("pretrained", "base", 224, "softmax")),
    ],
)
def test_what_siglip_starts_from(choices, expected):
    config = load_config(f"siglip:dataset=x,{choices}")
    assert (config.init, config.size, config.res, config.model.head) == expected
    assert not config.model.prior.captions


def test_a_model_with_captions_passes_them_on():
    config = load_config(f"siglip:dataset=x,init={model_info.RETIRED / 'builtin-1'}")
    assert (config.size, config.model.head, config.model.prior.captions) == ("base", "prior", True)


def test_a_model_of_another_size_is_refused_even_if_its_arrays_have_the_same_shapes(monkeypatch, tmp_path):
    monkeypatch.setitem(siglip.SIZES, "twin", siglip.SIZES["nano"])
    first = faceage_jax.train("siglip:res=32,epochs=2", overrides={"cross_fit": 0}, workdir=tmp_path).workdir
    with pytest.raises(UserError, match="Use its config, size"):
        faceage_jax.plan(f"siglip:size=twin,res=32,head=softmax,init={first}")
