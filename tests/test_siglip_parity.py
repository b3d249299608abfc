"""SigLIP's tower against transformers. Needs the `bench` extra, and downloads the weights from the Hub."""

import jax
import numpy as np
import pytest

from faceage_jax.data import demo
from faceage_jax.faces.align import model_input
from faceage_jax.io import hub
from faceage_jax.models import pretrained
from faceage_jax.models.backbones.siglip import SIZES, SiglipSpec
from faceage_jax.models.heads.softmax import SoftmaxSpec
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import model_with

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def assert_same_features(size, res, path, peer):
    architecture = Architecture(SiglipSpec(size), SoftmaxSpec(), res, train_blocks=0)
    faces = np.stack([model_input(demo.draw_face(age, age, age), res) for age in (5, 70)])
    images = faces / np.float32(127.5) - 1
    with torch.no_grad():
        theirs = peer(torch.tensor(images).permute(0, 3, 1, 2), output_hidden_states=True)
    expected = torch.cat([theirs.pooler_output, theirs.hidden_states[-1].mean(1)], 1).numpy()
    forward = jax.jit(lambda arrays, faces: model_with(architecture, Compute(), arrays).frozen_part(faces))
    ours = forward(pretrained.fixed_by(architecture, path, published=True), faces)
    # The mean token of v2_large reaches 27, and differs by 1.4e-4.
    width = SIZES[size].width
    np.testing.assert_allclose(ours[:, :width], expected[:, :width], rtol=0, atol=1e-4)
    np.testing.assert_allclose(ours[:, width:], expected[:, width:], rtol=0, atol=2e-4 if size == "v2_large" else 1e-4)


@pytest.mark.parametrize(
    "size", ["v2_base", *(pytest.param(size, marks=pytest.mark.long) for size in ("base", "v2_large"))]
)
def test_published_weights_give_the_same_features(size):
    published = SiglipSpec(size).published()
    path = hub.checked_weights(published)
    peer = transformers.SiglipVisionModel.from_pretrained(published.repo, revision=published.revision).eval()
    assert_same_features(size, SIZES[size].res, path, peer)


def test_random_weights_give_the_same_features_at_another_size(tmp_path):
    size = SIZES["nano"]
    shape = dict(
        hidden_size=size.width,
        intermediate_size=4 * size.width,
        num_hidden_layers=size.depth,
        num_attention_heads=size.heads,
    )
    torch.manual_seed(0)
    peer = transformers.SiglipModel(
        transformers.SiglipConfig(text_config=shape, vision_config=shape | dict(image_size=48))
    ).eval()
    for parameter in peer.parameters():  # Fresh norms and biases are all alike, which would hide a swap.
        torch.nn.init.normal_(parameter, std=0.2)
    peer.save_pretrained(tmp_path)
    vision = transformers.SiglipVisionModel.from_pretrained(tmp_path).eval()
    assert_same_features("nano", 48, tmp_path / "model.safetensors", vision)
