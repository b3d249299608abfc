"""Tracks each face through a video, and keeps a few good detections of it."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator

import cv2
import numpy as np
from jaxtyping import Float

from faceage_jax.faces.crops import FaceCrop, FaceCropper
from faceage_jax.faces.decode import Decoded
from faceage_jax.faces.quality import NOT_HUMAN
from faceage_jax.faces.video import Frame

KEPT = 5
# Seconds: between searches, between searches that include small faces, and until an unseen face's track ends.
SEARCH_INTERVAL, _FULL_SEARCH, _MAX_UNSEEN = 0.2, 1.0, 1.5
_MAX_SPEED, _MAX_STEP = 7, 4  # How far a face may move in a second, and between two detections, in face sizes.
# How much its appearance may change between two detections, as 1 minus their correlation. A face that has been steady
# is allowed less, which separates two people when a cut swaps them.
_LEAST_CHANGE, _MOST_CHANGE = 0.12, 0.4


@dataclasses.dataclass(eq=False)
class Tracklet:
    last: FaceCrop
    last_searched: float = 0  # The second at which the frame of `last` appeared.
    path: list[tuple[float, ...]] = dataclasses.field(default_factory=list)  # The second, then the box.
    kept: list[tuple[float, FaceCrop]] = dataclasses.field(default_factory=list)
    change: float = 0.04  # A running mean.
    reasons: collections.Counter[str | None] = dataclasses.field(default_factory=collections.Counter)

    @property
    def skip_reason(self) -> str | None:
        """Why the track gets no age, if it gets none. It is a vote, since in many frames even a dog passes once."""
        if self.reasons[None] > self.reasons[NOT_HUMAN] / 2:
            return None
        return max(filter(None, self.reasons), key=self.reasons.__getitem__)

    def add(self, second: float, until: float, detection: FaceCrop) -> None:
        """Adds a detection. In a frame that stays on screen, it stands for every search from `second` to `until`."""
        searches = 1 + round((until - second) / SEARCH_INTERVAL)
        self.change += 0.3 * (_change(self.last, detection) - self.change) * bool(self.path)
        self.last, self.last_searched = detection, second
        self.reasons[detection.skip_reason] += searches
        self.path += [(time, *detection.box.xywh) for time in sorted({second, until})]
        self.kept += [(time, detection) for time in np.linspace(second, until, min(searches, KEPT)).tolist()]
        while len(self.kept) > KEPT:  # Of the two closest in time the worse is dropped, so the rest span the track.
            skipped = [at for at, (_, kept) in enumerate(self.kept) if kept.skip_reason]
            quality = [kept.quality.detail + 5 * (kept.score or 0) for _, kept in self.kept]
            closest = int(np.diff([time for time, _ in self.kept]).argmin())
            del self.kept[min(skipped or (closest, closest + 1), key=quality.__getitem__)]

    def distance(self, second: float, detection: FaceCrop) -> float:
        """Returns the cost of matching a detection to this track. It is infinite for another person."""
        size, new_size = max(1, self.last.box.size), max(1, detection.box.size)
        moved = math.dist(self.last.box.centre, detection.box.centre) / size
        if moved > min(1 + _MAX_SPEED * (second - self.last_searched), _MAX_STEP) or not 0.5 < size / new_size < 2:
            return math.inf
        change = _change(self.last, detection)
        return moved + 10 * change if change < min(_LEAST_CHANGE + 4 * self.change, _MOST_CHANGE) else math.inf


def tracklets(frames: Iterable[Frame], cropper: FaceCropper) -> Iterator[Tracklet]:
    """Yields each face's track as soon as it ends."""
    live: list[Tracklet] = []
    last_search = last_full_search = -math.inf
    for second, pixels, duration in frames:
        if max(second - last_search, duration) < SEARCH_INTERVAL - 1e-3:
            continue
        # A frame that stays on screen is searched once, and stands for every search until it goes.
        last_search = round(second + duration - SEARCH_INTERVAL, 6) if duration > 2 * SEARCH_INTERVAL else second
        quick = last_search - last_full_search < _FULL_SEARCH - 1e-3
        last_full_search = last_full_search if quick else last_search
        _extend(live, second, last_search, cropper.every_face(Decoded(pixels()), quick))
        for tracklet in [tracklet for tracklet in live if last_search - tracklet.path[-1][0] > _MAX_UNSEEN]:
            live.remove(tracklet)
            yield tracklet
    yield from live


def _extend(live: list[Tracklet], second: float, until: float, detections: list[FaceCrop]) -> None:
    pairs = [
        (tracklet.distance(second, detection), tracklet, at)
        for tracklet in live
        for at, detection in enumerate(detections)
    ]
    owners: dict[int, Tracklet] = {}
    for distance, tracklet, at in sorted(pairs, key=lambda pair: pair[0]):
        if distance < math.inf and at not in owners and tracklet not in owners.values():
            owners[at] = tracklet
    for at, detection in enumerate(detections):
        if at not in owners:
            live.append(owners.setdefault(at, Tracklet(detection)))
        owners[at].add(second, until, detection)


def _change(one: FaceCrop, other: FaceCrop) -> float:
    return 1 - float(_appearance(one) @ _appearance(other))


def _appearance(detection: FaceCrop) -> Float[np.ndarray, " values"]:
    # A neighbour who is hidden in only some frames must not end the track.
    crop = detection.crop if detection.unhidden is None else detection.unhidden
    small = cv2.resize(crop, (14, 14), interpolation=cv2.INTER_AREA).astype(np.float32)
    centred = (small - small.mean((0, 1), keepdims=True)).ravel()
    return centred / (np.linalg.norm(centred) + 1e-6)
