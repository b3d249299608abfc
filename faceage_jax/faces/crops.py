"""Crops each face of a photo for a model, and collects the facts that decide whether its age can be trusted."""

import dataclasses
import itertools
import math
import os

import numpy as np

from faceage_jax.faces.align import TEMPLATE, Alignment, Landmarks, model_input
from faceage_jax.faces.box import Box
from faceage_jax.faces.decode import Decoded, Photo, Rgb, UnreadablePhoto, decoded
from faceage_jax.faces.detect import Detector, most_central
from faceage_jax.faces.quality import Quality, skip_reason, thumbnail
from faceage_jax.faces.yunet import CLOSE_UP_SIDE, Detection

_WIDE_ENOUGH = 80  # Pixels. A narrower face in a reduced JPEG is cropped from the full-size photo.
_TEMPLATE_IN_A_BOX = (np.array(TEMPLATE) - (127.5, 135)) / 170  # From the box's centre, in units of its size.


@dataclasses.dataclass(frozen=True)
class FaceCrop:
    """One face in one photo or frame. The box and the landmarks are in the full-size photo's pixels."""

    box: Box
    crop: Rgb  # The model's input.
    quality: Quality
    thumbnail: np.ndarray
    skip_reason: str | None = None  # The reason to skip the face.
    found: bool | None = None  # None if no detector was used.
    score: float | None = None
    landmarks: Landmarks | None = None
    unhidden: Rgb | None = None  # `crop` before its neighbours were hidden, if it has any.


class FaceCropper:
    """Finds faces and crops them as one model needs them. It is safe to share between threads."""

    def __init__(
        self, alignment: Alignment, res: int, detector: str | os.PathLike[str] | None, max_faces: float = math.inf
    ) -> None:
        self._alignment, self._res = alignment, res
        self._detector = Detector(detector, fast=True, max_faces=max_faces) if alignment.method == "auto" else None

    def in_photo(self, photo: Photo, cropped: bool) -> list[FaceCrop]:
        """Decodes a large JPEG at the smallest size that its faces allow, as a larger size takes much more time."""

        def search(reduce: bool, least_side: int | None = None) -> list[FaceCrop] | None:
            with decoded(photo, reduce, least_side) as whole:
                reduced = whole.reduction > 1
                if reduced and least_side and not (self._detector and self._detector.has_close_up(whole.pixels)):
                    return None
                faces = [self._one_face(whole)] if cropped else self.every_face(whole)
            narrow = reduced and any(face.box.width < _WIDE_ENOUGH * whole.reduction for face in faces)
            return None if narrow else faces

        tries = itertools.starmap(search, [(True, CLOSE_UP_SIDE), (True, None), (False, None)])
        return next(faces for faces in tries if faces is not None)

    def in_boxes(self, photo: Photo, boxes: list[Box]) -> list[FaceCrop]:
        with decoded(photo, reduce=False) as whole:
            return [self._in_box(whole, box) for box in boxes]

    def every_face(self, photo: Decoded, quick: bool = False) -> list[FaceCrop]:
        if self._detector is None:
            return [self._one_face(photo)]
        search = self._detector.quick_faces if quick else self._detector.all_faces
        return [self._detected(photo, face) for face in search(photo.pixels)]

    def _one_face(self, photo: Decoded) -> FaceCrop:
        """Returns the most central face. If there is none it is the whole photo, as in `prepare`."""
        if self._detector and (faces := self._detector.main_faces(photo.pixels)):
            return self._detected(photo, most_central(faces, photo.pixels))
        return self._cut(photo.pixels, _in_full_size(Box(0, 0, np.inf, np.inf), photo))

    def _in_box(self, photo: Decoded, box: Box) -> FaceCrop:
        left, top, right, bottom = (max(0, round(edge)) for edge in box)
        inside = photo.pixels[top:bottom, left:right]
        if not inside.size or max(box.width, box.height) > 4 * max(photo.pixels.shape):
            shape = "x".join(map(str, photo.pixels.shape[1::-1]))
            raise UnreadablePhoto(f"the box {box.xywh} does not fit its {shape} pixels; a box is x, y, width, height")
        if self._detector is None:
            return self._cut(inside, box)
        if faces := self._detector.faces_in_box(photo.pixels, box):
            return dataclasses.replace(self._detected(photo, max(faces, key=lambda face: face.box.iou(box))), box=box)
        return self._cut(photo.pixels, box, _TEMPLATE_IN_A_BOX * box.size + box.centre)

    def _detected(self, photo: Decoded, face: Detection) -> FaceCrop:
        cut = self._cut(photo.pixels, _in_full_size(face.box, photo), face.landmarks, face.box.size)
        reason, landmarks = skip_reason(photo.pixels, face, cut.quality), face.landmarks * photo.reduction
        return dataclasses.replace(cut, skip_reason=reason, found=face.human, score=face.score, landmarks=landmarks)

    def _cut(self, pixels: Rgb, box: Box, landmarks: Landmarks | None = None, size: float = np.inf) -> FaceCrop:
        face, stored = self._alignment.cut(pixels, landmarks), Alignment(self._alignment.method)
        as_stored = face if stored.geometry == self._alignment.geometry else stored.cut(pixels, landmarks)
        quality, found = Quality.of(as_stored, size), False if self._detector else None
        alone = self._detector.without_neighbours(pixels, landmarks, face, self._alignment) if self._detector else face
        crop, unhidden = model_input(alone, self._res), None if alone is face else model_input(face, self._res)
        return FaceCrop(box, crop, quality, thumbnail(as_stored), found=found, unhidden=unhidden)


def _in_full_size(box: Box, photo: Decoded) -> Box:
    """Clips a box to the photo, and converts it to the pixels that the photo had before it was reduced."""
    return Box(*(np.reshape(box, (2, 2)).clip(0, photo.pixels.shape[1::-1]) * photo.reduction).ravel().tolist())
