"""Runs a backbone's frozen part once for each image, and serves the cached features in place of the image."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Generator, Sequence
from typing import Any

import jax
import numpy as np
import tqdm

from faceage_jax import wording
from faceage_jax.data.pipeline import Pipeline
from faceage_jax.data.protocols import Indices
from faceage_jax.distributed import hosts, interrupts, mesh
from faceage_jax.errors import Preempted
from faceage_jax.io import files
from faceage_jax.models import target
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import Architecture, Images
from faceage_jax.models.weights import Arrays, frozen_names, model_with
from faceage_jax.runtime import parallel
from faceage_jax.stored.feature_cache import FeatureCache

REVISION = 2  # Change it with anything that changes what one of our backbones computes from given weights.
_MEMORY = 2 << 30  # Bytes of features to hold. The rest are read from the disk for each batch.

log = logging.getLogger(__name__)


def fill_cache(
    cache: FeatureCache, keys: Sequence[str], what: str, compute: Callable[[Indices], Generator[np.ndarray, None, None]]
) -> None:
    """Computes the entries that any host lacks. Every host calls it, and ends up with all of them.

    `compute` receives the positions of those entries in `keys`, and yields their values in batches.
    """
    lacking = hosts.gather([position for position, key in enumerate(keys) if cache.get(key) is None])
    if not (missing := sorted(set().union(*lacking))):
        return
    log.info("Computing the %s of %s. This is done only once.", what, wording.count_of(len(missing), "image"))
    quiet = not log.isEnabledFor(logging.INFO)
    bar = tqdm.tqdm(total=len(missing), unit="image", delay=5, mininterval=5, disable=quiet)
    with bar, contextlib.closing(compute(np.array(missing))) as batches:
        positions = iter(missing)
        for batch in batches:
            for value, position in zip(batch, positions, strict=False):  # The last batch may be padded.
                cache.put(keys[position], value.tobytes())
                bar.update()
            if any(hosts.gather(interrupts.terminated.is_set())):
                raise Preempted(f"Stopped by SIGTERM. The {what} so far are cached. Run the same command to continue.")


class FrozenFeatures:
    def __init__(
        self, architecture: Architecture, arrays: Arrays, compute: Compute, images: Pipeline, folder: str
    ) -> None:
        self._arrays = {name: arrays[name] for name in sorted(frozen_names(architecture))}
        self._images, self._function = images, _frozen_part(architecture, compute)
        self._on_all_devices = mesh.jit(self._function, mesh.all_devices(), (False, True))
        self._keys: dict[tuple[int, int], str] = {}

        contents = parallel.map_in_threads(_digest, self._arrays.values())
        self.digest = files.fingerprint(dict(zip(self._arrays, contents, strict=True)))
        settings = architecture.to_json()["backbone"], architecture.res, architecture.train_blocks, compute.name
        about = (
            f"{architecture.backbone}, {architecture.res} px, train_blocks={architecture.train_blocks}, {compute.name}"
        )
        self._cache = FeatureCache(folder, files.fingerprint([REVISION, self.digest, settings]), about, _MEMORY)

    @property
    def pipeline(self) -> Pipeline:
        return dataclasses.replace(self._images, features=self._get)

    def fill(self, rows: Indices, views: int = 1) -> None:
        """Makes sure that the features of these rows are cached. Every host calls it."""
        new = [(row, view) for row in rows.tolist() for view in range(views) if (row, view) not in self._keys]
        # The key is a hash of the pixels that the model sees, so no entry can be stale.
        digests = parallel.map_in_threads(lambda image: _digest(self._images.picture(*image)), new)
        keys = hosts.together(lambda: list(digests))

        def compute(missing: Indices) -> Generator[np.ndarray, None, None]:
            arrays = mesh.replicate(self._arrays)
            batch = jax.device_count() * (8 if jax.default_backend() == "cpu" else 64)
            with dataclasses.replace(self._images, batch=batch).evaluation(*np.array(new)[missing].T) as batches:
                yield from (np.asarray(self._on_all_devices(arrays, mesh.shard(images))) for images in batches)

        fill_cache(self._cache, keys, "frozen features", compute)
        self._keys.update(zip(new, keys, strict=True))

    def _get(self, row: int, view: int) -> np.ndarray:
        if (content := self._cache.get(key := self._keys[row, view])) is None:  # Neither memory nor disk had room.
            self._cache.put(key, content := np.asarray(self._alone(self._images.picture(row, view)[None])).tobytes())
        return np.frombuffer(content, np.float32).reshape(self.shape)

    @functools.cached_property
    def _alone(self) -> Callable[[np.ndarray], Any]:
        return functools.partial(target.jit(self._function), jax.device_put(self._arrays, jax.local_devices()[0]))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of one image's features."""
        res = self._images.res
        return jax.eval_shape(self._function, self._arrays, np.zeros((1, res, res, 3), np.uint8)).shape[1:]


@functools.cache
def _frozen_part(architecture: Architecture, compute: Compute) -> Callable[[Arrays, Images], Any]:
    return lambda arrays, images: model_with(architecture, compute, arrays).frozen_part(images)


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:32]
