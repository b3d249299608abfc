"""Keeps a data set's perceptual hashes beside its shards, and finds near-copies with them."""

import contextlib
import functools
import io
import logging
import zipfile
from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath

from faceage_jax.data.dataset import Damaged, Dataset
from faceage_jax.data.leakage.perceptual_hash import FACE, FACE_HASHES, FACE_V1, PHOTO, SCENE, SIZE
from faceage_jax.data.leakage.search import Hashes, Pairs, near_pairs
from faceage_jax.io import files
from faceage_jax.runtime import parallel

# The kinds of hash that are compared, and the bits of 512 in which copies may differ. Strangers differ in about 230.
# Two scenes are never compared, because a fixed camera shows different people in nearly the same scene.
THRESHOLDS = {(FACE_V1, FACE_V1): 96, (FACE, FACE): 96, (PHOTO, PHOTO): 48, (PHOTO, SCENE): 48, (SCENE, PHOTO): 48}

log = logging.getLogger(__name__)


def copies_among(datasets: Sequence[Dataset]) -> Pairs:
    """Finds the pairs of near-copies. The rows of `datasets` are numbered one after another."""
    kinds = {kind for dataset in datasets for kind in dataset.hash_kinds}
    return matches({kind: np.concatenate([hashes_of(dataset, kind) for dataset in datasets]) for kind in kinds})


def matches(ones: Mapping[str, Hashes], others: Mapping[str, Hashes] | None = None) -> Pairs:
    """Finds the near-copies between two tables of hashes by kind, or within one."""
    found = [np.empty((0, 2), int)]
    for (one, other), threshold in THRESHOLDS.items():
        if one in ones and other in (table := ones if others is None else others):
            found.append(near_pairs(ones[one], None if others is None and one == other else table[other], threshold))
    return np.concatenate(found)


def hashes_of(dataset: Dataset, kind: str) -> Hashes:
    if dataset.description.synthetic or kind not in dataset.hash_kinds:
        return np.zeros((len(dataset.rows), SIZE), np.uint8)
    return _load(dataset.shards, kind, len(dataset.rows), not dataset.hidden_count)


@functools.lru_cache(maxsize=64)  # Shards never change.
def _load(shards: epath.Path, kind: str, count: int, faces_as_hashed: bool) -> Hashes:
    """Reads the stored hashes. Face hashes that are missing or damaged are computed again, if that is possible."""
    try:
        return np.load(io.BytesIO((shards / f"{kind}.npz").read_bytes()))[kind].reshape(count, SIZE)
    except (FileNotFoundError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        if kind not in FACE_HASHES or not faces_as_hashed:
            raise Damaged(shards / f"{kind}.npz", error) from error

    from faceage_jax.data.shards import FaceSource  # Prediction imports this module, and needs no TFDS.

    log.info("Looking for near-copies among %s faces", f"{count:,}")
    faces = FaceSource(shards)
    hashes = as_hashes(list(parallel.map_in_threads(lambda index: FACE_HASHES[kind](faces[index]), range(count))))
    with contextlib.suppress(OSError):  # A data folder may be read-only.
        save(shards, kind, hashes)
    return hashes


def save(shards: epath.Path, kind: str, hashes: Hashes) -> None:
    np.savez(content := io.BytesIO(), **{kind: hashes})  # type: ignore[arg-type]
    files.write_atomically(shards / f"{kind}.npz", content.getvalue())


def as_hashes(hashes: Sequence[bytes]) -> Hashes:
    return np.frombuffer(b"".join(hashes), np.uint8).reshape(-1, SIZE)
