"""Imported weights against timm. Needs the `bench` extra, and downloads two models from the Hub."""

import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from support import normal

from faceage_jax.data import demo
from faceage_jax.errors import UserError
from faceage_jax.experiments.setup.starting_point import StartingPoint
from faceage_jax.faces.align import model_input
from faceage_jax.io import hub
from faceage_jax.models import pretrained
from faceage_jax.models.backbones.abc_swin import AbcSwinSpec
from faceage_jax.models.backbones.resnext import ResNeXtSpec
from faceage_jax.models.heads.softmax import SoftmaxSpec
from faceage_jax.models.interface import BackboneSpec, Compute
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import expected_shapes, model_with, part_of, weights_of

timm = pytest.importorskip("timm")
torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")

SWIN_T, RESNEXT = "swin_tiny_patch4_window7_224", "resnext50_32x4d"


def imagenet(spec):
    return hub.download(spec.published().repo, "model.safetensors", remedy="")


def ours(spec, res, path):
    architecture = Architecture(spec, SoftmaxSpec(), res)
    fresh = {name: np.zeros(shape, np.float32) for name, shape in expected_shapes(architecture).items()}
    converted = pretrained.converted(spec, part_of(fresh, "backbone"), path, published=True)
    return model_with(
        architecture, Compute(), fresh | {f"backbone.{name}": converted[name] for name in converted}
    ).backbone


def peer(name, path, **options):
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": path}, **options).eval()


def faces(res):
    pixels = np.stack([model_input(demo.draw_face(age, age, age), res) for age in (5, 70)])
    images = np.float32((pixels / 255 - BackboneSpec.input_mean) / BackboneSpec.input_std)
    return images, torch.tensor(images).permute(0, 3, 1, 2)


def pooled(model, tensor):
    with torch.no_grad():
        return model.forward_head(model.forward_features(tensor), pre_logits=True).numpy()


def assert_stages_match(backbone, model, res):
    images, tensor = faces(res)

    @nnx.jit
    def stages(backbone, images):
        maps = [backbone.embedding(images)]
        for stage in backbone.trunk.stages:
            maps.append(stage(maps[-1], None))
        return maps, backbone(images, None).pooled

    maps, features = stages(backbone, images)
    expected = tensor
    for got, layer in zip(maps, [model.patch_embed, *model.layers], strict=True):
        with torch.no_grad():
            expected = layer(expected)
        # Between stages a few channels reach the hundreds, where 1e-4 is a few steps of float32.
        np.testing.assert_allclose(got, expected, atol=max(1e-4, 1e-5 * float(expected.abs().max())), rtol=0)
    np.testing.assert_allclose(features, pooled(model, tensor), atol=1e-4, rtol=0)


@pytest.mark.long
def test_plain_swin_t_stage_by_stage():
    spec = AbcSwinSpec("tiny", branch=False)
    assert_stages_match(ours(spec, 224, imagenet(spec)), peer(SWIN_T, imagenet(spec)), 224)


def test_swin_t_at_112_pads_and_shrinks_its_last_window_as_timm_does():
    spec = AbcSwinSpec("tiny", branch=False)
    model, stored = peer(SWIN_T, imagenet(spec), img_size=112), safetensors_torch.load_file(imagenet(spec))
    for index, block in enumerate(model.layers[3].blocks):  # timm resizes by another rule: take every other offset.
        table = stored[f"layers.3.blocks.{index}.attn.relative_position_bias_table"]
        block.attn.relative_position_bias_table.data = table.reshape(13, 13, -1)[::2, ::2].reshape(49, -1)
    assert_stages_match(ours(spec, 112, imagenet(spec)), model, 112)


