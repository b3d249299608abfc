"""The correction of a model's bias, and the calibration that is limited to the same ages."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import gaussians

from faceage_jax import UserError, distribution
from faceage_jax.ages import AgeScale
from faceage_jax.distribution import Estimate
from faceage_jax.experiments.running.recalibrate import refit
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.correction import Correction, covered_spans

YEARS, GRID = AgeScale(), np.linspace(0, 122, 489)
BASE = Calibration(True, 500, 500, 1.3, 2.0, 0.1, challenge_ages={"0.01": 30})


def estimate_of(ages):
    return Estimate(np.asarray(ages, float), gaussians(ages, 3))


def fitted(estimates, ages, base=BASE):
    spread = distribution.spread(estimate_of(estimates), YEARS)
    return refit(base, spread, np.asarray(ages, float), np.arange(len(ages)), YEARS)[:2]


def children(bias):
    random = np.random.default_rng(0)
    ages = random.integers(1, 7, 15) + max(0, -bias)
    return ages + bias + random.uniform(-1, 1, 15), ages


@pytest.mark.parametrize("bias", [5, -3])
@pytest.mark.parametrize("base", [BASE, Calibration()])
def test_children_change_nothing_for_adults(bias, base):
    estimates, ages = children(bias)
    estimates[0] = 35  # One child is taken for an adult.
    correction, calibration = fitted(estimates, ages, base)
    assert np.median(correction.shift_at(estimates)) == pytest.approx(-bias, abs=0.7)

    adults = estimate_of(np.arange(19, 90))
    after = correction(adults, YEARS)
    np.testing.assert_array_equal(after.age, adults.age)
    np.testing.assert_array_equal(calibration.interval(after, YEARS), base.interval(adults, YEARS))
    np.testing.assert_array_equal(calibration.at_least_each(after, YEARS), base.at_least_each(adults, YEARS))
    assert calibration.at(ages.mean()).calibrated
    assert calibration.at(40) == base
    assert calibration.at(ages.mean()).people == 15
    assert calibration.challenge(18, 0.01) == base.challenge(18, 0.01)


def test_the_ages_between_two_groups_stay_as_they_were():
    ages = np.r_[np.linspace(2, 8, 12), np.linspace(70, 85, 12)]
    correction, calibration = fitted(ages + np.where(ages < 40, 4, -4), ages)
    assert not correction.shift_at(np.arange(18.0, 58)).any()
    assert calibration.at(40) == BASE
    assert correction.shift_at(np.array([9.0, 74])) == pytest.approx([-4, 4], abs=0.7)


def test_many_people_give_the_curve_and_intervals_that_hold_for_new_ones():
    random = np.random.default_rng(0)
    estimates = random.uniform(15, 70, 3000)
    ages = estimates + 4 * np.sin(estimates / 12) + random.normal(0, 2, 3000)
    correction, calibration = fitted(estimates[:1000], ages[:1000])
    np.testing.assert_allclose(correction.shift_at(estimates), 4 * np.sin(estimates / 12), atol=1)
    low, high = calibration.interval(correction(estimate_of(estimates), YEARS), YEARS)
    assert ((low <= ages) & (ages <= high))[1000:].mean() == pytest.approx(0.9, abs=0.025)


def test_people_who_are_all_far_apart_are_refused():
    ages = np.arange(5, 115, 11.0)
    with pytest.raises(UserError, match="too far apart"):
        fitted(ages, ages)


def random_correction(seed):
    random = np.random.default_rng(seed)
    ages = np.concatenate([random.uniform(low, low + 9, 6) for low in random.uniform(0, 80, 3)])
    estimates, people = ages + random.normal(random.uniform(-12, 12), random.uniform(0, 8), 18), np.arange(18)
    return Correction.fit(estimates, ages, people, covered_spans(estimates, ages, people))


@settings(max_examples=12)
@given(st.integers(0, 10**6))
def test_a_fitted_correction_rises_and_two_in_turn_are_one(seed):
    first, second = random_correction(seed), random_correction(seed + 1)
    slopes = np.diff(first.corrected(GRID)) / np.diff(GRID)
    assert slopes.min() > 0.333
    assert slopes.max() < 3.001
    assert first.shifts[0] == first.shifts[-1] == 0
    np.testing.assert_allclose(first.shift_at(GRID), np.interp(GRID, first.knots, first.shifts), atol=1e-9)
    np.testing.assert_allclose(first.then(second).corrected(GRID), second.corrected(first.corrected(GRID)), atol=1e-4)


def test_each_faces_distribution_moves_with_its_age():
    estimate = Estimate(np.array([0.0, 1, 4]), np.eye(5)[[0, 1, 4]])
    age, probabilities = Correction((0.0, 1.0), (0.0, 1.25))(estimate, AgeScale(0, 4))
    assert age.tolist() == [0, 2.25, 4]
    assert probabilities.tolist() == [[1, 0, 0, 0, 0], [0, 0, 0.75, 0.25, 0], [0, 0, 0, 0, 1]]


def test_jax_computes_the_same_for_an_export():
    correction, calibration = fitted(*children(5), Calibration())
    assert Calibration.from_json(dataclasses.asdict(calibration)) == calibration

    def outputs(estimate):
        estimate = correction(estimate, YEARS)
        return *estimate, *calibration.interval(estimate, YEARS), calibration.at_least_each(estimate, YEARS)

    estimate = Estimate(*map(np.float32, estimate_of([3.3, 8.2, 14.1, 50])))
    for ours, expected in zip(jax.jit(outputs)(estimate), outputs(estimate), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-3)
