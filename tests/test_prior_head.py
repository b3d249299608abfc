import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from flax import nnx
from support import normal

from faceage_jax.ages import OLDEST, AgeScale
from faceage_jax.errors import UserError
from faceage_jax.models.heads.prior import PriorSpec, check_prior
from faceage_jax.models.heads.softmax import SoftmaxSpec

AGES = np.array([3, 15, 28, 60], np.float32)
FEATURES = 5 * np.tile(np.eye(4, dtype=np.float32), 2)


def head_with_captions(scale, **settings):
    """Face i matches the caption of AGES[i], and no other."""
    head = PriorSpec(**settings).build(8, scale, nnx.Rngs(0))
    head.captions[...] = jnp.asarray(AGES[:, None] == np.arange(OLDEST + 1)[None], jnp.float32)
    return head


def fitted_head(scale, **settings):
    head = PriorSpec(captions=False, **settings).build(8, scale, nnx.Rngs(0))
    for seed, (_, array) in enumerate(nnx.to_flat_state(nnx.state(head.prior))):
        array[...] = jnp.asarray(normal(seed, *array.shape))
    head.prior.print_ages[...] = jax.nn.softmax(head.prior.print_ages[...])
    return head


def test_a_new_head_answers_from_its_fitted_prior():
    head, features = fitted_head(AgeScale()), normal(9, 3, 8)
    prior = {name: np.asarray(array[...], float) for name, array in nnx.state(head.prior).items()}
    x = np.hstack([half / np.sqrt(np.square(half).mean(1, keepdims=True)) for half in np.hsplit(features, 2)])
    heights = x @ prior["linear"]
    centres, spacing = np.linspace(2**0.5, 102**0.5, 32, retstep=True)
    curves = np.exp(-0.5 * ((np.sqrt(np.minimum(np.arange(123), 100) + 2) - centres[:, None]) / spacing) ** 2)
    modern = scipy.special.softmax(heights @ curves + prior["bias"], axis=1)
    old_print = modern @ prior["print_ages"]
    share = scipy.special.expit(x @ prior["print_probe"] - prior["print_threshold"])
    np.testing.assert_allclose(head(features, None), np.log((1 - share) * modern + share * old_print), atol=2e-3)


def test_weight_decay_leads_back_to_the_prior():
    head = fitted_head(AgeScale())
    start = head(FEATURES, None)
    head.broad.kernel[...] = jnp.ones((8, 6))
    assert np.abs(head(FEATURES, None) - start).max() > 1
    nnx.update(head, jax.tree.map(jnp.zeros_like, nnx.state(head, nnx.Param)))
    np.testing.assert_array_equal(head(FEATURES, None), start)


@pytest.mark.parametrize(("scale", "hidden"), [(AgeScale(), 0), (AgeScale(2, 70), 4)])
def test_a_new_head_answers_from_the_captions(scale, hidden):
    head = head_with_captions(scale, hidden=hidden)
    np.testing.assert_allclose(head.estimate(head(FEATURES, None)).age, AGES, atol=1e-3)
    assert "captions" not in nnx.state(head, nnx.Param)


def test_a_group_has_the_mass_of_its_ages():
    head = head_with_captions(AgeScale.of_groups(("0-3", "15-20", "25-32", "60-100")))
    np.testing.assert_allclose(head.loss(head(FEATURES, None), np.arange(4.0)), 0, atol=1e-5)


@pytest.mark.parametrize(("build", "other"), [(head_with_captions, fitted_head), (fitted_head, head_with_captions)])
def test_a_correction_carries_over_to_another_scale(build, other):
    trained = build(AgeScale(), hidden=0)
    new = PriorSpec(captions=trained.spec.captions).build(8, AgeScale(10, 50), nnx.Rngs(1))
    assert not new.inherit(other(AgeScale()))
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


@pytest.mark.parametrize(
    ("captions", "own", "other"),
    [(True, "head.captions", "head.prior.linear"), (False, "head.prior.linear", "head.captions")],
)
def test_a_start_without_the_prior_is_refused(captions, own, other):
    check_prior(SoftmaxSpec(), {})
    check_prior(PriorSpec(captions=captions), {own: np.eye(4)})
    for arrays in ({}, {own: np.zeros(4)}, {other: np.eye(4)}):
        with pytest.raises(UserError, match="init=builtin"):
            check_prior(PriorSpec(captions=captions), arrays)


def test_bad_settings_are_named():
    with pytest.raises(UserError, match="dropout"):
        PriorSpec(dropout=1)
