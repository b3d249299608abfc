"""The challenge age, and the decision of an age check. No network is run here."""

import csv
import dataclasses
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import gaussians

from faceage_jax import AgeEstimator, UserError
from faceage_jax.commands import flags, predict
from faceage_jax.distribution import Estimate, ModelOutput, Spread
from faceage_jax.experiments.running.recalibrate import refit
from faceage_jax.faces.align import Alignment
from faceage_jax.inference.age_check import Rule
from faceage_jax.inference.answers import Age, Answers, Skipped
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.challenge import challenge_for, count_estimates
from faceage_jax.stored.model_info import ModelInfo

# Each gives estimates for true ages.
ERRORS = {
    "constant": lambda ages, random: ages + random.normal(1, 4, ages.shape),
    "growing": lambda ages, random: ages * random.lognormal(0.05, 0.22, ages.shape),
    "drawn to the middle": lambda ages, random: (11 + 0.55 * ages) * random.lognormal(0, 0.2, ages.shape),
    "jump in puberty": lambda ages, random: (
        np.interp(ages, [0, 12, 18, 90], [1, 12, 22, 85]) * random.lognormal(0, 0.2, ages.shape)
    ),
    "heavy tails": lambda ages, random: ages + (1 + 0.12 * ages) * random.standard_t(3, ages.shape),
}
MIXES = {
    "even": np.arange(10, 25).repeat(14),
    "mostly teenagers": np.r_[np.arange(13, 18).repeat(27), np.arange(18, 21).repeat(14)],
    "mostly children": np.r_[np.arange(11, 16).repeat(100), np.arange(16, 18).repeat(26)],
    "mostly adults": np.r_[np.arange(16, 18).repeat(26), np.arange(18, 23).repeat(100)],
}
KNOWN = Calibration(True, 200, 200, estimates_by_age={"17": {"20": 100, "29": 100}})  # Its challenge age is 30.


def counts_of(estimates, ages):
    return count_estimates(estimates.clip(0), ages, np.arange(len(ages)))


@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("mix", MIXES)
def test_the_promised_rate_holds_for_new_people(errors, mix):
    random, estimate, ages = np.random.default_rng(0), ERRORS[errors], MIXES[mix]
    new = np.sort(estimate(np.arange(16, 18).repeat(50_000), random))
    tables = [counts_of(estimate(ages, random), ages) for _ in range(300)]
    # In this case the children's errors are not like the teenagers', and nothing older makes up for it.
    slack = 1.1 if (errors, mix) == ("jump in puberty", "mostly children") else 1
    for rate in (0.01, 0.05):
        challenge_ages, _, supported = np.array([challenge_for(table, 18, rate) for table in tables]).T
        passed = 1 - np.searchsorted(new, challenge_ages) / len(new)
        held, worst = np.mean(passed <= rate), np.quantile(passed, 0.95)
        print(f"{mix}, {errors}, {rate}: mean {passed.mean():.2%}, held in {held:.0%}, 95th percentile {worst:.1%}")
        assert supported.all()
        assert passed.mean() <= slack * rate
    assert np.median(challenge_ages) < np.quantile(new, 0.95) + 4  # It is not needlessly high.


def test_toddlers_do_not_dilute_the_rate():
    ages = np.r_[MIXES["even"], np.arange(1, 6).repeat(1000)]
    estimates, few = ERRORS["growing"](ages, np.random.default_rng(0)), len(MIXES["even"])
    alone = challenge_for(counts_of(estimates[:few], ages[:few]), 18, 0.01)
    assert challenge_for(counts_of(estimates, ages), 18, 0.01) == alone
    assert alone.age > np.quantile(estimates[ages < 18], 0.99) + 10  # What counting all minors would give.


@pytest.mark.parametrize("ages", [np.arange(1, 16), np.arange(18, 60)], ids=["children", "adults"])
def test_people_on_one_side_cannot_show_the_rate(ages):
    ages = ages.repeat(100)
    assert Calibration(estimates_by_age=counts_of(ages, ages)).challenge(18, 0.01) == (42, 0, False)


