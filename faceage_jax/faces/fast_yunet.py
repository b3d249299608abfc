"""Runs the published YuNet file on ONNX Runtime, which takes a third of OpenCV's time for the same detections."""

import functools
import re
from pathlib import Path

import cv2
import numpy as np
from jaxtyping import Float

from faceage_jax.runtime import ort

_STRIDES = (8, 16, 32)
_MOST_OVERLAP, _MOST_CANDIDATES = 0.3, 5000  # The defaults of OpenCV's FaceDetectorYN.


class FastYuNet:
    """Does the work of OpenCV's `FaceDetectorYN`. It is safe to share between threads."""

    def __init__(self, path: Path) -> None:
        # The network is too small to split between threads. A memory pattern would be kept for each size of photo.
        self._session = ort.session(_any_size(path.read_bytes()), threads=1, enable_mem_pattern=False)

    def detect(self, bgr: np.ndarray, least_score: float) -> Float[np.ndarray, "faces 15"]:
        """Returns a row for each face: its box, landmarks and score. Both sides of `bgr` must be multiples of 32."""
        outputs = self._session.run(None, {"input": bgr.transpose(2, 0, 1)[None].astype(np.float32, order="C")})
        # Each of the four quantities has an output for each stride.
        is_face, is_object, boxes, landmarks = (np.hstack(outputs[at : at + 3])[0] for at in range(0, 12, 3))
        scores = np.sqrt(is_face * is_object)
        kept = np.flatnonzero(scores >= least_score)
        cells = _cells(*bgr.shape[:2])[kept]
        places, strides = cells[:, :2], cells[:, 2:]
        sizes = np.exp(boxes[kept, 2:]) * strides
        corners = (places + boxes[kept, :2]) * strides - sizes / 2
        rows = np.hstack([corners, sizes, (np.tile(places, 5) + landmarks[kept]) * strides, scores[kept]])
        whole_boxes, scores = rows[:, :4].astype(int).tolist(), rows[:, 14].tolist()
        return rows[list(cv2.dnn.NMSBoxes(whole_boxes, scores, least_score, _MOST_OVERLAP, top_k=_MOST_CANDIDATES))]


@functools.lru_cache(32)
def _cells(height: int, width: int) -> Float[np.ndarray, "cells 3"]:
    """Returns the column, row and stride of each cell of the network's outputs."""
    grids = (np.meshgrid(range(width // stride), range(height // stride), stride) for stride in _STRIDES)
    return np.vstack([np.reshape(grid, (3, -1)).T for grid in grids], dtype=np.float32)


def _any_size(model: bytes) -> bytes:
    """Makes every dimension unknown. The file declares shapes for 640 x 640 px, and ONNX Runtime insists on them.

    The shapes end the file, from the input's on. In each dimension, the number (protobuf field 1) is replaced by a
    label (field 3) of the same length. This is only right for the published file.
    """
    start = model.rindex(b"\x05input")
    shapes = re.sub(rb"(?s)\n\x02\x08.", b"\n\x02\x1a\x00", model[start:])
    return model[:start] + re.sub(rb"(?s)\n\x03\x08..", b"\n\x03\x1a\x01?", shapes)
