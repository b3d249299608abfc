"""Runs the YuNet face detector. It finds only a range of face sizes, so a photo is searched at several scales."""

import dataclasses
import importlib.util
import itertools
import math
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Float

from faceage_jax.errors import UserError
from faceage_jax.faces.align import TEMPLATE, Landmarks, halved_if_large, similarity
from faceage_jax.faces.box import Box
from faceage_jax.faces.decode import Rgb, quiet_opencv
from faceage_jax.faces.fast_yunet import FastYuNet
from faceage_jax.io import hub

HUB_FILE = "face_detection_yunet_2023mar.onnx"
PUBLISHED = hub.Published(
    "opencv/face_detection_yunet",
    sha256="8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
    revision="3cc26e7f1014a5ee5d74a42acee58bafc9d0a310",
)

# Scores. Below POSSIBLE a detection is only a hint, which is all that many sideways faces give.
_HINT, POSSIBLE, LIKELY = 0.1, 0.55, 0.75
# The photo's long side in each pass. The first is cheap, and finds the face in a portrait.
PASS_SIDES = (192, 640, 1600, 4800)
CLOSE_UP = 0.25  # Of the long side. Behind so large a face, the last and slowest pass would only find passers-by.
CLOSE_UP_SIDE = PASS_SIDES[-2]
_MARGIN = 32  # YuNet misses a face that touches the frame.
_SHARP_SIDE = 48  # A face smaller than this in a pass gets better landmarks from the next.
_TILE, _TILE_OVERLAP = 1600, 192  # Tiles bound the memory; the overlap exceeds any face left to find.


class TooManyFaces(UserError):
    """A photo has more faces than the limit that the caller set."""


@dataclasses.dataclass(frozen=True)
class Detection:
    box: Box
    landmarks: Landmarks
    score: float
    rough: bool = False  # The face was too small in its pass for accurate landmarks.
    human: bool = True  # False if a second look did not confirm that it is a human face.

    @property
    def tilt(self) -> float:
        """The face's rotation, in degrees clockwise."""
        warp = similarity(np.array(TEMPLATE), self.landmarks)
        return float(np.degrees(np.arctan2(warp[1, 0], warp[0, 0])))

    def moved(self, warp: Float[np.ndarray, "2 3"]) -> "Detection":
        """Applies a similarity transform. The box stays level, and swaps its sides on a quarter turn."""
        along, across = np.abs(warp[:, 0])
        sides = np.hypot(along, across) * np.array([self.box.width, self.box.height])[:: 1 if along >= across else -1]
        box = Box.from_xywh(*(warp @ (*self.box.centre, 1) - sides / 2), *sides)
        return dataclasses.replace(self, box=box, landmarks=self.landmarks @ warp[:, :2].T + warp[:, 2])

    def overlaps(self, other: "Detection") -> bool:
        return self.box.shared_area(other.box) > 0.5 * min(self.box.area, other.box.area)


