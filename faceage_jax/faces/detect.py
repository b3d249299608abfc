"""Finding faces of any size with YuNet, which itself sees only a band of sizes."""

import dataclasses
import itertools
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from faceage_jax import hub
from faceage_jax.errors import UserError
from faceage_jax.faces.align import Landmarks
from faceage_jax.faces.decode import Rgb

HUB_REPO = "opencv/face_detection_yunet"
HUB_FILE = "face_detection_yunet_2023mar.onnx"
SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"

_MIN_SCORE = 0.75
_MIN_SCORE_SMALL = 0.65  # A face that is small even in the finest pass has no later chance, and scores lower.
# The photo's long side in each pass. The first is cheap, and finds the face in a portrait.
_PASS_SIDES = (192, 640, 1600, 4800)
_MARGIN = 32  # YuNet misses a face that touches the frame.
_SHARP_SIDE = 48  # A face smaller than this in a pass gets better landmarks from the next.
_TILE, _TILE_OVERLAP = 1600, 192  # Tiles bound the memory; the overlap exceeds any face left to find.


@dataclasses.dataclass(frozen=True)
class Detection:
    box: tuple[float, float, float, float]  # x, y, width, height
    landmarks: Landmarks
    score: float

    @property
    def area(self) -> float:
        return self.box[2] * self.box[3]

    def overlaps(self, other: "Detection") -> bool:
        (x, y, w, h), (ox, oy, ow, oh) = self.box, other.box
        shared = max(0, min(x + w, ox + ow) - max(x, ox)) * max(0, min(y + h, oy + oh) - max(y, oy))
        return shared > 0.5 * min(self.area, other.area)


class Detector:
    """Safe to share between threads."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = _find_weights(path or os.environ.get("FACEAGE_DETECTOR"))
        self.sha256 = hub.sha256_of(self._path)
        self._per_thread = threading.local()
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
        try:
            self._network()
        except cv2.error as error:
            raise UserError(f"{self._path} is not a YuNet model. Name a copy of {HUB_FILE}.") from error

    def all_faces(self, photo: Rgb) -> list[Detection]:
        """Every face, largest first."""
        return self._search(photo, stop_early=False)

    def main_faces(self, photo: Rgb) -> list[Detection]:
        """The largest face and any of comparable size, exactly as `all_faces` finds them, but sooner."""
        return self._search(photo, stop_early=True)

    def _search(self, photo: Rgb, stop_early: bool) -> list[Detection]:
        long_side = max(photo.shape[:2])
        sharp: list[Detection] = []
        rough: list[Detection] = []
        for side in _PASS_SIDES:
            # Only a small photo is enlarged, and only twice: more than that invents faces.
            scale = side / long_side if side == _PASS_SIDES[0] else min(side / long_side, _zoom(long_side))
            finest = side == _PASS_SIDES[-1] or side >= max(long_side, _PASS_SIDES[1])
            for face in sorted(self._one_pass(photo, scale), key=lambda face: -face.score):
                small = face.area * scale**2 < _SHARP_SIDE**2
                sure = face.score >= (_MIN_SCORE_SMALL if small and finest else _MIN_SCORE)
                if sure and not any(face.overlaps(known) for known in sharp):
                    rough = [known for known in rough if not face.overlaps(known)]
                    (rough if small else sharp).append(face)
            if finest or (stop_early and sharp):
                break
        return sorted(sharp + rough, key=lambda face: -face.area)

    def _one_pass(self, photo: Rgb, scale: float) -> Iterator[Detection]:
        height, width = (max(1, round(side * scale)) for side in photo.shape[:2])
        scaled = cv2.cvtColor(_rescale(photo, width, height), cv2.COLOR_RGB2BGR)
        to_photo = np.array([photo.shape[1] / width, photo.shape[0] / height])
        for top, left in itertools.product(_tile_starts(height), _tile_starts(width)):
            tile = scaled[top : top + _TILE, left : left + _TILE]
            for row in self._run(tile):
                corner, size = row[:2], row[2:4]
                cut_before = (corner < 2) & (np.array([left, top]) > 0)
                cut_after = (corner + size > _TILE - 2) & (np.array([left, top]) + _TILE < (width, height))
                if cut_before.any() or cut_after.any():  # The neighbouring tile has all of this face.
                    continue
                x, y = (corner + np.array([left, top])) * to_photo
                w, h = size * to_photo
                landmarks = (row[4:14].reshape(5, 2) + np.array([left, top])) * to_photo
                yield Detection((float(x), float(y), float(w), float(h)), landmarks, float(row[14]))

    def _run(self, tile: Rgb) -> np.ndarray:
        """YuNet's rows (box, five points, score) in the tile's pixels."""
        # Rounding up to YuNet's stride lets similar photos share one input size, which is costly to change.
        below, right = (_MARGIN + -side % 32 for side in tile.shape[:2])
        padded = cv2.copyMakeBorder(tile, _MARGIN, below, _MARGIN, right, cv2.BORDER_CONSTANT)
        network = self._network()
        network.setInputSize((padded.shape[1], padded.shape[0]))
        _, rows = network.detect(padded)
        if rows is None:
            return np.empty((0, 15))
        return rows - _MARGIN * np.array([1, 1, 0, 0, *[1] * 10, 0])

    def _network(self) -> cv2.FaceDetectorYN:
        if not hasattr(self._per_thread, "network"):
            self._per_thread.network = cv2.FaceDetectorYN.create(str(self._path), "", (256, 256), _MIN_SCORE_SMALL)
        return self._per_thread.network


def _zoom(long_side: int) -> float:
    return 2.0 if long_side < 320 else 1.0


def _rescale(photo: Rgb, width: int, height: int) -> Rgb:
    # Averaging over a whole factor is several times faster than over a fraction.
    factor = min(photo.shape[0] // height, photo.shape[1] // width)
    if factor >= 2:
        photo = cv2.resize(photo, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    return cv2.resize(photo, (width, height), interpolation=cv2.INTER_LINEAR)


def _tile_starts(length: int) -> range:
    return range(0, max(1, length - _TILE_OVERLAP), _TILE - _TILE_OVERLAP)


def _find_weights(named: str | os.PathLike[str] | None) -> Path:
    remedy = f"Get {HUB_FILE} from the OpenCV Zoo and name it with --detector or FACEAGE_DETECTOR."
    if named:
        if not Path(named).is_file():
            raise UserError(f"The face detector {named} does not exist. {remedy}")
        return Path(named)
    path = hub.download(HUB_REPO, HUB_FILE, remedy=remedy)
    if hub.sha256_of(path) != SHA256:
        raise UserError(f"The downloaded face detector {path} has the wrong SHA-256. {remedy}")
    return path
