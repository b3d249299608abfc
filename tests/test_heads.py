"""The baseline heads and the loss on ranges, against their definitions."""

import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx
from support import normal

from faceage_jax import distribution
from faceage_jax.ages import AgeScale
from faceage_jax.models import registry
from faceage_jax.stored import migrations

SCALE, AGES = AgeScale(16, 77), np.float32([16, 40, 77])


def head(name, **fields):
    return registry.specs("head")[name](**fields).build(6, SCALE, nnx.Rngs(0))


def test_corn_trains_each_unit_on_the_faces_that_have_reached_its_age():
    logits = normal(0, 3, 61) + 3
    older = scipy.special.expit(logits.astype(float))
    expected = np.zeros(3)
    for face, age in enumerate(AGES):
        for unit, threshold in enumerate(range(16, 77)):
            if age > threshold - 1:
                expected[face] -= np.log(older[face, unit] if age > threshold else 1 - older[face, unit])
    np.testing.assert_allclose(head("ordinal").loss(logits, AGES), expected, rtol=1e-5)
    age, probabilities = head("ordinal").estimate(logits)
    np.testing.assert_array_equal(age, 16 + (older.cumprod(1) > 0.5).sum(1))
    np.testing.assert_allclose(1 - np.cumsum(probabilities, 1)[:, :-1], older.cumprod(1), atol=1e-5)


def test_one_face_trains_corns_units_for_nearby_ages_too():
    """Units above the label have no loss. Only the shared weights carry a step over to them."""
    face = normal(0, 1, 6)
    for shared in (True, False):
        model = head("ordinal", shared=shared)
        before = model(face, None)
        gradients = nnx.grad(lambda own: own.loss(own(face, None), np.float32([20])).sum())(model)
        nnx.update(model, jax.tree.map(np.subtract, nnx.state(model, nnx.Param), gradients))
        change = np.abs(model(face, None) - before)[0]
        assert (change[5:10] > 0.1).tolist() == [shared] * 5  # The units of ages 21 to 25.
        assert change[40:].max() < 1e-3


def test_a_stored_ordinal_head_without_the_field_keeps_its_form_and_can_be_fine_tuned():
    stored = migrations.architecture({"head": {"name": "ordinal"}})["head"]
    old, new, features = head(**stored), head("ordinal"), normal(0, 3, 6)
    old.logits.kernel[...], old.logits.bias[...] = kernel, bias = normal(1, 6, 61), normal(2, 61)
    assert new.inherit(old)
    for model in (old, new):
        np.testing.assert_allclose(model(features, None), features @ kernel + bias[None], atol=1e-5)


def test_the_mean_variance_loss():
    logits, bins = normal(0, 3, 62), np.arange(16, 78)
    p = scipy.special.softmax(logits.astype(float), -1)
    mean, variance = p @ bins, p @ bins**2 - (p @ bins) ** 2
    expected = -np.log(p[range(3), [0, 24, 61]]) + 0.2 * (mean - AGES) ** 2 / 2 + 0.05 * variance
    np.testing.assert_allclose(head("mean_variance").loss(logits, AGES), expected, rtol=1e-5)


@pytest.mark.parametrize(("name", "weight"), [("softmax", 1), ("ordinal", 1), ("mean_variance", 1), ("forest", 0.02)])
def test_a_ranges_loss_is_the_negative_log_of_the_mass_inside(name, weight):
    model, ranges = head(name), np.float32([[16, 17], [25, 34], [65, 77]])
    model.start_from(np.arange(16.0, 78))
    outputs = model(normal(0, 3, 6), None)
    p = np.asarray(model.estimate(outputs).probabilities)
    np.testing.assert_allclose(p.sum(-1), 1, atol=1e-5)
    expected = -weight * np.log([p[0, :2].sum(), p[1, 9:19].sum(), p[2, 49:].sum()])
    np.testing.assert_allclose(model.range_loss(outputs, distribution.bins_inside(ranges, SCALE)), expected, rtol=1e-4)


def test_the_likeliest_group_has_the_most_mass_and_not_the_highest_peak():
    probabilities = np.zeros((1, 62), np.float32)
    probabilities[0, [20 - 16, 22 - 16, 25 - 16, 32 - 16]] = 0.25, 0.35, 0.2, 0.2
    assert distribution.likeliest_group(probabilities, SCALE, ("0-2", "15-20", "25-32")) == [2]