def test_many_photos_of_few_people_cannot_show_the_rate():
    ages = np.tile(np.arange(16, 19), 500)
    assert challenge_for(count_estimates(ages, ages, np.arange(1500) // 50), 18, 0.01)[1:] == (30, False)


def test_the_table_is_the_same_in_any_order_of_the_photos():
    random = np.random.default_rng(0)
    ages, estimates = random.integers(14, 20, 50), random.uniform(5, 30, 50)
    assert json.dumps(counts_of(estimates, ages)) == json.dumps(counts_of(estimates[::-1], ages[::-1]))


@given(st.integers(0, 10**6), st.integers(0, 400), st.lists(st.floats(1e-6, 0.99), min_size=2, max_size=2))
def test_a_stricter_rate_never_lowers_the_challenge_age(seed, people, rates):
    random = np.random.default_rng(seed)
    ages = random.integers(10, 25, people)
    calibration = Calibration(estimates_by_age=counts_of(ERRORS["heavy tails"](ages, random), ages))
    strict, lax = (calibration.challenge(18, rate) for rate in sorted(rates))
    assert strict.age >= lax.age >= 18


def test_an_older_model_is_cautious_and_never_below_its_own_challenge_age():
    older = Calibration.from_json({"calibrated": True, "minors": 285, "challenge_ages": {"0.01": 55, "0.05": 23}})
    assert [older.challenge(18, rate) for rate in (0.01, 0.05)] == [(55, 0, False), (35, 0, False)]


@pytest.mark.parametrize(
    ("ages", "bias", "expected"),
    [
        (np.arange(13, 21).repeat(30), 5, 18),  # Their errors vanish with the correction.
        (np.arange(1, 6).repeat(50), 5, 30),
        (np.arange(25, 45).repeat(5), 5, 30),
        (np.arange(25, 45).repeat(5), -4.5, 35),
    ],
)
def test_calibrate_lowers_the_challenge_age_only_with_people_near_the_limit(ages, bias, expected):
    spread = Spread(ages + bias + 0.25, np.ones(len(ages)), np.ones(len(ages)))
    calibration = refit(KNOWN, spread, ages.astype(float), np.arange(len(ages)), model().scale)[1]
    stored = Calibration.from_json(json.loads(json.dumps(dataclasses.asdict(calibration))))
    assert stored.challenge(18, 0.01)[::2] == (expected, True)


def model(calibration=KNOWN):
    return ModelInfo(Alignment("none"), calibration, record={"architecture": {"res": 32, "scale": {}}})


def face(age, doubt=None):
    return Age(probabilities=None, age=age, doubt=doubt)


@pytest.mark.parametrize(
    ("answers", "result", "reason"),
    [
        (Answers([face(30)]), "pass", "estimate at or above the challenge age"),
        (Answers([face(29.99)]), "refer", "estimate below the challenge age"),
        (Answers([face(np.nan)]), "refer", "estimate below the challenge age"),
        (Answers([face(70, "no face found")]), "refer", "doubted face: no face found"),
        (Answers([face(70)], [Skipped((0, 0, 9, 9), "too small")]), "refer", "skipped face: too small"),
        (Answers([face(70), face(70)]), "refer", "several faces"),
        (Answers(), "refer", "no face"),
    ],
)
def test_only_one_clear_face_passes(answers, result, reason):
    check = Rule.of(model(), 18, 0.01).decided(answers).age_check
    assert dataclasses.astuple(check) == (result, reason, 30, True)
    assert bool(check) == (result == "pass")


@pytest.mark.parametrize(
    ("limit", "rate"),
    [(limit, 0.01) for limit in (0, 17.5, "18", [18], True)]
    + [(18, rate) for rate in (0, 1, np.nan, "1%", None)]
    + [(None, 0.05)],
)
def test_a_bad_limit_or_rate_is_refused(limit, rate):
    with pytest.raises(UserError, match=r"a whole age|between 0 and 1|needs age_check"):
        Rule.of(model(), limit, rate)


class RedIsAge:
    def predict(self, faces):
        ages = faces[..., 0].mean((1, 2))
        return ModelOutput(Estimate(ages, gaussians(ages, 3)), np.zeros((len(ages), 1)))


def photo_of(age):
    pixels = np.random.default_rng(0).integers(0, 2, (64, 64, 1), np.uint8).repeat(3, axis=2) * 255
    pixels[..., 0] = age
    return pixels


def test_every_format_has_a_decision_for_every_file(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("50.png", "25.png", "gone.png", "gone.mp4")]
    for path, age in zip(paths, (50, 25), strict=False):
        Image.fromarray(photo_of(age)).save(path)

    def printed(*more):
        status = predict.predict_files(
            AgeEstimator(model(), backend=RedIsAge()), flags.parse(["predict", *paths, *more])
        )
        assert status == predict.SOME_UNREADABLE
        return capsys.readouterr().out

    reasons = ["estimate at or above the challenge age", "estimate below the challenge age", *["unreadable"] * 2]
    expected = list(zip(["pass", *["refer"] * 3], reasons, strict=True))
    assert [json.loads(line)["age_check"] for line in printed("--age_check=18", "--format=jsonl").splitlines()] == [
        {"result": result, "reason": reason, "challenge_age": 30, "supported": True} for result, reason in expected
    ]
    rows = csv.DictReader(io.StringIO(printed("--age_check=18", "--format=csv")))
    assert [(row["age_check"], row["age_check_reason"]) for row in rows] == expected
    for line, (result, reason) in zip(printed("--age_check=18").splitlines()[1:], expected, strict=True):
        assert f"{result}: {reason} (30)" in line
    assert "below the cautious challenge age (61)" in printed("--age_check=18", "--false_accepts=0.00001")
    for name in ("table", "jsonl", "csv"):
        assert "age_check" not in printed(f"--format={name}")


def test_photos_and_videos_from_python():
    estimator = AgeEstimator(model(), backend=RedIsAge())
    for age, result in ((50, "pass"), (25, "refer")):
        assert estimator.predict(photo_of(age), age_check=18).age_check.result == result
        assert estimator.predict_video([photo_of(age)] * 5, fps=5, age_check=18).age_check.result == result
    assert estimator.predict(photo_of(50)).age_check is None
