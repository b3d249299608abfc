"""From a decoded photo to what a model is shown of each face, and what is known of it besides."""

import dataclasses
import os
from typing import NamedTuple

import numpy as np

from faceage_jax.faces import choose
from faceage_jax.faces.align import TEMPLATE, Alignment, Landmarks, model_input
from faceage_jax.faces.box import Box as Edges
from faceage_jax.faces.decode import Decoded, Photo, Rgb, UnreadablePhoto, decoded
from faceage_jax.faces.detect import Detector
from faceage_jax.faces.quality import Quality, skip_reason, thumbnail
from faceage_jax.faces.yunet import Detection


class Box(NamedTuple):
    """Unpacks as x, y, width and height, until its callers use the attributes of `box.Box`."""

    x: int
    y: int
    width: int
    height: int

    @property
    def xywh(self) -> tuple[int, int, int, int]:
        return self.x, self.y, self.width, self.height

    @property
    def size(self) -> float:
        return Edges.from_xywh(*self).size

    @property
    def centre(self) -> np.ndarray:
        return Edges.from_xywh(*self).centre


_WIDE_ENOUGH = 80  # Pixels.
_TEMPLATE_IN_A_BOX = (np.array(TEMPLATE) - (127.5, 135)) / 170  # From the box's centre, in units of its size.


@dataclasses.dataclass(frozen=True)
class Sighting:
    box: Box
    crop: Rgb
    quality: Quality
    thumbnail: np.ndarray
    unfit: str | None = None  # Why it should get no age.
    found: bool | None = None  # None where no detector looked.
    score: float | None = None
    landmarks: Landmarks | None = None


class Sighter:
    """Safe to share between threads."""

    def __init__(self, alignment: Alignment, res: int, detector: str | os.PathLike[str] | None) -> None:
        self._alignment, self._res = alignment, res
        self._detector = Detector(detector) if alignment.method == "auto" else None

    def in_photo(self, photo: Photo, cropped: bool) -> list[Sighting]:
        """A large JPEG is decoded whole only if a face in it needs those pixels."""

        def sighted(reduce: bool) -> tuple[list[Sighting], float]:
            with decoded(photo, reduce) as pixels:
                return [self.one_face(pixels)] if cropped else self.every_face(pixels), pixels.reduction

        sightings, reduction = sighted(reduce=True)
        if reduction > 1 and any(sighting.box[2] < _WIDE_ENOUGH * reduction for sighting in sightings):
            return sighted(reduce=False)[0]
        return sightings

    def every_face(self, photo: Decoded, at_a_glance: bool = False) -> list[Sighting]:
        if self._detector is None:
            return [self.one_face(photo)]
        search = self._detector.at_a_glance if at_a_glance else self._detector.all_faces
        return [self._detected(photo, face) for face in search(photo.pixels)]

    def one_face(self, photo: Decoded) -> Sighting:
        """Without a detection it is the whole photo, which `prepare` also falls back on."""
        if self._detector and (faces := self._detector.main_faces(photo.pixels)):
            return self._detected(photo, choose.most_central(faces, photo.pixels))
        height, width = photo.pixels.shape[:2]
        return self._undetected(_clipped(Edges(0, 0, width, height), photo), photo.pixels, None)

    def in_boxes(self, photo: Photo, boxes: list[Edges]) -> list[Sighting]:
        with decoded(photo, reduce=False) as whole:
            return [dataclasses.replace(self._in_box(whole, box), box=Box(*box.xywh)) for box in boxes]

    def _in_box(self, photo: Decoded, box: Edges) -> Sighting:
        left, top, right, bottom = (max(0, round(edge)) for edge in box)
        inside = photo.pixels[top:bottom, left:right]
        if not inside.size or max(box.width, box.height) > 4 * max(photo.pixels.shape):
            shape = "x".join(map(str, photo.pixels.shape[1::-1]))
            raise UnreadablePhoto(f"the box {box.xywh} does not fit its {shape} pixels; a box is x, y, width, height")
        if self._detector is None:
            return self._undetected(Box(*box.xywh), inside, None)
        if faces := choose.faces_in_box(self._detector, photo.pixels, box):
            return self._detected(photo, max(faces, key=lambda face: face.box.iou(box)))
        return self._undetected(Box(*box.xywh), photo.pixels, _TEMPLATE_IN_A_BOX * box.size + box.centre)

    def _detected(self, photo: Decoded, face: Detection) -> Sighting:
        crop, quality, small = self._cut(photo.pixels, face.landmarks, face.box.size)
        unfit, landmarks = skip_reason(photo.pixels, face, quality), face.landmarks * photo.reduction
        return Sighting(_clipped(face.box, photo), crop, quality, small, unfit, face.human, face.score, landmarks)

    def _undetected(self, box: Box, pixels: Rgb, landmarks: Landmarks | None) -> Sighting:
        return Sighting(box, *self._cut(pixels, landmarks, np.inf), found=False if self._detector else None)

    def _cut(self, pixels: Rgb, landmarks: Landmarks | None, size: float) -> tuple[Rgb, Quality, np.ndarray]:
        face, stored = self._alignment.cut(pixels, landmarks), Alignment(self._alignment.method)
        as_stored = face if stored == self._alignment else stored.cut(pixels, landmarks)
        return model_input(face, self._res), Quality.of(as_stored, size), thumbnail(as_stored)


def _clipped(box: Edges, photo: Decoded) -> Box:
    corners = np.reshape(box, (2, 2)).clip(0, photo.pixels.shape[1::-1])
    (left, top), (right, bottom) = (corners * photo.reduction).round().astype(int).tolist()
    return Box(left, top, right - left, bottom - top)
