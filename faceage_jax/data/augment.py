"""Random changes to a training face. Pixels stay uint8, so no floats travel to the device."""

import dataclasses

import cv2
import numpy as np

from faceage_jax.data import degrade
from faceage_jax.errors import UserError
from faceage_jax.faces.align import with_crop_margin
from faceage_jax.faces.box import Box
from faceage_jax.faces.decode import Rgb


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

    def __post_init__(self) -> None:
        for name, share in dataclasses.asdict(self).items():
            if name != "rotate" and not 0 <= share <= 1:
                raise UserError(f"augment.{name} is {share}. It is a share: set it from 0 to 1.")

    def __call__(self, face: Rgb, res: int, random: np.random.Generator, tight: Box | None = None) -> Rgb:
        """`tight` is None where the face's place in the picture is not known."""

        def happens(probability: float) -> bool:  # A disabled change uses no random number.
            return probability > 0 and random.random() < probability

        face = with_crop_margin(face, res)
        if tight is not None and happens(self.surroundings):
            face = degrade.with_other_surroundings(face, tight, random)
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
        if self.light:
            levels = (np.arange(256) - 128) * (1 + contrast * self.light) + 128
            levels *= 1 + brightness * self.light
            crop = cv2.LUT(crop, levels.clip(0, 255).round().astype(np.uint8))
        if random.random() < self.grey:
            crop = cv2.cvtColor(cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        for probability, change in (
            (self.sepia, degrade.sepia),
            (self.blur, degrade.blurred),
            (self.low_res, degrade.low_resolution),
            (self.dark, degrade.darkened),
            (self.jpeg, degrade.compressed),
        ):
            crop = change(crop, random) if happens(probability) else crop
        return crop
