import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from support import normal

from faceage_jax.ages import AgeScale
from faceage_jax.errors import UserError
from faceage_jax.models.heads.forest import ForestSpec
from faceage_jax.models.layers import soft_trees
from faceage_jax.models.weights import weights_of

FLOOR = 1e-4
route = jax.jit(soft_trees.route)
BINS = np.arange(101, dtype=np.float32) / 100


@jax.jit
def update(leaves, log_weights, ranges, *rest):
    ranges = ranges if ranges.ndim == 2 else ranges[:, None].repeat(2, 1)
    inside = (ranges[:, :1] - 0.001 < BINS[None]) & (BINS[None] < ranges[:, 1:] + 0.001)
    return soft_trees.update_leaves(leaves, log_weights, soft_trees.Targets(ranges, inside, BINS), *rest)


def forest(scale=None, **spec):
    head = ForestSpec(hidden=8, **spec).build(4, scale or AgeScale(), nnx.Rngs(0))
    head.start_from(np.linspace(0, (scale or AgeScale(0, 70)).last, 50))
    return head


def walk(splits, node=0):
    if node >= len(splits):
        return [1.0]
    left = scipy.special.expit(float(splits[node]))
    return [left * p for p in walk(splits, 2 * node + 1)] + [(1 - left) * p for p in walk(splits, 2 * node + 2)]


@given(st.integers(0, 1000), st.sampled_from([1, 3, 6]), st.sampled_from([1, 5, 1e4]))
def test_leaf_weights_match_a_recursive_walk(seed, depth, sharpness):
    splits = normal(seed, 2, 3, 2**depth - 1) * sharpness
    weights = np.exp(route(splits))
    np.testing.assert_allclose(weights, [[walk(tree) for tree in image] for image in splits], atol=1e-6)
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-5)


def problem(seed):
    targets = np.random.default_rng(seed).uniform(0, 0.8, 40).astype(np.float32)
    means = np.tile(np.linspace(0, 0.8, 4, dtype=np.float32), (2, 1))
    return (
        soft_trees.Leaves(means, np.full_like(means, 0.02)),
        np.asarray(route(normal(seed, 40, 2, 3))),
        targets,
    )


def joint(leaves, log_weights, targets):
    mean, variance = (np.asarray(part, float) for part in leaves)
    return np.exp(log_weights.astype(float)) * scipy.stats.norm.pdf(targets[:, None, None], mean, variance**0.5)


def test_the_leaf_update_matches_a_float64_loop():
    leaves, log_weights, targets = problem(0)
    got = update(leaves, log_weights, targets, np.arange(40) < 30, 20, FLOOR)
    mean, variance = (np.array(part, float) for part in leaves)
    for _ in range(20):
        shares = joint((mean, variance), log_weights[:30], targets[:30])
        shares /= shares.sum(-1, keepdims=True)
        for tree, leaf in np.ndindex(2, 4):
            z = shares[:, tree, leaf]
            mean[tree, leaf] = np.average(targets[:30], weights=z)
            variance[tree, leaf] = max(FLOOR, np.average((targets[:30] - mean[tree, leaf]) ** 2, weights=z))
    np.testing.assert_allclose(got, (mean, variance), atol=1e-5)


def test_a_range_is_shared_out_over_its_ages_as_each_leaf_would_have_it():
    leaves, log_weights, targets = problem(1)
    ranges = np.stack([targets.round(1), targets.round(1) + np.float32(0.15)], 1)
    got = update(leaves, log_weights, ranges, np.ones(40, bool), 1, FLOOR)
    # For each sample, age, tree and leaf.
    shares = np.stack([joint(leaves, log_weights, np.full(40, age)) for age in BINS], 1)
    shares *= (np.abs(BINS - ranges.mean(1, keepdims=True)) < 0.076)[..., None, None]
    shares = (shares / shares.sum((1, 3), keepdims=True)).sum(0)
    ages = np.broadcast_to(BINS[:, None, None], shares.shape)
    mean = np.average(ages, 0, shares)
    np.testing.assert_allclose(got, (mean, np.average((ages - mean) ** 2, 0, shares)), atol=1e-5)


@given(st.integers(0, 1000))
def test_the_leaf_update_never_lowers_the_likelihood(seed):
    leaves, log_weights, targets = problem(seed)
    rounds = [update(leaves, log_weights, targets, np.ones(40, bool), count, FLOOR) for count in range(21)]
    likelihood = np.array([np.log(joint(after, log_weights, targets).sum(-1)).mean(0) for after in rounds])
    assert np.diff(likelihood, axis=0).min() > -1e-5
    assert (likelihood[-1] > likelihood[0]).all()


