"""Running a backbone's frozen part once for each picture, and serving the result in place of the picture."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable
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


class FrozenFeatures:
    def __init__(
        self, architecture: Architecture, arrays: Arrays, compute: Compute, pictures: Pipeline, folder: str
    ) -> None:
        self._arrays = {name: arrays[name] for name in sorted(frozen_names(architecture))}
        self._pictures, self._function = pictures, _frozen_part(architecture, compute)
        self._keys: dict[tuple[int, int], str] = {}
        self._held: dict[str, bytes] = {}

        contents = parallel.map_in_threads(_digest, self._arrays.values())
        self.digest = files.fingerprint(dict(zip(self._arrays, contents, strict=True)))
        settings = architecture.to_json()["backbone"], architecture.res, architecture.train_blocks, compute.name
        about = (
            f"{architecture.backbone}, {architecture.res} px, train_blocks={architecture.train_blocks}, {compute.name}"
        )
        self._cache = FeatureCache(folder, files.fingerprint([REVISION, self.digest, settings]), about)

    @property
    def pipeline(self) -> Pipeline:
        return dataclasses.replace(self._pictures, features=self._get)

    def fill(self, rows: Indices, views: int = 1) -> None:
        """Computes what any host lacks, on all devices. Every host calls it, and ends up with it all."""
        wanted = [(row, view) for row in rows.tolist() for view in range(views)]
        new = [picture for picture in wanted if picture not in self._keys]
        lacking = hosts.gather(hosts.together(lambda: self._lacking(new)))
        missing = [new[place] for place in sorted(set().union(*lacking))]
        if not missing:
            return
        log.info("Computing the frozen features of %s, once", wording.count_of(len(missing), "picture"))
        compiled, arrays = mesh.jit(self._function, mesh.all_devices(), (False, True)), mesh.replicate(self._arrays)
        reader = dataclasses.replace(
            self._pictures, batch=jax.device_count() * (8 if jax.default_backend() == "cpu" else 64)
        )
        with progress_bar(len(missing)) as bar, reader.evaluation(*np.array(missing).T) as batches:
            for start, images in zip(range(0, len(missing), reader.batch), batches, strict=True):
                if any(hosts.gather(interrupts.is_terminated())):
                    raise Preempted("Stopped by SIGTERM. The features so far are cached, and the same command goes on.")
                computed = np.asarray(compiled(arrays, mesh.shard(images)))
                for picture, features in zip(missing[start : start + reader.batch], computed, strict=False):
                    self._keep(self._keys[picture], features.tobytes())
                    bar.update()

    def _lacking(self, pictures: list[tuple[int, int]]) -> list[int]:
        """Places in `pictures`. Each is known by the pixels that the model sees, so no entry can be stale."""
        keys = parallel.map_in_threads(lambda picture: _digest(self._pictures.picture(*picture)), pictures)
        self._keys.update(zip(pictures, keys, strict=True))
        return [place for place, picture in enumerate(pictures) if self._read(self._keys[picture]) is None]

    def _get(self, row: int, view: int) -> np.ndarray:
        key = self._keys[row, view]
        if (content := self._read(key)) is None:  # Neither the memory nor the disk had room.
            self._keep(key, content := np.asarray(self._alone(self._pictures.picture(row, view)[None])).tobytes())
        return np.frombuffer(content, np.float32).reshape(self.shape)

    def _read(self, key: str) -> bytes | None:
        if key not in self._held and (content := self._cache.get(key)):
            return self._hold(key, content)
        return self._held.get(key)

    def _keep(self, key: str, content: bytes) -> None:
        self._cache.put(key, self._hold(key, content))

    def _hold(self, key: str, content: bytes) -> bytes:
        if len(self._held) * len(content) < _MEMORY:
            self._held[key] = content
        return content

    @functools.cached_property
    def _alone(self) -> Callable[[np.ndarray], Any]:
        compiled = target.jit(self._function)
        return functools.partial(compiled, jax.device_put(self._arrays, jax.local_devices()[0]))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        """The shape of one picture's features."""
        res = self._pictures.res
        return jax.eval_shape(self._function, self._arrays, np.zeros((1, res, res, 3), np.uint8)).shape[1:]


def progress_bar(pictures: int) -> tqdm.tqdm:
    return tqdm.tqdm(total=pictures, unit="picture", delay=5, mininterval=5, disable=not log.isEnabledFor(logging.INFO))


@functools.cache
def _frozen_part(architecture: Architecture, compute: Compute) -> Callable[[Arrays, Images], Any]:
    return lambda arrays, images: model_with(architecture, compute, arrays).frozen_part(images)


def _digest(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:32]
