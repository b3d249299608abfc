import dataclasses

import numpy as np
import pytest
import scipy.spatial
from support import normal

from faceage_jax.faces.quality import Quality
from faceage_jax.scoring import out_of_distribution
from faceage_jax.scoring.out_of_distribution import Gaussian, OodFeatures, OodRecord, Probe

MIXING = normal(0, 4, 60)
SHARP = Quality(0.45, 230)


def faces(seed, count):
    return normal(seed, count, 4) @ MIXING + 0.5 * normal(seed + 1000, count, 60)


def features(seed, count):
    return OodFeatures(faces(seed, count), faces(seed + 500, count))


def test_distances_are_those_of_the_gaussian_with_a_full_covariance():
    gaussian, others = Gaussian.fit(own := faces(1, 200).astype(float)), faces(2, 5)
    values, vectors = np.linalg.eigh(np.cov(own / gaussian.deviation, rowvar=False, bias=True))
    values[:-8] = values[:-8].mean()
    inverse = vectors / values @ vectors.T
    expected = scipy.spatial.distance.cdist(
        others / gaussian.deviation, [own.mean(0) / gaussian.deviation], "mahalanobis", VI=inverse
    )
    np.testing.assert_allclose(gaussian.distances(others), expected[:, 0], rtol=1e-4)


@pytest.mark.parametrize("count", [20, 100])
def test_few_in_distribution_faces_and_most_others_are_outliers(count):
    fits = [OodRecord.fit(features(seed, count), [SHARP] * count, np.arange(count) // 2) for seed in range(10)]
    assert np.mean([fit.is_outlier(features(99, 300)) for fit in fits]) < 0.08
    for kind in OodFeatures._fields:
        others = features(99, 300)._replace(**{kind: faces(7, 300) + normal(5, 1, 60)})
        assert np.mean([fit.is_outlier(others) for fit in fits]) > 0.7


def test_a_face_is_poor_only_beside_the_calibrations_own():
    small = Quality(0.2, 230)
    sharp, coarse = (OodRecord.fit(features(1, 50), [quality] * 50, np.arange(50)) for quality in (SHARP, small))
    assert (
        sharp.widening(SHARP)
        == coarse.widening(small)
        == 1
        < sharp.widening(small)
        < sharp.widening(Quality(0.17, 230))
    )
    assert sharp.widening(Quality(0.45, 70)) > 1


def test_a_few_outliers_are_no_cause_for_a_note():
    assert not out_of_distribution.note(1, 1)
    assert not out_of_distribution.note(60, 1000)
    assert "60% of the faces" in out_of_distribution.note(12, 20)


def test_a_stored_probe_flags_faces_in_its_own_layer_only():
    plain, new = OodRecord.fit(features(1, 100), [SHARP] * 100, np.arange(100)), features(2, 200)
    probed = dataclasses.replace(plain, probe=Probe(np.eye(60)[3], np.array([0.5])))
    layers = OodRecord.from_stored(*dataclasses.replace(plain, ages=((20, 30),), elsewhere=probed).to_stored())
    assert layers.at(25).is_outlier(new).tolist() == plain.is_outlier(new).tolist()
    assert layers.at(50).is_outlier(new).tolist() == (plain.is_outlier(new) | (new.embeddings[:, 3] > 0.5)).tolist()
