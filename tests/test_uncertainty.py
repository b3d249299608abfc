"""The 95% intervals of scores, against references and by simulation."""

import numpy as np
import pytest
import scipy.stats

from faceage_jax.scoring.uncertainty import difference_interval, mae_interval, share_interval


def covered(intervals, truth):
    low, high = np.array(intervals).T
    return ((low <= truth) & (truth <= high)).mean()


def test_with_equal_numbers_of_photos_it_is_the_t_test_of_the_peoples_means():
    (one, other), people = np.random.default_rng(0).gamma(2, 2, (2, 7, 3)), np.arange(7).repeat(3)
    expected = scipy.stats.ttest_rel(one.mean(1), other.mean(1)).confidence_interval()
    assert difference_interval(one.ravel(), other.ravel(), people) == pytest.approx(list(expected))
    relative = scipy.stats.ttest_1samp(one.mean(1) / one.mean() - 1, 0).confidence_interval()
    assert mae_interval(one.ravel(), people) == pytest.approx(one.mean() * np.exp(relative))


def test_with_unequal_numbers_the_variance_is_that_of_leaving_each_person_out():
    errors, people = np.random.default_rng(0).gamma(2, 2, 20), np.arange(5).repeat([1, 2, 3, 6, 8])
    without = np.array([errors[people != person].mean() for person in range(5)])
    error = (4 / 5 * np.square(without - errors.mean()).sum()) ** 0.5
    expected = scipy.stats.t.interval(0.95, 400 / (1 + 4 + 9 + 36 + 64) - 1, errors.mean(), error)
    assert difference_interval(errors, 0 * errors, people) == pytest.approx(expected)


def test_where_only_seeds_vary_it_is_welchs_test():
    one, other = np.array([[3.0], [4], [3.3]]), np.array([[2.0], [2.1], [2.9], [2.2]])
    expected = scipy.stats.ttest_ind(one[:, 0], other[:, 0], equal_var=False).confidence_interval()
    assert difference_interval(one.repeat(6, 1), other.repeat(6, 1), np.arange(6)) == pytest.approx(list(expected))


def test_one_person_or_equal_scores():
    errors = np.arange(6.0)
    assert mae_interval(errors, np.zeros(6, int)) is None
    assert mae_interval(0 * errors, np.arange(6)) == difference_interval(errors, errors, np.arange(6)) == [0, 0]
    assert mae_interval(np.r_[np.zeros(999), 50], np.arange(1000) // 999)[1] == 122


@pytest.mark.parametrize("count", [2, 3, 5, 10, 40])
@pytest.mark.parametrize("unequal", [False, True])
def test_the_interval_of_the_mae_covers_for_few_people(count, unequal):
    """Half of the errors' variance is the person's, and some people are harder than others."""
    random, intervals = np.random.default_rng(0), []
    for _ in range(1000):
        people = np.arange(count).repeat(np.ceil(random.lognormal(1.5, unequal, count)).astype(int))
        errors = (random.normal(size=count)[people] + random.normal(size=len(people))) / 2**0.5
        intervals.append(mae_interval(np.abs(errors) * random.lognormal(0, 0.4, count)[people], people))
    assert 0.91 < covered(intervals, (2 / np.pi) ** 0.5 * np.exp(0.08)) < 0.98


@pytest.mark.parametrize(("by_seed", "by_person"), [(0.5, 0.2), (0.05, 1)])
def test_the_interval_of_a_difference_covers_whether_seeds_or_people_vary_most(by_seed, by_person):
    random, people = np.random.default_rng(0), np.arange(16).repeat(12)

    def runs():
        own = random.normal(0, by_person, 16)[people] + random.normal(0, by_seed, (3, 1))
        return own + random.normal(0, 1, (3, len(people)))

    assert 0.93 < covered([difference_interval(runs(), runs(), people) for _ in range(1000)], 0) < 0.985


@pytest.mark.parametrize("hits", [0, 4, 40])
@pytest.mark.parametrize("photos", [1, 10])
def test_a_share_of_people_whose_photos_agree_has_the_exact_binomial_interval(hits, photos):
    interval = share_interval((np.arange(40) < hits).repeat(photos), np.arange(40).repeat(photos))
    assert interval == pytest.approx(scipy.stats.binomtest(hits, 40).proportion_ci())


@pytest.mark.parametrize("count", [2, 5, 40])
def test_the_interval_of_a_share_covers_near_1(count):
    random, people = np.random.default_rng(0), np.arange(count).repeat(8)
    draws = random.random((500, len(people))) < random.beta(4.5, 0.5, (500, count))[:, people]
    assert covered([share_interval(hits, people) for hits in draws], 0.9) > 0.94
