"""Makes random changes to a training face. Pixels stay uint8, so no floats travel to the device."""

import colorsys
import dataclasses
import functools

import cv2
import numpy as np
from numpy.random import Generator

from faceage_jax.errors import UserError
from faceage_jax.faces.align import resize, with_crop_margin
from faceage_jax.faces.box import Box
from faceage_jax.faces.decode import Rgb

_PAPER = np.array([1.08, 0.97, 0.78])  # The tint of an old print.
_FONTS = (cv2.FONT_HERSHEY_SIMPLEX, cv2.FONT_HERSHEY_DUPLEX, cv2.FONT_HERSHEY_COMPLEX, cv2.FONT_HERSHEY_TRIPLEX)
_PHRASES = ("{} today", "I am {}", "Age {}", "{} years", "Happy {}th", "{}th birthday", "No. {}")


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """A random crop and flip, as in both papers, and optionally more."""

    rotate: float = 0.0  # Degrees, either way.
    zoom: float = 0.0  # Share, either way.
    light: float = 0.0  # Brightness and contrast, as a share either way.
    # Each of these is the probability of that change.
    grey: float = 0.0
    sepia: float = 0.0
    low_res: float = 0.0
    blur: float = 0.0
    dark: float = 0.0
    jpeg: float = 0.0
    surroundings: float = 0.0
    numbers: float = 0.0
    colour_cast: float = 0.0
    resave: float = 0.0

    def __post_init__(self) -> None:
        for name, share in dataclasses.asdict(self).items():
            if name != "rotate" and not 0 <= share <= 1:
                raise UserError(f"augment.{name} is {share}. It is a share: set it from 0 to 1.")

    def __call__(self, face: Rgb, res: int, random: Generator, tight: Box | None = None) -> Rgb:
        """Returns a random view of a face. `tight` is None if the face's place in the picture is not known."""

        def happens(probability: float) -> bool:  # A disabled change uses no random number.
            return probability > 0 and random.random() < probability

        face = with_crop_margin(face, res)
        if tight is not None and happens(self.surroundings):
            face = with_other_surroundings(face, tight, random)
        top, left = random.integers(0, len(face) - res + 1, 2)
        angle, zoom, brightness, contrast = random.uniform(-1, 1, 4)
        if self.rotate or self.zoom:
            centre = (len(face) - 1) / 2
            warp = cv2.getRotationMatrix2D((centre, centre), angle * self.rotate, 1 + zoom * self.zoom)
            warp[:, 2] -= (left, top)
            crop = cv2.warpAffine(face, warp, (res, res))
        else:
            crop = face[top : top + res, left : left + res]
        if random.random() < 0.5:
            crop = cv2.flip(crop, 1)
        if happens(self.numbers):  # After the flip, so that it can be read.
            brows = (tight.top + tight.height / 6) * len(face) - top if tight else res / 4
            crop = with_number(crop, max(res // 8, int(brows)), random)
        if happens(self.colour_cast):
            crop = in_coloured_light(crop, random)
        if self.light:
            levels = (np.arange(256) - 128) * (1 + contrast * self.light) + 128
            levels *= 1 + brightness * self.light
            crop = cv2.LUT(crop, levels.clip(0, 255).round().astype(np.uint8))
        if random.random() < self.grey:
            crop = cv2.cvtColor(cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        for probability, change in (
            (self.sepia, sepia),
            (self.blur, blurred),
            (self.low_res, low_resolution),
            (self.dark, darkened),
            (self.jpeg, compressed),
            (self.resave, functools.partial(compressed, qualities=(76, 95))),
        ):
            crop = change(crop, random) if happens(probability) else crop
        return crop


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


def compressed(picture: Rgb, random: Generator, qualities: tuple[int, int] = (15, 75)) -> Rgb:
    quality = cv2.IMWRITE_JPEG_QUALITY, int(random.integers(*qualities, endpoint=True))
    encoded = cv2.imencode(".jpg", cv2.cvtColor(picture, cv2.COLOR_RGB2BGR), quality)[1]
    decoded = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB)
    assert decoded is not None
    return decoded


def in_coloured_light(picture: Rgb, random: Generator) -> Rgb:
    """Imitates a lamp of any hue. Its weakest channel has 30-80% of the gain of its strongest."""
    gains = colorsys.hsv_to_rgb(random.random(), random.uniform(0.2, 0.7), random.uniform(0.9, 1.3))
    return _as_pixels(picture * np.array(gains, np.float32))


def with_number(picture: Rgb, brows: int, random: Generator) -> Rgb:
    """Writes a random number from 1 to 99 beside the face or above the row `brows`, as on a cap or a banner."""
    side, above, font = len(picture), random.random() < 0.7, int(random.choice(_FONTS))
    text = (random.choice(_PHRASES) if above and random.random() < 0.4 else "{}").format(random.integers(1, 100))
    (width, height), descent = cv2.getTextSize(text, font, 2, weight := int(random.integers(2, 7)))
    letters = cv2.putText(np.zeros((height + descent, width), np.uint8), text, (0, height), font, 2, 255, weight)
    changed, fifth = picture.copy(), side // 5
    room = changed[:brows] if above else changed[:, :fifth] if random.random() < 0.5 else changed[:, -fifth:]
    shrink = np.divide(room.shape[:2], letters.shape).min() * random.uniform(0.5, 1)
    height, width = (max(1, int(length * shrink)) for length in letters.shape)
    top, left = random.integers(0, np.subtract(room.shape[:2], (height, width)) + 1)
    if random.random() < 0.7:  # On a patch of colour.
        down, across = random.integers(0, (side // 8, side // 2))
        patch = room[max(0, top - down) : top + height + down, max(0, left - across) : left + width + across]
        patch[:] = random.integers(0, 256, 3)
    behind = room[top : top + height, left : left + width]
    ink = random.integers(0, 80, 3) + (175 if behind.mean() < 128 else 0)
    opacity = cv2.resize(letters, (width, height), interpolation=cv2.INTER_AREA)[..., None] / 255
    behind[:] = _as_pixels(behind + opacity * (ink - behind))
    return changed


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