@pytest.mark.parametrize("width", [0, 12])
def test_the_head_updates_its_leaves_alike_with_and_without_a_range_among_the_labels(width):
    head, outputs = forest(AgeScale(0, 100), trees=2, depth=2), normal(0, 40, 128)
    labels = np.arange(40, dtype=np.float32)[:, None].repeat(2, 1)
    labels[7, 1] += width
    expected = update(head.leaves, head.log_leaf_weights(outputs), labels / 100, np.ones(40, bool), 20, 0.005**2)
    head.refit(outputs, labels, np.ones(40, bool))
    np.testing.assert_allclose(head.leaves, expected, atol=1e-5)


def test_saturated_routing_empty_leaves_and_a_single_age():
    head, outputs, ages = forest(), np.full((3, 128), 1e6, np.float32), np.full(3, 25, np.float32)
    before = np.array(head.leaves)
    head.refit(outputs, np.stack([ages, ages], 1), np.array([True, True, False]))
    np.testing.assert_array_equal(np.array(head.leaves)[..., 1:], before[..., 1:])
    np.testing.assert_allclose(head.leaves.variance[:, 0], head.variance_floor)
    np.testing.assert_allclose(jax.jit(head.estimate)(outputs).age, 25, rtol=1e-5)
    assert np.isfinite(jax.jit(jax.grad(lambda outputs: head.loss(outputs, ages + 9).sum()))(outputs)).all()


@pytest.mark.parametrize(("scale", "unit"), [(AgeScale(16, 77), 100), (AgeScale.of_groups(tuple("abcdefgh")), 7)])
def test_the_distribution_is_the_mixture_of_the_leaves(scale, unit):
    head, outputs = forest(scale, trees=2, depth=3), normal(0, 1, 128)
    weights = np.array([walk(outputs[0, units]) for units in np.asarray(head.split_units[...])]) / 2
    mean, variance = np.array(head.leaves, float)
    edges = np.array([-np.inf, *np.arange(scale.first, scale.last) + 0.5, np.inf]) / unit
    cdf = (weights * scipy.stats.norm.cdf(edges[:, None, None], mean, variance**0.5)).sum((1, 2))
    estimate = jax.jit(head.estimate)(outputs)
    np.testing.assert_allclose(estimate.probabilities[0], np.diff(cdf), atol=1e-6)
    assert estimate.age[0] == pytest.approx((weights * mean).sum() * unit, rel=1e-5)
    assert head.loss(outputs, np.full(1, 5, "f"))[0] == pytest.approx(
        ((weights * mean).sum() - 5 / unit) ** 2, rel=1e-3
    )


def test_the_likelihood_term():
    outputs, ages = normal(0, 2, 128), np.array([3, 40], np.float32)
    plain, head = forest(depth=2), forest(depth=2, likelihood_weight=0.5)
    likelihood = joint(head.leaves, np.asarray(head.log_leaf_weights(outputs)), ages / 100).sum(-1)
    np.testing.assert_allclose(
        head.loss(outputs, ages), plain.loss(outputs, ages) - 0.5 * np.log(likelihood).mean(-1), 1e-4
    )


@pytest.mark.parametrize("depth", [6, 8])
def test_trees_draw_distinct_units_and_are_state(depth):
    weights = weights_of(forest(depth=depth))
    assert set(weights.state) == {"split_units", "leaf_mean", "leaf_variance"}
    draws = np.asarray(weights.state["split_units"]).tolist()
    assert [len(set(draw)) for draw in draws] == [2**depth - 1] * 5
    assert len(set(map(tuple, draws))) == 5


@pytest.mark.parametrize("depth", [1, 3, 6])
def test_ordered_trees_keep_their_draw_and_agree_on_what_a_unit_means(depth):
    head, shuffled = forest(depth=depth, ordered=True), forest(depth=depth)
    np.testing.assert_array_equal(np.sort(head.split_units[...]), np.sort(shuffled.split_units[...]))
    # If unit u fires below the age quantile u / 128, each tree's leaf is the one between its nearest two units.
    for share in (0.03, 0.4, 0.75):
        outputs = np.where((np.arange(128) + 0.5) / 128 > share, 50, -50).astype("f")[None]
        reached = np.asarray(head.log_leaf_weights(outputs))[0].argmax(-1)
        for units, leaf, means in zip(np.asarray(head.split_units[...]), reached, head.leaves.mean, strict=True):
            edges = np.array([0, *(units + 0.5) / 128, 1])
            between = (edges[edges < share].max() + edges[edges > share].min()) / 2
            assert means[leaf] == pytest.approx(0.7 * between, abs=1e-5)


def test_fine_tuning_keeps_the_forest():
    trained, new = forest(AgeScale(16, 77)), forest()
    assert new.inherit(trained)
    np.testing.assert_array_equal(new.leaves, trained.leaves)
    assert not forest(depth=3).inherit(trained)


def test_depth_has_a_limit():
    with pytest.raises(UserError, match="from 1 to 10"):
        ForestSpec(depth=11)
