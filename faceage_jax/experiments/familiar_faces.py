"""What rows of a data set are like, as a model's `Familiarity` records and judges it."""

import math

import numpy as np

from faceage_jax.data.dataset import Dataset
from faceage_jax.data.protocols import Indices
from faceage_jax.data.sameness import Codes
from faceage_jax.data.shards import FaceSource
from faceage_jax.faces.quality import Quality, thumbnail
from faceage_jax.scoring.familiarity import Familiarity, Looks, Points

_MOST_PHOTOS = 1000  # More would add nothing.


def record(dataset: Dataset, rows: Indices, embeddings: Points, people: Codes) -> Familiarity:
    """`embeddings` are of `rows`, and `people` of the whole data set."""
    some, faces = _some(rows), FaceSource(dataset.shards)
    return Familiarity.fit(looks(dataset, rows, embeddings), [Quality.of(faces[row]) for row in some], people[some])


def looks(dataset: Dataset, rows: Indices, embeddings: Points) -> Looks:
    """Of an even sample, where there are many."""
    faces = FaceSource(dataset.shards)
    return Looks(_some(embeddings), np.array([thumbnail(faces[row]) for row in _some(rows)]))


def _some(array: np.ndarray) -> np.ndarray:
    return array[:: max(1, math.ceil(len(array) / _MOST_PHOTOS))]
