import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from support import gaussians

from faceage_jax import distribution
from faceage_jax.ages import AgeScale
from faceage_jax.distribution import Estimate, Spread
from faceage_jax.experiments.running.all_folds import calibration_photos
from faceage_jax.scoring import calibration
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.stored.estimates_file import Estimates
from faceage_jax.training.selection import CrossSelected

YEARS = AgeScale()


def fit(estimate, ages, people):
    return Calibration.fit(distribution.spread(estimate, YEARS), np.stack([ages, ages], 1), people, YEARS)


@pytest.mark.parametrize("claimed_share", [0.4, 1.0, 2.5])
def test_calibration_mends_a_head_that_is_too_sure_or_too_shy(claimed_share):
    random = np.random.default_rng(0)
    means, spreads = random.uniform(30, 70, 6000), random.uniform(3, 6, 6000)
    ages, estimate = random.normal(means, spreads).round(), Estimate(means, gaussians(means, claimed_share * spreads))
    fitted = fit(Estimate(*(part[:2000] for part in estimate)), ages[:2000], np.arange(2000))
    low, high = fitted.interval(estimate, YEARS)
    assert ((low <= ages) & (ages <= high))[2000:].mean() == pytest.approx(0.9, abs=0.02)
    truth = scipy.stats.norm.sf(49.5, means, spreads)
    assert np.abs(fitted.at_least(50, estimate, YEARS) - truth).mean() < 0.02


def test_too_few_people_and_ranges_leave_it_uncalibrated():
    means = np.linspace(20, 60, 500)
    estimate = Estimate(means, gaussians(means, 1))
    fitted = fit(estimate, means + 9, np.arange(500) % 9)
    assert fitted.calibrated is False
    assert fitted.people == 9
    assert fitted.stretch == 1
    ranges = np.stack([means, means + 5], 1)
    assert not Calibration.fit(distribution.spread(estimate, YEARS), ranges, np.arange(500), YEARS).calibrated


def test_without_subjects_the_count_is_of_photos_even_where_two_are_copies():
    ages = np.arange(20.0, 40)
    spread, labels = Spread(ages, ages / 9, ages / 9), np.stack([ages, ages], 1)
    assert Calibration.fit(spread, labels, np.arange(20).clip(1), YEARS, named=False).people == 20


@pytest.mark.parametrize("people", [10, 40])
@pytest.mark.parametrize("personal", [0, 0.5, 0.9])
def test_intervals_hold_when_errors_cluster_by_person_and_the_same_photos_pick_the_epoch(people, personal):
    """`personal` is the share of the errors' variance that is the person's. No epoch is truly better than another."""
    random, who, covered = np.random.default_rng(0), np.arange(people).repeat(12), []
    ones = np.ones(len(who))

    def errors():
        return personal**0.5 * random.normal(size=people)[who] + (1 - personal) ** 0.5 * random.normal(size=len(who))

    for _ in range(100):
        lasting, selected = errors(), CrossSelected.empty(len(who))
        for _ in range(10):
            error = 0.8 * lasting + 0.6 * errors()
            selected = selected.after_epoch(Spread(error, ones, ones), np.abs(error), who)
        covered.append(2 * scipy.stats.norm.cdf(calibration._stretch(Spread(*selected.spreads), 0 * ones, who)) - 1)
    assert 0.87 <= np.mean(covered) <= 0.93


def test_a_persons_own_errors_have_no_say_in_the_epoch_that_they_are_taken_at():
    selected, people = CrossSelected.empty(5), np.arange(5)
    for epoch, misses in enumerate(np.array([[0, 2, 2, 2, 2], [9, 1, 1, 1, 1]])):
        selected = selected.after_epoch(Spread(*np.full((3, 5), epoch)), misses, people)
    assert selected.spreads[0].tolist() == [1, 0, 0, 0, 0]


@given(st.lists(st.sets(st.integers(0, 9), min_size=1), min_size=2, max_size=6))
def test_a_fold_borrows_other_folds_validation_people_but_never_those_whom_it_tests(validated):
    people = np.arange(10).repeat(2)
    validated[0] -= {0, 1}
    rows = [np.flatnonzero(np.isin(people, list(own))) for own in validated]
    folds = [Estimates(np.arange(4), None, None, own, np.tile(own, (3, 1))) for own in rows]
    chosen, spread = calibration_photos(folds, people)
    assert sorted(chosen) == [row for row in range(4, 20) if people[row] in set.union(*validated)]
    assert spread[0].tolist() == chosen.tolist()