@pytest.mark.long
def test_swin_b_mapping_on_random_weights(tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("swin_base_patch4_window7_224").eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Or all norms and biases would be alike.
            parameter.data += 0.1 * torch.randn_like(parameter)
    safetensors_torch.save_file(model.state_dict(), path := tmp_path / "base.safetensors")
    assert_stages_match(ours(AbcSwinSpec("base", branch=False), 224, path), model, 224)
    assert ours(AbcSwinSpec("base"), 224, path).trunk.norm.scale.shape == (1152,)


def test_weights_of_another_size_are_refused():
    with pytest.raises(UserError, match="published for abc_swin at this size"):
        ours(AbcSwinSpec("nano", branch=False), 28, imagenet(AbcSwinSpec("tiny")))


@pytest.mark.parametrize("res", [112, pytest.param(224, marks=pytest.mark.long)])
def test_widened_swin_t_keeps_its_features(res):
    architecture = Architecture(AbcSwinSpec("tiny"), SoftmaxSpec(), res)
    model = model_with(architecture, Compute(), StartingPoint("imagenet", architecture, 0).weights(np.ones(1)).merged())
    images, tensor = faces(res)
    got = np.asarray(nnx.jit(lambda backbone: backbone(images, None).pooled)(model.backbone))[:, :768]
    expected = pooled(peer(SWIN_T, imagenet(architecture.backbone), img_size=res), tensor)
    cosines = (got * expected).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(expected, axis=1)
    assert cosines.min() >= {112: 0.965, 224: 0.995}[res]  # As the manual states.
    if res == 112:  # The new channels are alive: the old features depend on them.
        tokens = np.dstack([normal(0, 28, 28, 96), np.zeros((28, 28, 12), "f")])[None]
        first_block = model.backbone.trunk.stages[0].blocks[0]
        pull = jax.jit(jax.grad(lambda tokens: first_block(tokens, None)[..., :96].sum()))(tokens)
        assert np.abs(pull[..., 96:]).mean((0, 1, 2)).min() > 1e-4


@pytest.mark.parametrize(
    ("cardinality", "attention"),
    [
        (16, "adaptive"),
        *(pytest.param(*case, marks=pytest.mark.long) for case in [(32, "adaptive"), (8, "fixed"), (32, "off")]),
    ],
)
def test_resnext_50(cardinality, attention):
    spec = ResNeXtSpec("base", cardinality, attention)
    images, tensor = faces(112)
    got = nnx.jit(lambda backbone, images: backbone(images, None).pooled)(ours(spec, 112, imagenet(spec)), images)
    np.testing.assert_allclose(got, pooled(peer(RESNEXT, imagenet(spec)), tensor), atol=1e-4, rtol=0)


@pytest.mark.long
def test_reopening_changes_the_last_stage_alone_and_activates_its_units():
    plain, reopened = (
        ours(spec, 112, imagenet(spec)) for spec in (ResNeXtSpec("base"), ResNeXtSpec("base", reopen_last_stage=True))
    )
    before, after = (weights_of(backbone).merged() for backbone in (plain, reopened))
    assert {name[:8] for name in before if (before[name] != after[name]).any()} == {"stages.3"}
    pool = nnx.jit(lambda backbone, images: backbone(images, None).pooled)
    silent = [float((pool(backbone, faces(112)[0]) == 0).mean()) for backbone in (plain, reopened)]
    assert silent[1] < silent[0] / 2


def test_only_the_imagenet_weights_are_reopened_wherever_their_file_is(tmp_path):
    architecture = Architecture(ResNeXtSpec("base", reopen_last_stage=True), SoftmaxSpec(), 112)
    stored = safetensors_torch.load_file(imagenet(architecture.backbone))
    shutil.copy(imagenet(architecture.backbone), tmp_path / "copy.safetensors")
    safetensors_torch.save_file(stored | {"bn1.bias": stored["bn1.bias"] + 1}, tmp_path / "own.safetensors")
    copy, own = (
        StartingPoint(f"{tmp_path}/{name}.safetensors", architecture, 0)
        .weights(np.ones(1))
        .params["backbone.stages.3.1.bn3.bias"]
        for name in ("copy", "own")
    )
    assert not copy.any()
    np.testing.assert_array_equal(own, 2 * stored["layer4.1.bn3.bias"])
