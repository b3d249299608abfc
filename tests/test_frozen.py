"""Frozen blocks, their cache, and models that name their base."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from support import normal, parts_of, predictions_of, write_photo_table

import faceage_jax
from faceage_jax import AgeEstimator, UserError
from faceage_jax.inference import frozen
from faceage_jax.io import hub
from faceage_jax.models import precision, registry
from faceage_jax.models.backbones.siglip import SiglipSpec
from faceage_jax.models.heads.softmax import SoftmaxSpec
from faceage_jax.models.interface import Compute
from faceage_jax.models.layers.basic import bfloat16_product
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import expected_shapes, frozen_names, model_with, part_of
from faceage_jax.runtime import xla
from faceage_jax.stored import feature_cache

SMALL = "siglip:dataset=few,size=nano,res=32,head=softmax,epochs=2,batch=16"


def random_arrays(architecture):
    shapes = expected_shapes(architecture)
    return {
        name: normal(seed, *shape) / 9 + name.endswith((".var", ".scale"))
        for seed, (name, shape) in enumerate(shapes.items())
    }


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    faceage_jax.prepare("csv", write_photo_table(folder, people=20, name="few"), align="none")
    return folder


@pytest.fixture
def train(few, faceage, tmp_path, monkeypatch):
    """Returns how many pictures went through the frozen part."""
    monkeypatch.setenv("FACEAGE_FEATURE_CACHE", str(tmp_path / "cache"))

    def run(name, choices="", *flags):
        kept, keep = [], feature_cache.FeatureCache.put
        with monkeypatch.context() as patch:
            patch.setattr(feature_cache.FeatureCache, "put", lambda *arguments: kept.append(keep(*arguments)))
            status, _, err = faceage(
                "train", f"--config={SMALL},{choices}", "--config.cross_fit=0", *flags, f"--workdir={tmp_path / name}"
            )
        assert status == 0, err
        return len(kept)

    return run


@pytest.mark.parametrize(
    ("backbone", "blocks"), [("abc_swin", 2), ("abc_swin", 4), ("resnext", 1), ("siglip", 0), ("siglip", 1)]
)
def test_the_frozen_part_and_the_rest_are_the_whole_model(backbone, blocks):
    architecture = Architecture(registry.specs("backbone")[backbone]("nano"), SoftmaxSpec(), 32, train_blocks=blocks)
    arrays, fixed = random_arrays(architecture), frozen_names(architecture)

    @jax.jit
    def both(arrays, images):
        first = model_with(architecture, Compute(), {name: arrays[name] for name in fixed})
        rest = model_with(architecture, Compute(), {name: arrays[name] for name in arrays.keys() - fixed})
        return rest(first.frozen_part(images))[0], model_with(architecture, Compute(), arrays)(images)[0]

    np.testing.assert_allclose(
        *both(arrays, np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)), atol=1e-5
    )
    assert sum(name.endswith(("qkv.kernel", "conv2.kernel")) for name in arrays.keys() - fixed) == blocks


def test_a_cached_and_an_uncached_run_agree_with_predict(train, few, tmp_path):
    assert train("first") == 60
    assert train("cached") == 0
    assert train("uncached", "", "--config.runtime.feature_cache=") == 60
    rows = predictions_of(tmp_path / "first")
    assert rows == predictions_of(tmp_path / "cached") == predictions_of(tmp_path / "uncached")
    results = AgeEstimator.load(tmp_path / "first").predict_many([few / row["path"] for row in rows])
    assert [faces[0].age for _, faces, _ in results] == pytest.approx(
        [float(row["predicted_age"]) for row in rows], abs=0.1
    )


def test_heads_seeds_and_data_sets_share_the_cache_and_nothing_stale_is_used(train, few, tmp_path):
    train("source")
    start = f"init={tmp_path}/source,protocol=all"
    assert train("head", f"{start},seed=1,head=ordinal") == 0
    assert train("views", start, "--config.views=3") == 2 * list(parts_of(tmp_path / "views").values()).count("train")
    faceage_jax.prepare("csv", write_photo_table(few, people=22, name="more"), align="none")
    assert train("more", f"{start},dataset=more") == 6
    assert train("other weights", "seed=1") == 60


def test_damage_a_full_disk_and_a_small_memory_cost_only_time(train, tmp_path, monkeypatch):
    train("first")
    cut, flipped, *_ = sorted(tmp_path.glob("cache/*/??/*"))
    cut.write_bytes(cut.read_bytes()[:9])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"x")
    assert train("damaged") == 2
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(feature_cache, "_LEAVE_FREE", 1 << 60)
    monkeypatch.setattr(frozen, "_MEMORY", 10_000)
    assert train("full") > 60
    ages = [
        [float(row["predicted_age"]) for row in predictions_of(tmp_path / run)] for run in ("first", "damaged", "full")
    ]
    np.testing.assert_allclose(ages[1:], [ages[0]] * 2, atol=1e-3)


def test_the_cache_is_listed_and_cleared_and_nothing_else_is(train, faceage, tmp_path):
    train("run")
    (mine := tmp_path / "cache/notes/about.txt").parent.mkdir()
    mine.touch()
    assert "60 pictures" in faceage("cache")[1]
    assert faceage("cache", "--clear")[0] == 0
    assert list((tmp_path / "cache").iterdir()) == [mine.parent]


def test_a_model_stores_its_trained_weights_and_names_its_base(train, few, tmp_path, monkeypatch):
    base = part_of(random_arrays(Architecture(SiglipSpec("nano"), SoftmaxSpec(), 32)), "backbone")
    safetensors.numpy.save_file(base, file := tmp_path / "base.safetensors")
    monkeypatch.setattr(SiglipSpec, "published", lambda _: hub.Published("maker/tower", hub.sha256_of(file)))
    monkeypatch.setattr(SiglipSpec, "convert", faceage_jax.BackboneSpec.convert)
    train("run", f"init={file},train_blocks=1")
    stored = safetensors.numpy.load_file(tmp_path / "run/model/model.safetensors")
    assert {name[:13] for name in stored} == {"head.logits.b", "head.logits.k", "backbone.bloc", "backbone.pool"}
    assert not any(".blocks.0." in name for name in stored)
    assert json.loads((tmp_path / "run/model/model.json").read_text())["base"]["repo"] == "maker/tower"

    def offline(*_, **__):
        raise FileNotFoundError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(UserError, match=r"maker/tower/resolve/main/model.safetensors, and set FACEAGE_WEIGHTS"):
        AgeEstimator.load(tmp_path / "run")
    monkeypatch.setenv("FACEAGE_WEIGHTS", str(tmp_path / "run/model/model.safetensors"))
    with pytest.raises(UserError, match="another SHA-256"):
        AgeEstimator.load(tmp_path / "run")
    monkeypatch.setenv("FACEAGE_WEIGHTS", str(file))
    row = predictions_of(tmp_path / "run")[0]
    (face,) = AgeEstimator.load(tmp_path / "run").predict(few / row["path"])
    assert face.age == pytest.approx(float(row["predicted_age"]), abs=0.1)
    # Blocks that a parent trained are stored, although its child leaves them frozen.
    train("child", f"init={tmp_path}/run")
    assert safetensors.numpy.load_file(tmp_path / "child/model/model.safetensors").keys() == stored.keys()


def test_cross_fitting_trains_on_everyone_and_calibrates_on_models_that_lacked_them(few, tmp_path, monkeypatch):
    from faceage_jax.training import loop

    trained, fit = [], loop.fit
    monkeypatch.setattr(
        loop, "fit", lambda job, *rest: (trained.append(set(job.people[job.train])), fit(job, *rest))[1]
    )
    test = faceage_jax.train(SMALL, workdir=tmp_path).metrics["test"]
    assert set(parts_of(tmp_path).values()) == {"train", "test"}
    assert test["calibrated"]
    assert test["calibration_people"] == [16, 16]
    everyone, *parts = trained
    assert sorted(person for part in parts for person in everyone - part) == sorted(everyone)


@pytest.mark.parametrize(
    ("choices", "message"),
    [("train_blocks=3", "from 0 to 2"), ("train_blocks=some", "or to all"), ("res=36", "multiple of 16")],
)
def test_bad_options_are_refused(few, faceage, tmp_path, choices, message):
    status, _, err = faceage("train", f"--config={SMALL},{choices}", f"--workdir={tmp_path}/run")
    assert status == 2, err
    assert message in err


PRODUCTS = pytest.mark.parametrize(("rows", "inputs", "outputs"), [(64, 300, 72), (300, 72, 64), (300, 64, 72)])


@PRODUCTS
def test_mixed_products_round_their_inputs_and_nothing_else_in_both_passes(rows, inputs, outputs):
    x, kernel, pull = normal(0, rows, inputs), normal(1, inputs, outputs), normal(2, rows, outputs)
    exact_x, exact_kernel, exact_pull = (array.astype(jax.numpy.bfloat16).astype(float) for array in (x, kernel, pull))
    y, back = jax.vjp(bfloat16_product, x, kernel)
    for got, expected in zip(
        (y, *back(pull)), (exact_x @ exact_kernel, exact_pull @ exact_kernel.T, exact_x.T @ exact_pull), strict=True
    ):
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, expected, atol=1e-4)


@PRODUCTS
@pytest.mark.skipif(not precision.served().bfloat16_products, reason="needs a CPU that multiplies bfloat16")
def test_the_compiler_widens_no_factor_of_a_mixed_product(rows, inputs, outputs):
    def both_passes(x, kernel, pull):
        y, back = jax.vjp(bfloat16_product, x, kernel)
        return y, back(pull)

    arrays = normal(0, rows, inputs), normal(1, inputs, outputs), normal(2, rows, outputs)
    program = jax.jit(both_passes, compiler_options=xla.compiler_options("cpu")).lower(*arrays).compile().as_text()
    types = dict(re.findall(r"(%\S+) = (\w+)\[", program))
    factors = re.findall(r" dot\((%\S+), (%\S+)\)", program)
    assert [types[factor] for pair in factors for factor in pair] == ["bf16"] * 6


@pytest.mark.parametrize(("backbone", "size"), [("abc_swin", "tiny"), ("resnext", "base"), ("siglip", "base")])
def test_mixed_precision_reaches_every_backbone(backbone, size):
    architecture = Architecture(registry.specs("backbone")[backbone](size), SoftmaxSpec(), 32)
    arrays = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in expected_shapes(architecture).items()}
    forward = jax.jit(
        lambda arrays, images: model_with(architecture, Compute(bfloat16_products=True), arrays)(images)[0]
    )
    products = [
        line
        for line in forward.lower(arrays, np.zeros((1, 32, 32, 3), "B")).as_text().splitlines()
        if "dot_general" in line
    ]
    assert sum("bf16" in line for line in products) >= 20
    assert all(line.endswith("xf32>") for line in products)
