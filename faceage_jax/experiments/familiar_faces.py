"""The record of what a model's calibration faces are like, from rows of a data set."""

import numpy as np

from faceage_jax.data.dataset import Dataset
from faceage_jax.data.protocols import Indices
from faceage_jax.data.sameness import Codes
from faceage_jax.data.shards import FaceSource
from faceage_jax.faces.quality import Quality
from faceage_jax.scoring.familiarity import MOST_PHOTOS, Embeddings, Familiarity


def record(dataset: Dataset, rows: Indices, embeddings: Embeddings, people: Codes) -> Familiarity:
    """`embeddings` are of `rows`, and `people` of the whole data set."""
    some, faces = np.arange(len(rows))[:: -(-len(rows) // MOST_PHOTOS) or 1], FaceSource(dataset.shards)
    return Familiarity.fit(embeddings[some], [Quality.of(faces[row]) for row in rows[some]], people[rows[some]])
