import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from flax import nnx
from support import normal

from faceage_jax.ages import OLDEST, AgeScale
from faceage_jax.errors import UserError
from faceage_jax.models.heads.prior import PriorSpec, check_captions
from faceage_jax.models.heads.softmax import SoftmaxSpec

AGES = np.array([3, 15, 28, 60], np.float32)
FEATURES = 5 * np.tile(np.eye(4, dtype=np.float32), 2)


def head_with_captions(scale, **settings):
    """Face i matches the caption of AGES[i], and no other."""
    head = PriorSpec(**settings).build(8, scale, nnx.Rngs(0))
    head.captions[...] = jnp.asarray(AGES[:, None] == np.arange(OLDEST + 1)[None], jnp.float32)
    return head


@pytest.mark.parametrize(("scale", "hidden"), [(AgeScale(), 0), (AgeScale(2, 70), 4)])
def test_a_new_head_answers_from_the_captions(scale, hidden):
    head = head_with_captions(scale, hidden=hidden)
    np.testing.assert_allclose(head.estimate(head(FEATURES, None)).age, AGES, atol=1e-3)
    assert "captions" not in nnx.state(head, nnx.Param)


def test_a_group_has_the_mass_of_its_ages():
    head = head_with_captions(AgeScale.of_groups(("0-3", "15-20", "25-32", "60-100")))
    np.testing.assert_allclose(head.loss(head(FEATURES, None), np.arange(4.0)), 0, atol=1e-5)


def test_a_correction_carries_over_to_another_scale():
    trained, new = head_with_captions(AgeScale(), hidden=0), PriorSpec().build(8, AgeScale(10, 50), nnx.Rngs(1))
    trained.broad.bias[...] = jnp.arange(6.0)
    assert not new.inherit(SoftmaxSpec().build(8, AgeScale(), nnx.Rngs(0)))
    assert new.inherit(trained)
    np.testing.assert_allclose(new(FEATURES, None), trained(FEATURES, None)[:, 10:51])


def test_the_loss_is_a_weighted_kl_from_a_gaussian_that_widens_with_age():
    logits, ages = normal(0, 3, 123), np.float32([17, 18, 40])
    head = PriorSpec(minors_weight=5, middle_weight=3).build(8, AgeScale(), nnx.Rngs(0))
    targets = scipy.stats.norm.pdf(np.arange(123), ages[:, None], 1 + 0.05 * ages[:, None])
    kl = scipy.stats.entropy(targets, scipy.special.softmax(logits, -1), axis=1)
    np.testing.assert_allclose(head.loss(logits, ages), kl * [5, 1, 3], rtol=1e-4)


@pytest.mark.parametrize("arrays", [{}, {"head.captions": np.zeros((4, 123))}])
def test_a_start_without_captions_is_refused(arrays):
    check_captions(SoftmaxSpec(), arrays)
    check_captions(PriorSpec(), {"head.captions": np.eye(4, 123)})
    with pytest.raises(UserError, match="init=zero-shot"):
        check_captions(PriorSpec(), arrays)


def test_bad_settings_are_named():
    with pytest.raises(UserError, match="dropout"):
        PriorSpec(dropout=1)
