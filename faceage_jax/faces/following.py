"""Following each face through a video, and keeping a few good sightings of it."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator

import cv2
import numpy as np
from jaxtyping import Float

from faceage_jax.faces.decode import Decoded
from faceage_jax.faces.quality import NOT_HUMAN
from faceage_jax.faces.sightings import Sighter, Sighting
from faceage_jax.faces.video import Frame

KEPT = 5
GLANCE, _SEARCH, _PATIENCE = 0.2, 1.0, 1.5  # Seconds: between looks, between full searches, and until a face is gone.
_REACH = 1.2  # How far a face may move between two sightings, in its own sizes.
_ALIKE = 0.6  # The least correlation of two sightings in a row. It parts two people where a cut swaps them.


@dataclasses.dataclass(eq=False)
class Trail:
    last: Sighting
    path: list[tuple[float, ...]] = dataclasses.field(default_factory=list)  # The second, then the box.
    kept: list[tuple[float, Sighting]] = dataclasses.field(default_factory=list)
    reasons: collections.Counter[str | None] = dataclasses.field(default_factory=collections.Counter)

    @property
    def unfit(self) -> str | None:
        """Seen often enough, even a dog passes once."""
        if self.reasons[None] > self.reasons[NOT_HUMAN] / 2:
            return None
        return max(filter(None, self.reasons), key=self.reasons.__getitem__)

    def add(self, second: float, sighting: Sighting) -> None:
        """Of the two kept sightings that are closest in time, the worse goes, so the rest span the trail."""
        self.last = sighting
        self.reasons[sighting.unfit] += 1
        self.path.append((second, *sighting.box))
        self.kept.append((second, sighting))
        if len(self.kept) > KEPT:
            unfit = [at for at, (_, kept) in enumerate(self.kept) if kept.unfit]
            closest = int(np.diff([time for time, _ in self.kept]).argmin())
            del self.kept[min(unfit or (closest, closest + 1), key=lambda at: _merit(self.kept[at][1]))]

    def distance(self, sighting: Sighting) -> float:
        """Infinite for someone else."""
        (one, size), (other, other_size) = _place(self.last), _place(sighting)
        moved = abs(one - other) / size
        near = moved < _REACH and 0.5 < size / other_size < 2
        return moved if near and _look(self.last) @ _look(sighting) > _ALIKE else math.inf


def trails(frames: Iterable[Frame], sighter: Sighter) -> Iterator[Trail]:
    """Each as soon as it ends."""
    live: list[Trail] = []
    glanced = searched = -math.inf
    for second, pixels in frames:
        if 0 <= second - glanced < GLANCE - 1e-3:
            continue
        at_a_glance = 0 <= second - searched < _SEARCH - 1e-3
        glanced, searched = second, searched if at_a_glance else second
        _extend(live, second, sighter.every_face(Decoded(pixels()), at_a_glance))
        for trail in [trail for trail in live if abs(second - trail.path[-1][0]) > _PATIENCE]:
            live.remove(trail)
            yield trail
    yield from live


def _extend(live: list[Trail], second: float, sightings: list[Sighting]) -> None:
    pairs = [(trail.distance(sighting), trail, at) for trail in live for at, sighting in enumerate(sightings)]
    owners: dict[int, Trail] = {}
    for distance, trail, at in sorted(pairs, key=lambda pair: pair[0]):
        if distance < math.inf and at not in owners and trail not in owners.values():
            owners[at] = trail
    for at, sighting in enumerate(sightings):
        if at not in owners:
            live.append(owners.setdefault(at, Trail(sighting)))
        owners[at].add(second, sighting)


def _merit(sighting: Sighting) -> float:
    return sighting.quality.detail + 5 * (sighting.score or 0)


def _place(sighting: Sighting) -> tuple[complex, float]:
    x, y, width, height = sighting.box
    return complex(x + width / 2, y + height / 2), max(1, math.sqrt(width * height))


def _look(sighting: Sighting) -> Float[np.ndarray, " values"]:
    small = cv2.resize(sighting.crop, (14, 14), interpolation=cv2.INTER_AREA).astype(np.float32)
    centred = (small - small.mean((0, 1), keepdims=True)).ravel()
    return centred / (np.linalg.norm(centred) + 1e-6)
