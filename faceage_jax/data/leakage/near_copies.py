"""Each stored face's likeness, worked out once and kept beside the shards."""

import contextlib
import functools
import io
import logging
from collections.abc import Sequence

import numpy as np
from etils import epath
from jaxtyping import UInt8

from faceage_jax import files, parallel
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.leakage.perceptual_hash import SIZE, likeness
from faceage_jax.data.leakage.search import Pairs, near_pairs

Likenesses = UInt8[np.ndarray, "faces size"]

log = logging.getLogger(__name__)


@functools.lru_cache(maxsize=32)  # Shards never change.
def likenesses(shards: epath.Path, count: int) -> Likenesses:
    path = shards / "likeness.npz"
    with contextlib.suppress(Exception):  # Missing or damaged, it only costs the time to make it again.
        return np.load(io.BytesIO(path.read_bytes()))["likeness"].reshape(count, -1)

    from faceage_jax.data.shards import FaceSource  # Prediction reads this module, and needs no TFDS.

    log.info("Looking for near-copies among %s faces", f"{count:,}")
    faces, content = FaceSource(shards), io.BytesIO()
    made = b"".join(parallel.map_in_threads(lambda index: likeness(faces[index]), range(count)))
    np.savez(content, likeness=(table := np.frombuffer(made, np.uint8).reshape(count, -1)))
    with contextlib.suppress(OSError):  # A data folder may be read-only.
        files.write_atomically(path, content.getvalue())
    return table


def copies_among(datasets: Sequence[Dataset]) -> Pairs:
    """Pairs of near-copies, with the rows of `datasets` numbered one after another. Drawings have none."""

    def of(dataset: Dataset) -> Likenesses:
        count = len(dataset.rows)
        return np.zeros((count, SIZE), np.uint8) if dataset.description.synthetic else likenesses(dataset.shards, count)

    return near_pairs(np.concatenate(list(map(of, datasets))))
