"""Serves batches with Grain. A batch is a function of the seed and the step, whatever the number of hosts."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import grain
import numpy as np
from jaxtyping import Float, UInt8

from faceage_jax.ages import Ranges
from faceage_jax.data import input_processes
from faceage_jax.data.augment import Augmentation
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.protocols import Indices
from faceage_jax.data.shards import FaceSource
from faceage_jax.faces.align import Alignment, model_input
from faceage_jax.faces.box import Box
from faceage_jax.faces.decode import Rgb

Images = UInt8[np.ndarray, "batch res res 3"]
SoftTargets = Float[np.ndarray, "rows bins"]  # A teacher's distribution, times its share of each row's loss.


class Batch(NamedTuple):
    images: Images
    labels: Ranges
    soft_targets: SoftTargets | None = None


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
    augment: Augmentation = dataclasses.field(default_factory=Augmentation)
    # For a frozen backbone: the features of a row's view, which are served in place of the picture.
    features: Callable[[int, int], np.ndarray] | None = None
    views: int = 1
    processes: int = 0  # They make the training batches in place of the threads.
    also: Sequence[Dataset] = ()  # Their rows are numbered on from those of `dataset`.

    @contextlib.contextmanager
    def training(
        self, rows: Indices, labels: Ranges, steps: range, seed: int, soft_targets: SoftTargets | None = None
    ) -> Iterator[Iterator[Batch]]:
        """Yields a batch for each of `steps`, cut from one endless stream that is reshuffled on every pass."""
        stream = grain.MapDataset.source(rows.tolist()).shuffle(seed).repeat()
        # Each process gets a copy of what `load` refers to, so that leaves out `self` and all tables of rows.
        features, views, face, augment, res = self.features, self.views, self._face, self.augment, self.res
        places_of, tight = self._places, self._tight_box

        def draw(row: int, place: int) -> np.ndarray:
            if features:  # Each pass shows the next view.
                return features(row, (row + place // len(rows)) % views)
            return augment(face(row), res, np.random.default_rng([seed, place]), tight)

        def load(step: int) -> tuple[Images, list[int]]:
            places = places_of(step)
            chosen = [stream[place] for place in places]
            return np.stack(list(map(draw, chosen, places))), chosen

        spawns = self.processes and steps
        with input_processes.loaded(load, steps, self.processes) if spawns else self._prefetched(load, steps) as loaded:
            yield (
                Batch(images, labels[own], None if soft_targets is None else soft_targets[own])
                for images, own in loaded
            )

    def evaluation(
        self, rows: Indices, views: Indices | None = None
    ) -> contextlib.AbstractContextManager[Iterator[Images]]:
        """Yields batches of `rows` in order, by default in their first view. Zeros fill the last batch."""
        read = self.features or self.picture
        wanted = list(zip(rows.tolist(), (0 * rows if views is None else views).tolist(), strict=True))
        blank = np.zeros_like(read(*wanted[0]))

        def load(step: int) -> Images:
            return np.stack([read(*wanted[place]) if place < len(wanted) else blank for place in self._places(step)])

        return self._prefetched(load, range(math.ceil(len(rows) / self.batch)))

    def example(self, row: int) -> np.ndarray:
        """Returns one entry of a batch."""
        return (self.features or self.picture)(row, 0)

    def picture(self, row: int, view: int) -> Rgb:
        """Returns a view of a face. View 0 is the centre crop, and no view depends on the seed or the fold."""
        if not view:
            return model_input(self._face(row), self.res)
        random = np.random.default_rng([int(self._digests[row], 16), view])
        return self.augment(self._face(row), self.res, random, self._tight_box)

    @functools.cached_property
    def _digests(self) -> list[str]:
        return [row.digest for dataset in (self.dataset, *self.also) for row in dataset.rows]

    @functools.cached_property
    def _face(self) -> Callable[[int], Rgb]:
        """Returns a function that reads the face of a row, in the model's alignment."""
        sets = self.dataset, *self.also
        sources = [(FaceSource(one.shards), one.description.alignment.window(self.alignment)) for one in sets]
        starts = [0, *itertools.accumulate(len(one.rows) for one in sets)]
        found = np.array([row.face_found for one in sets for row in one.rows])

        def face(row: int) -> Rgb:
            which = bisect.bisect_right(starts, row) - 1
            (faces, window), index = sources[which], row - starts[which]
            # Where no face was found, prediction takes the photo whole too.
            return faces[index][window] if found[row] else faces[index]

        return face

    @property
    def _tight_box(self) -> Box | None:
        return None if self.alignment.method == "none" else self.alignment.tight_box

    @property
    def _places(self) -> Callable[[int], range]:
        """Returns a function that gives this host's positions in the stream for a step."""
        batch, share = self.batch, self.batch // self.hosts
        first = self.host * share
        return lambda step: range(step * batch + first, step * batch + first + share)

    @contextlib.contextmanager
    def _prefetched[Loaded](self, load: Callable[[int], Loaded], steps: range) -> Iterator[Iterator[Loaded]]:
        # Elements are whole batches here, so Grain's default buffer of 500 would be gigabytes.
        options = grain.ReadOptions(num_threads=self.workers, prefetch_buffer_size=self.workers + 1)
        batches = iter(grain.MapDataset.range(steps.start, steps.stop).map(load).to_iter_dataset(options))
        with contextlib.closing(batches):
            yield batches
