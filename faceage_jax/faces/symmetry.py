"""Measures a face's tilt from its axis of symmetry."""

import cv2
import numpy as np
from jaxtyping import Float

from faceage_jax.faces.decode import Rgb

_SIZE = 40  # Every length below is in pixels of a face this small.
_RADIUS, _RINGS, _SPOKES = 22, 14, 120
_SHIFTS = np.arange(-6, 6.1, 1.5)  # The line may pass this far to either side of the middle.
_TILTS = np.arange(_SPOKES) * 180 / _SPOKES - 90
_PRIOR_WIDTH = 75  # Degrees from the guess that outweigh a perfect mirror image.


def tilt_of(picture: Rgb, middle: Float[np.ndarray, " 2"], size: float, guess: float) -> float:
    """Returns the tilt in degrees clockwise. `guess` rules out the line through the eyes, which is an axis too."""
    shrink = _SIZE / size
    grey = cv2.resize(
        cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA
    )
    grey = cv2.getRectSubPix(grey, (64, 64), ((middle + 0.5) * shrink - 0.5).tolist(), patchType=cv2.CV_32F)
    band = cv2.GaussianBlur(grey, (0, 0), 0.7) - cv2.GaussianBlur(grey, (0, 0), 3)
    band = band / (np.sqrt(cv2.GaussianBlur(band * band, (0, 0), 4)) + 2)
    polar = [cv2.warpPolar(band, (_RINGS, _SPOKES), (31.5 + x, 31.5), _RADIUS, cv2.INTER_LINEAR) for x in _SHIFTS]
    rings = np.array(polar) * np.sqrt(np.arange(_RINGS))
    # Mirroring takes the angle a to 2t - a, so a ring's convolution with itself tries every line t at once.
    mirrored = np.fft.irfft(np.square(np.fft.rfft(rings, axis=1)).sum(-1), axis=1)
    correlation = (mirrored / (np.square(rings).sum((1, 2))[:, None] + 1e-6)).max(0)
    return float(_TILTS[np.argmax(correlation - np.square((_TILTS - guess) / _PRIOR_WIDTH))])
