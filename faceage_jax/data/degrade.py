"""Degradations of a training face, each at a random strength. Sizes are shares of the picture."""

import cv2
import numpy as np
from numpy.random import Generator

from faceage_jax.faces.align import resize
from faceage_jax.faces.box import Box
from faceage_jax.faces.decode import Rgb

_PAPER = np.array([1.08, 0.97, 0.78])  # The tint of an old print.


def low_resolution(picture: Rgb, random: Generator) -> Rgb:
    """Shrinks the picture to 24-96 px and enlarges it again."""
    side = min(len(picture), round(24 * 4 ** random.random()))
    return resize(resize(picture, side), len(picture))


def blurred(picture: Rgb, random: Generator) -> Rgb:
    across, down = len(picture) * random.uniform(0.003, 0.02) * random.uniform(0.7, 1, 2)
    return cv2.GaussianBlur(picture, (0, 0), sigmaX=across, sigmaY=down)


def darkened(picture: Rgb, random: Generator) -> Rgb:
    """Lowers the brightness and adds sensor noise."""
    noise = random.standard_normal(picture.shape, np.float32) * random.uniform(0, 4)
    return _as_pixels(picture * np.float32(random.uniform(0.25, 0.8)) + noise)


def sepia(picture: Rgb, random: Generator) -> Rgb:
    """Imitates an old print that has yellowed and faded."""
    grey, fade = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), random.uniform(0, 0.35)
    levels = np.arange(256)[:, None] * (1 - fade) + fade * 160
    return _as_pixels(levels * _PAPER ** random.uniform(0.3, 1.3))[grey.astype(np.intp)]


def compressed(picture: Rgb, random: Generator) -> Rgb:
    quality = cv2.IMWRITE_JPEG_QUALITY, int(random.integers(15, 76))
    encoded = cv2.imencode(".jpg", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR), quality)[1]
    decoded = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
    assert decoded is not None
    return decoded


def with_other_surroundings(face: Rgb, tight: Box, random: Generator) -> Rgb:
    """Replaces what lies outside `tight` with black, as around an aligned tight crop, or with patches of colour."""
    inward = random.uniform(0, 0.08, 4) * (1, 1, -1, -1)
    left, top, right, bottom = (np.add(tight, inward).clip(0, 1) * len(face)).round().astype(int)
    patches = random.uniform(0, 255, (5, 5, 1)) * random.uniform(0.7, 1, (5, 5, 3)) * (random.random() < 0.7)
    changed = resize(_as_pixels(patches), len(face))
    changed[top:bottom, left:right] = face[top:bottom, left:right]
    return changed


def _as_pixels(levels: np.ndarray) -> Rgb:
    return levels.clip(0, 255).round().astype(np.uint8)
