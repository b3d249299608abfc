"""Finds the face that a photo's label belongs to, and aligns and hashes it."""

import dataclasses
import math
from typing import NamedTuple

from faceage_jax.data import shards
from faceage_jax.data.dataset import Description, Row
from faceage_jax.data.leakage.perceptual_hash import BLANK, FACE_HASHES, PHOTO, SCENE, photo_hash
from faceage_jax.data_prep.source import BadLabel, Photo, Problem
from faceage_jax.faces import decode, quality
from faceage_jax.faces.align import Landmarks
from faceage_jax.faces.box import Box
from faceage_jax.faces.detect import Detector, clearly_dominant, most_central

_SMALL_FACE = 0.16  # The distance between the eyes, as a share of the photo's side.


class Cut(NamedTuple):
    row: Row
    jpeg: bytes  # The aligned face.
    hashes: dict[str, bytes]  # Perceptual hashes, by kind.


@dataclasses.dataclass(frozen=True)
class Cutter:
    description: Description
    detector: Detector | None

    def __call__(self, photo: Photo) -> Cut | Problem:
        try:
            with decode.decoded(photo.file, reduce=not photo.box and photo.landmarks is None) as (pixels, _):
                return self._cut(photo, pixels)
        except (decode.UnreadablePhoto, BadLabel) as error:
            return photo.left_out(str(error))

    def _cut(self, photo: Photo, pixels: decode.Rgb) -> Cut:
        alignment, row, landmarks = self.description.alignment, photo.row, None
        boxed = _within(pixels, photo.box) if photo.box else pixels
        if alignment.method == "auto":
            landmarks = self._detect(photo, pixels) if photo.landmarks is None else photo.landmarks
            row = dataclasses.replace(row, face_found=landmarks is not None)
        face = alignment.cut(boxed if landmarks is None else pixels, landmarks)
        jpeg = shards.encode(face)
        small = landmarks is not None and math.dist(*landmarks[:2]) < _SMALL_FACE * math.sqrt(boxed[..., 0].size)
        hashes = {PHOTO: BLANK, SCENE: BLANK} | {SCENE if small else PHOTO: photo_hash(boxed)}
        stored = shards.decode(jpeg)  # Hashes that are computed from the shards later must come out the same.
        # The hashes come before hiding, so that they match those of a copy in which nobody is hidden.
        hashes |= {kind: hash_of(stored) for kind, hash_of in FACE_HASHES.items()}
        alone = self.detector.without_neighbours(pixels, landmarks, face, alignment) if self.detector else face
        if (alone != face).any():
            row, jpeg = dataclasses.replace(row, neighbour_hidden=True), shards.encode(alone)
        return Cut(row, jpeg, hashes)

    def _detect(self, photo: Photo, pixels: decode.Rgb) -> Landmarks | None:
        assert self.detector
        box = photo.box
        found = self.detector.faces_in_box(pixels, box) if box else self.detector.main_faces(pixels)
        if self.description.public:  # A published test part never shrinks.
            return most_central(found, pixels).landmarks if found else None
        if not found and box:
            raise BadLabel("no face found in the box (boxes are in pixels, after the EXIF rotation)")
        if not found:
            raise BadLabel("no face found (--align=none uses photos without detecting faces)")
        if not (faces := [face for face in found if face.human]):
            raise BadLabel(quality.NOT_HUMAN)
        if box:
            face = clearly_dominant(faces, lambda face: face.box.iou(box))
        else:
            face = faces[0] if photo.row.age is None else clearly_dominant(faces)
        if face is None:
            raise BadLabel(f"ambiguous ({len(faces)} faces of similar size; crop the photo, or give the face's box)")
        return face.landmarks


def _within(pixels: decode.Rgb, box: Box) -> decode.Rgb:
    x1, y1, x2, y2 = (max(0, math.floor(edge)) for edge in box)
    height, width = pixels.shape[:2]
    if not (min(x2, width) > x1 >= x2 - 4 * width and min(y2, height) > y1 >= y2 - 4 * height):
        raise BadLabel(f"box does not fit the photo ({width}x{height} pixels)")
    return pixels[y1:y2, x1:x2]
