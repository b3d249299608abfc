"""Measures the image quality of a face, and decides whether it gets an age."""

from typing import NamedTuple, Self

import cv2
import numpy as np
from jaxtyping import Float

from faceage_jax.faces.align import resize
from faceage_jax.faces.decode import Rgb
from faceage_jax.faces.yunet import Detection

NOT_HUMAN, CUT_OFF = "not clearly a human face", "eyes outside the frame"
SMALLEST = 26  # Pixels: the side of a square as large as the face's box.
_LEAST_DETAIL, _LEAST_LIGHT = 0.165, 50
# Of the face's size. The detector puts an eye that it cannot see just inside the frame, so nearer than this is outside.
_EYE_MARGIN = 0.1
_MIDDLE = np.s_[46:104, 38:90]  # Brows to mouth, at 128 px.
# Enlarging leaves edges that look like detail, so a face of each size counts as having no more than this.
_SIZES, _MOST_DETAIL = (SMALLEST, 46, 70, 90), (0.17, 0.2, 0.3, 2)


class Quality(NamedTuple):
    detail: float  # Fine contrast over coarse contrast: about 0.45 when sharp, and 0.2 at 40 px.
    light: float  # The level of the brightest spots, 0-255. They depend little on skin colour.

    @classmethod
    def of(cls, face: Rgb, size: float = np.inf) -> Self:
        """Measures a face that is aligned as data sets store it. `size` is its size in the photo."""
        small = resize(face, 128)
        grey = cv2.cvtColor(small, cv2.COLOR_RGB2GRAY).astype(np.float32)
        blurs = [cv2.GaussianBlur(grey, (0, 0), sigma)[_MIDDLE] for sigma in (0.5, 1, 2, 4)]
        detail = np.linalg.norm(blurs[0] - blurs[1]) / (np.linalg.norm(blurs[2] - blurs[3]) + 1)
        light = np.percentile(small[_MIDDLE].max(-1), 98)
        return cls(float(min(detail, np.interp(size, _SIZES, _MOST_DETAIL))), float(light))


def thumbnail(face: Rgb) -> Float[np.ndarray, " 192"]:
    """Shrinks a face to 8 x 8 px, to show changes of framing, light and colour that a model's features can miss."""
    return resize(face, 8).ravel().astype(np.float32)


def skip_reason(photo: Rgb, face: Detection, quality: Quality) -> str | None:
    """Returns the reason why `predict` gives this face no age, or None if it gives one."""
    eyes = face.landmarks[:2]
    reasons = {
        "too small": face.box.size < SMALLEST,
        CUT_OFF: np.minimum(eyes, photo.shape[1::-1] - eyes).min() < _EYE_MARGIN * face.box.size,
        "too dark": quality.light < _LEAST_LIGHT,
        "too blurred": quality.detail < _LEAST_DETAIL,
        NOT_HUMAN: not face.human,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
