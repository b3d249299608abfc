"""Warps a face onto the template that every stored and every predicted face shares."""

import dataclasses
from typing import Any, Self

import cv2
import numpy as np
from jaxtyping import Float

from faceage_jax.faces.box import Box
from faceage_jax.faces.decode import Rgb

# Eyes, nose and mouth corners as (x, y); the picture's left comes first.
Landmarks = Float[np.ndarray, "5 2"]

SIDE = 256
# Eyes 68 px apart: the centre crop then holds the face from hairline to chin.
TEMPLATE = ((93.5, 116.0), (161.5, 116.0), (127.5, 155.0), (99.0, 194.0), (156.0, 194.0))
MAX_ZOOM = 2.0
_TRIMMED_ABOVE = 0.86  # Of the height that a zoom takes away.
_LARGE_PIXELS = 2_500_000


@dataclasses.dataclass(frozen=True)
class Alignment:
    """How faces are cut from photos. Data sets and models store it."""

    method: str = "auto"  # "auto": five points onto the template. "none": the photo's centre as it is.
    side: int = SIDE
    template: tuple[tuple[float, float], ...] = TEMPLATE
    hide_neighbours: bool = False  # Other faces in the crop are black. Earlier releases did not do this.

    @property
    def geometry(self) -> dict[str, Any]:
        """The fields that stored fingerprints cover. They must not change."""
        return {"method": self.method, "side": self.side, "template": self.template}

    def zoomed(self, zoom: float) -> Self:
        """Returns an alignment with faces `zoom` times as large. It crops hair and background before the chin."""
        if self.method == "none" or zoom == 1:
            return self
        side = round(self.side / zoom)
        corner = (self.side - side) // 2, round(_TRIMMED_ABOVE * (self.side - side))
        template = (np.array(self.template) - corner + 0.5) * self.side / side - 0.5
        return dataclasses.replace(self, template=tuple((x, y) for x, y in template.round(4).tolist()))

    def window(self, closer: Self) -> tuple[slice, slice]:
        """Returns the rows and columns of a face in this alignment that the zoomed alignment `closer` shows."""
        if "none" in (self.method, closer.method):
            return slice(None), slice(None)
        warp = similarity(np.array(closer.template), np.array(self.template))
        left, top = (round(edge) for edge in warp @ (-0.5, -0.5, 1) + 0.5)
        side = round(warp[0, 0] * closer.side)
        return slice(top, top + side), slice(left, left + side)

    @property
    def tight_box(self) -> Box:
        """The face from the forehead to just under the chin, in fractions of the aligned picture's side."""
        (left, level), (right, _) = self.template[:2]
        middle = (left + right) / 2
        edges = (middle, level, middle, level) + (right - left) * np.array([-1.35, -0.9, 1.35, 1.8])
        return Box(*edges / self.side)

    def cut(self, photo: Rgb, landmarks: Landmarks | None) -> Rgb:
        """Returns the aligned face at `landmarks`. Without landmarks, it is the photo's central square."""
        if landmarks is None:
            return resize(centre_crop(photo, min(photo.shape[:2])), self.side)
        template = np.array(self.template)
        # A warp blurs a little, so the face stays at least twice as large as its crop.
        photo, factor = halved_if_large(photo, 0.5 / np.hypot(*similarity(landmarks, template)[:, 0]))
        if factor > 1:
            landmarks = (landmarks + 0.5) / factor - 0.5
        warp = similarity(landmarks, template)
        shrink = int(1 / np.hypot(warp[0, 0], warp[1, 0]))
        if shrink < 2:
            return cv2.warpAffine(photo, warp, (self.side, self.side))
        # A warp samples without averaging, so a large face is warped large and then shrunk.
        shrink = min(shrink, 16)
        warp = similarity(landmarks, (template + 0.5) * shrink - 0.5)
        return resize(cv2.warpAffine(photo, warp, (self.side * shrink, self.side * shrink)), self.side)


def similarity(source: Landmarks, target: Landmarks) -> Float[np.ndarray, "2 3"]:
    """Returns the least-squares rotation, scale and shift. As complex numbers, it is a straight-line fit."""
    start, end = source @ np.array([1, 1j]), target @ np.array([1, 1j])
    centred = start - start.mean()
    turn = np.vdot(centred, end - end.mean()) / np.vdot(centred, centred)
    shift = end.mean() - turn * start.mean()
    return np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])


def halved_if_large(photo: Rgb, most: float) -> tuple[Rgb, int]:
    """Shrinks a large photo by a power of two, up to `most`, and returns it with that factor.

    OpenCV averages over a factor of two several times as fast as over any other.
    """
    factor = 1
    while 2 * factor <= min(most, *photo.shape[:2]) and photo.shape[0] * photo.shape[1] > _LARGE_PIXELS:
        photo, factor = cv2.resize(photo, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), 2 * factor
    return photo, factor


def resize(square: Rgb, side: int) -> Rgb:
    if side == len(square):
        return square
    method = cv2.INTER_AREA if side < len(square) else cv2.INTER_LINEAR
    return cv2.resize(square, (side, side), interpolation=method)


def centre_crop(image: Rgb, side: int) -> Rgb:
    top, left = (image.shape[0] - side) // 2, (image.shape[1] - side) // 2
    return image[top : top + side, left : left + side]


def with_crop_margin(face: Rgb, res: int) -> Rgb:
    """Returns an aligned face at the size from which a model's `res` input is cropped."""
    return resize(face, round(res * 8 / 7))


def model_input(face: Rgb, res: int) -> Rgb:
    """Returns what a model sees of an aligned face outside training."""
    return centre_crop(with_crop_margin(face, res), res)