class YuNet:
    """Runs the network through OpenCV. It is safe to share between threads.

    With `fast`, it uses ONNX Runtime if that is installed. That rounds differently, so it is not for stored faces.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, fast: bool = False, max_faces: float = math.inf
    ) -> None:
        self._max_faces = max_faces
        self._path = _find_weights(path or os.environ.get("FACEAGE_DETECTOR"))
        self.sha256 = hub.sha256_of(self._path)
        self._per_thread = threading.local()
        fast = fast and self.sha256 == PUBLISHED.sha256 and bool(importlib.util.find_spec("onnxruntime"))
        self._fast = FastYuNet(self._path) if fast else None
        try:
            self._network("passes", _HINT)
        except cv2.error as error:
            raise UserError(f"{self._path} is not a YuNet model. Give the path of a copy of {HUB_FILE}.") from error

    def search(self, photo: Rgb, sides: Sequence[int], stop_early: bool) -> list[Detection]:
        """Detects faces at each of `sides`, with hints last. `stop_early` ends at the first pass with a good face."""
        long_side = max(photo.shape[:2])
        settled: list[Detection] = []
        unsettled: list[Detection] = []
        hints: list[Detection] = []
        halved, _ = halved_if_large(photo, long_side / CLOSE_UP_SIDE)  # All passes but the last start from this.
        for side in sides:
            # Only a small photo is enlarged, and only twice: more than that invents faces.
            scale = min(side / long_side, np.inf if side == PASS_SIDES[0] else 2 if long_side < 320 else 1)
            found = self._one_pass(halved if side <= CLOSE_UP_SIDE else photo, photo.shape, scale)
            for face in sorted(found, key=lambda face: -face.score):
                rivals = settled if face.score >= LIKELY else settled + unsettled
                if face.score < POSSIBLE:
                    hints.append(face)
                elif not any(face.overlaps(known) for known in rivals):
                    unsettled = [known for known in unsettled if not face.overlaps(known)]
                    (unsettled if face.rough or face.score < LIKELY else settled).append(face)
                    # A crowd is refused here, before the slower passes and the second looks.
                    self.check_count(sum(known.score >= LIKELY for known in settled + unsettled))
            close_up = side == CLOSE_UP_SIDE and any(face.box.size > CLOSE_UP * long_side for face in settled)
            if side >= max(long_side, PASS_SIDES[1]) or close_up or (stop_early and settled):
                break
        return settled + unsettled + sorted(hints, key=lambda face: -face.score)

    def check_count(self, faces: int) -> None:
        if faces > self._max_faces:
            raise TooManyFaces(f"The photo has more faces than the limit of {self._max_faces}. Send a part of it.")

    def in_picture(self, picture: Rgb) -> list[Detection]:
        """Detects faces in a small square. Each size has a network of its own, as a change of size is costly."""
        rows = self._detect(f"pictures_{len(picture)}", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR), POSSIBLE)
        return [Detection(Box.from_xywh(*row[:4]), row[4:14].reshape(5, 2), float(row[14])) for row in rows]

    def _one_pass(self, pixels: Rgb, shape: Sequence[int], scale: float) -> Iterator[Detection]:
        """Searches a photo of the given `shape` at `scale`. `pixels` is that photo, or a smaller copy."""
        height, width = (max(1, round(side * scale)) for side in shape[:2])
        scaled = cv2.cvtColor(rescale(pixels, width, height), cv2.COLOR_RGB2BGR)
        to_photo = np.array([shape[1] / width, shape[0] / height])
        for top, left in itertools.product(_tile_starts(height), _tile_starts(width)):
            tile = scaled[top : top + _TILE, left : left + _TILE]
            # Rounding up to YuNet's stride lets similar photos share one input size, which is costly to change.
            below, right = (_MARGIN + -side % 32 for side in tile.shape[:2])
            padded = cv2.copyMakeBorder(tile, _MARGIN, below, _MARGIN, right, cv2.BORDER_CONSTANT)
            origin = np.array([left, top])
            for row in self._detect("passes", padded, _HINT) - _MARGIN * np.array([1, 1, 0, 0, *[1] * 10, 0]):
                corner, size = row[:2], row[2:4]
                cut_before = (corner < 2) & (origin > 0)
                cut_after = (corner + size > _TILE - 2) & (origin + _TILE < (width, height))
                if cut_before.any() or cut_after.any():  # The neighbouring tile has all of this face.
                    continue
                box = Box.from_xywh(*(corner + origin) * to_photo, *size * to_photo)
                landmarks = (row[4:14].reshape(5, 2) + origin) * to_photo
                yield Detection(box, landmarks, float(row[14]), rough=bool(size.prod() < _SHARP_SIDE**2))

    def _detect(self, use: str, bgr: np.ndarray, least_score: float) -> Float[np.ndarray, "faces 15"]:
        """Returns a row for each face: its box, its five landmarks and its score."""
        if self._fast:
            return self._fast.detect(bgr, least_score)
        (network := self._network(use, least_score)).setInputSize((bgr.shape[1], bgr.shape[0]))
        _, rows = network.detect(bgr)
        return np.empty((0, 15)) if rows is None else rows

    def _network(self, use: str, score: float) -> cv2.FaceDetectorYN:
        if not hasattr(self._per_thread, use):
            with quiet_opencv():  # OpenCV 5 warns about a setting that it makes itself.
                setattr(self._per_thread, use, cv2.FaceDetectorYN.create(str(self._path), "", (256, 256), score))
        return getattr(self._per_thread, use)


def rescale(photo: Rgb, width: int, height: int) -> Rgb:
    photo, _ = halved_if_large(photo, min(photo.shape[0] / height, photo.shape[1] / width))
    # Averaging over a whole factor is several times faster than over a fraction.
    factor = min(photo.shape[0] // height, photo.shape[1] // width)
    if factor >= 2:
        photo = cv2.resize(photo, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    return cv2.resize(photo, (width, height), interpolation=cv2.INTER_LINEAR)


def _tile_starts(length: int) -> range:
    return range(0, max(1, length - _TILE_OVERLAP), _TILE - _TILE_OVERLAP)


def _find_weights(named: str | os.PathLike[str] | None) -> Path:
    remedy = f"Get {HUB_FILE} from the OpenCV Zoo and give its path with --detector or FACEAGE_DETECTOR."
    if not named:
        return hub.checked_file(PUBLISHED, HUB_FILE, remedy)
    if not Path(named).is_file():
        raise UserError(f"The face detector {named} does not exist. {remedy}")
    return Path(named)
