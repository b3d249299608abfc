import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
from flax import nnx
from support import normal

from faceage_jax.ages import AgeScale
from faceage_jax.models.backbones.siglip import SiglipSpec
from faceage_jax.models.heads.softmax import SoftmaxSpec
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import expected_shapes, model_with


def head(scale, **spec):
    return SoftmaxSpec(**spec).build(6, scale, nnx.Rngs(0))


def test_loss_is_kl_from_the_gaussian_target_and_the_estimate_is_the_expectation():
    logits, ages, bins = 3 * normal(0, 3, 62), np.array([16, 40.5, 77], np.float32), np.arange(16, 78)
    predicted = scipy.special.softmax(logits.astype(float), -1)
    kl = scipy.stats.entropy(scipy.stats.norm.pdf(bins, ages[:, None], 2), predicted, axis=1)
    np.testing.assert_allclose(head(AgeScale(16, 77)).loss(logits, ages), kl, rtol=1e-5)
    np.testing.assert_allclose(head(AgeScale(16, 77)).estimate(logits).age, predicted @ bins, rtol=1e-5)
    with_l1 = head(AgeScale(16, 77), l1_weight=0.5).loss(logits, ages)
    np.testing.assert_allclose(with_l1, kl + 0.5 * np.abs(predicted @ bins - ages), rtol=1e-5)


def test_the_median_halves_the_distribution():
    architecture = Architecture(SiglipSpec("nano"), SoftmaxSpec(), 32, AgeScale(16, 77), median=True)
    arrays = {name: np.zeros(shape, "f") for name, shape in expected_shapes(architecture).items()}
    estimate = jax.jit(
        lambda arrays: model_with(architecture, Compute(), arrays).predict(np.zeros((1, 32, 32, 3), "B")).estimate
    )
    for logits in 2 * normal(0, 4, 62):
        histogram = scipy.stats.rv_histogram((scipy.special.softmax(logits), np.arange(15.5, 78)), density=False)
        assert estimate(arrays | {"head.logits.bias": logits}).age[0] == pytest.approx(histogram.median(), abs=0.01)


def test_age_groups_use_cross_entropy():
    logits = normal(0, 2, 3)
    loss = head(AgeScale.of_groups(("a", "b", "c")), l1_weight=1.0).loss(logits, np.array([2, 0], np.float32))
    np.testing.assert_allclose(loss, -scipy.special.log_softmax(logits, -1)[[0, 1], [2, 0]], rtol=1e-5)


def test_fine_tuning_keeps_the_shared_ages():
    trained, wider, features = head(AgeScale(16, 77)), head(AgeScale(0, 69)), 100 * normal(0, 2, 6)
    trained.start_from(np.array([20.0, 30.0]))
    assert wider.inherit(trained)
    logits = np.asarray(wider(features, None))
    np.testing.assert_allclose(logits[:, 16:], trained(features, None)[:, :54], atol=1e-6)
    assert (logits[:, :16] < logits[:, 16:17]).all()
    assert not head(AgeScale.of_groups(("a", "b"))).inherit(trained)
