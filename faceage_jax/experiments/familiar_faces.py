"""Fitting and applying the out-of-distribution check on rows of a data set."""

import math

import numpy as np

from faceage_jax.data.dataset import Dataset
from faceage_jax.data.leakage.graph import Codes
from faceage_jax.data.protocols import Indices
from faceage_jax.data.shards import FaceSource
from faceage_jax.distribution import Examined
from faceage_jax.faces.quality import Quality, thumbnail
from faceage_jax.scoring.familiarity import Familiarity, Looks, Points

_MOST_PHOTOS = 1000  # More would add nothing.


def record(dataset: Dataset, rows: Indices, embeddings: Points, people: Codes) -> Familiarity:
    """Fits the check to `rows`. `embeddings` belong to those rows, and `people` to the whole data set."""
    seen, qualities = measured(dataset, rows, embeddings)
    return Familiarity.fit(seen, qualities, people[_some(rows)])


def flags(familiarity: Familiarity, dataset: Dataset, rows: Indices, examined: Examined) -> np.ndarray:
    """Returns which faces are out of distribution."""
    looks, _ = measured(dataset, rows, examined.embedding)
    return familiarity.for_each(_some(examined.estimate.age), lambda layer: layer.unlike(looks))


def measured(dataset: Dataset, rows: Indices, embeddings: Points) -> tuple[Looks, list[Quality]]:
    """Returns the features and the quality of the faces, or of an even sample if there are many."""
    faces = map(FaceSource(dataset.shards).__getitem__, _some(rows))
    both = [(thumbnail(face), Quality.of(face)) for face in faces]
    return Looks(_some(embeddings), np.array([small for small, _ in both])), [quality for _, quality in both]


def _some(array: np.ndarray) -> np.ndarray:
    return array[:: max(1, math.ceil(len(array) / _MOST_PHOTOS))]
