"""Fits and applies the out-of-distribution check on rows of a data set."""

import math

import numpy as np

from faceage_jax.data.dataset import Dataset
from faceage_jax.data.leakage.graph import Codes
from faceage_jax.data.protocols import Indices
from faceage_jax.data.shards import FaceSource
from faceage_jax.distribution import ModelOutput
from faceage_jax.faces.quality import Quality, thumbnail
from faceage_jax.scoring.out_of_distribution import OodFeatures, OodRecord, Points

_MOST_PHOTOS = 1000  # More would add nothing.


def record(dataset: Dataset, rows: Indices, embeddings: Points, people: Codes) -> OodRecord:
    """Fits the check to `rows`. `embeddings` belong to those rows, and `people` to the whole data set."""
    features, qualities = measured(dataset, rows, embeddings)
    return OodRecord.fit(features, qualities, people[_sample(rows)])


def flags(ood: OodRecord, dataset: Dataset, rows: Indices, output: ModelOutput) -> np.ndarray:
    """Returns which faces are out of distribution."""
    features, _ = measured(dataset, rows, output.embedding)
    return ood.for_each(_sample(output.estimate.age), lambda layer: layer.is_outlier(features))


def measured(dataset: Dataset, rows: Indices, embeddings: Points) -> tuple[OodFeatures, list[Quality]]:
    """Returns the features and the quality of the faces, or of an even sample if there are many."""
    faces = map(FaceSource(dataset.shards).__getitem__, _sample(rows))
    both = [(thumbnail(face), Quality.of(face)) for face in faces]
    return OodFeatures(_sample(embeddings), np.array([small for small, _ in both])), [quality for _, quality in both]


def _sample(array: np.ndarray) -> np.ndarray:
    return array[:: max(1, math.ceil(len(array) / _MOST_PHOTOS))]
