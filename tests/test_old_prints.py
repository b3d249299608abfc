"""The correction for scans of old prints. test_shipped.py runs it on real photos."""

import dataclasses

import numpy as np
import pytest
import scipy

from faceage_jax.ages import AgeScale
from faceage_jax.distribution import Estimate, ModelOutput
from faceage_jax.scoring.old_prints import PrintCorrection, PrintEffect
from faceage_jax.stored import model_info, run_migrations

SCALE = AgeScale()


def output_of(ages, scores):
    density = scipy.stats.norm.pdf(SCALE.bins, np.array(ages)[:, None], 1.5)
    return ModelOutput(Estimate(np.array(ages, float), density / density.sum(1, keepdims=True)), np.c_[scores])


def test_a_print_becomes_younger_and_wider_and_another_photo_stays():
    output = output_of([20, 60, 20], [50.0, 50.0, -50.0])
    age, probabilities = PrintCorrection((1.0,), 0.0)(output, SCALE)
    assert age == pytest.approx([0.65 * 20, 60 - 0.35 * 25, 20], abs=0.1)
    deviation = scipy.stats.rv_discrete(values=(SCALE.bins, probabilities[1])).std()
    assert deviation == pytest.approx(np.hypot(1.5, 0.8 * 61**0.5), abs=0.01)
    np.testing.assert_allclose(probabilities[2], output.estimate.probabilities[2], atol=1e-12)


def test_the_distribution_is_mixed_by_the_classifiers_probability():
    random = np.random.default_rng(0)
    output = output_of(random.uniform(0, 122, 200), random.normal(0, 3, (200, 2)))
    age, probabilities = PrintCorrection((1.0, -2.0), 0.5)(output, SCALE)
    share = scipy.special.expit(output.embedding @ [1, -2] - 0.5)[:, None]
    apparent = output.estimate.probabilities
    true = apparent @ PrintEffect().true_ages(SCALE)
    np.testing.assert_allclose(probabilities, apparent + share * (true - apparent), atol=1e-6)
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-6)
    assert (age <= output.estimate.age + 0.5).all()  # So it lets no more minors through an age check.


def test_it_precedes_the_bias_correction_which_calibrate_extends():
    fast = model_info.load("fast")
    model, output = dataclasses.replace(fast, old_prints=PrintCorrection((1.0,), 0.0)), output_of([60], [50.0])
    assert model.corrected(output).age == pytest.approx(fast.correction.corrected(np.array([51.25])), abs=0.1)


@pytest.mark.parametrize(("field", "digest"), [("init", "16b4ea00b185fe12"), ("teacher", "3258954ba5473c77")])
def test_a_run_that_began_with_the_uncorrected_fast_keeps_it(field, digest):
    retired = model_info.load(run_migrations.model_of({"identity": {field: digest}}, field, "fast"))
    assert retired.old_prints is None
    assert model_info.checked_arrays(retired.locate(model_info.WEIGHTS), retired.record["weights_sha256"])
    assert retired.digest != model_info.load("fast").digest
