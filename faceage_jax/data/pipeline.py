"""Batches from Grain. A batch is a function of the seed and the step, whatever the number of hosts."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import grain
import numpy as np
from jaxtyping import UInt8

from faceage_jax.ages import Ranges
from faceage_jax.data.augment import Augmentation
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.protocols import Indices
from faceage_jax.data.shards import FaceSource
from faceage_jax.faces.align import Alignment, model_input
from faceage_jax.faces.decode import Rgb

Images = UInt8[np.ndarray, "batch res res 3"]
Loaded = TypeVar("Loaded")


class Batch(NamedTuple):
    images: Images
    labels: Ranges


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Yields this host's share of each global batch."""

    dataset: Dataset
    alignment: Alignment  # The model's, which may be closer than the data set's.
    res: int
    batch: int
    host: int = 0
    hosts: int = 1
    workers: int = 1

    def training(
        self, rows: Indices, labels: Ranges, steps: range, seed: int, augment: Augmentation
    ) -> contextlib.AbstractContextManager[Iterator[Batch]]:
        """A batch for each of `steps`, cut from one endless stream that is reshuffled on every pass."""
        face = self._face_reader()
        stream = grain.MapDataset.source(rows.tolist()).shuffle(seed).repeat()

        def load(step: int) -> Batch:
            places = self._places(step)
            chosen = [stream[place] for place in places]
            images = [
                augment(face(row), self.res, np.random.default_rng([seed, place]))
                for row, place in zip(chosen, places, strict=True)
            ]
            return Batch(np.stack(images), labels[chosen])

        return self._prefetched(load, steps)

    def evaluation(self, rows: Indices) -> contextlib.AbstractContextManager[Iterator[Images]]:
        """`rows` in order, centre-cropped. Black images fill the last batch."""
        face = self._face_reader()

        def load(step: int) -> Images:
            places = self._places(step)
            images = np.zeros((len(places), self.res, self.res, 3), np.uint8)
            for slot, row in enumerate(rows[places.start : places.stop]):
                images[slot] = model_input(face(row), self.res)
            return images

        return self._prefetched(load, range(math.ceil(len(rows) / self.batch)))

    def _face_reader(self) -> Callable[[int], Rgb]:
        faces, window = FaceSource(self.dataset.shards), self.dataset.description.alignment.window(self.alignment)
        # Where no face was found, prediction takes the photo whole too.
        return lambda row: faces[row][window] if self.dataset.rows[row].face_found else faces[row]

    def _places(self, step: int) -> range:
        share = self.batch // self.hosts
        first = step * self.batch + self.host * share
        return range(first, first + share)

    @contextlib.contextmanager
    def _prefetched(self, load: Callable[[int], Loaded], steps: range) -> Iterator[Iterator[Loaded]]:
        # Elements are whole batches here, so Grain's default buffer of 500 would be gigabytes.
        options = grain.ReadOptions(num_threads=self.workers, prefetch_buffer_size=self.workers + 1)
        batches = iter(grain.MapDataset.range(steps.start, steps.stop).map(load).to_iter_dataset(options))
        with contextlib.closing(batches):
            yield batches
