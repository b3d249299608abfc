"""A 64-byte signature of an aligned face that survives re-saving, resizing, mirroring and aligning anew.

Data sets and models store signatures, so a change to any number here is a change of their formats.
"""

import cv2
import numpy as np
from jaxtyping import Float, Int

from faceage_jax.faces.align import resize
from faceage_jax.faces.decode import Rgb

Grey = Float[np.ndarray, "height width"]

SIZE = 64  # Bytes. Mirroring a face keeps the bits of the first half, and inverts those of the second.
BLANK = bytes(SIZE)  # Of a picture with too little texture to judge. It matches nothing, not even itself.

_SIDE = 64  # Every length below is in pixels of a face this small.
_CENTRE = 31.5 + 36j  # Between the eyes and the mouth, as x + iy.
_FACE = np.s_[14:56, 12:52]  # Without most of the background, which crops and black borders change.
_SKIN = np.s_[33:53, 20:44]
_OFFSETS = np.add.outer(1j * np.arange(_SIDE), np.arange(_SIDE))[_FACE] - _CENTRE
_SETTLING_STEPS, _MOMENTUM = 12, 0.3
# Soft spots on both sides of the centre: x, y, width, height, brightness.
_SKETCH = (
    (5, -15, 3, 2, 0.9),  # Forehead
    (8, -6.5, 3.5, 2, -2.7),  # Eyes
    (0, -2.5, 1.3, 7.5, 1.3),  # Nose
    (10, 0, 3, 4, 1.5),  # Cheeks
    (3, 5, 3, 1.2, -1.3),  # Nostrils
    (4.5, 11.5, 2.5, 1.7, -1.9),  # Mouth
)


def likeness(face: Rgb) -> bytes:
    """The signs of 512 cosine waves in the face's detail."""
    grey = resize(cv2.cvtColor(face, cv2.COLOR_RGB2GRAY), _SIDE).astype(np.float32)
    if _is_plain(grey):
        return BLANK
    settled = _view(grey, *_settle(grey), cv2.INTER_CUBIC)
    waves = cv2.dct(_detail(settled, fine=0.5, coarse=1.3) * _FADE)
    return np.packbits(waves.ravel()[_KEPT_WAVES] > 0).tobytes()


def _is_plain(grey: Grey) -> bool:
    """Whether it is a drawing, a flat colour or a ramp. Different ones would get the same signs."""
    skin = grey[_SKIN]
    shading = np.median(np.abs(skin - np.median(skin)))
    # Real skin is shaded by 5 grey levels or more, unless the whole photo is dim.
    return bool(shading < min(5, 0.3 * grey[_FACE].std()) or np.abs(skin - _blur(grey, 1)[_SKIN]).mean() < 0.4)


def _settle(grey: Grey) -> tuple[complex, complex]:
    """The turn (with zoom) and the centre at which the face best fits the sketch.

    A copy's landmarks differ by a tenth of the distance between the eyes, which would scramble the signs.
    This fit depends on the picture alone, so both copies come to rest in the same place.
    """
    detail = _detail(grey, fine=1, coarse=3)
    turn, centre, twist, shift = 1 + 0j, _CENTRE, 0j, 0j
    for _ in range(_SETTLING_STEPS):
        seen = _view(detail, turn, centre, cv2.INTER_LINEAR)
        zoom, spin, right, down = (_MISFIT @ seen.ravel() / (cv2.norm(seen * _MIDDLE) + 1e-6)).tolist()
        twist, shift = _MOMENTUM * twist + complex(zoom, spin), _MOMENTUM * shift + complex(right, down)
        turn, centre = turn * (1 - twist), centre - turn * shift
    return turn, centre


def _view(grey: Grey, turn: complex, centre: complex, interpolation: int) -> Grey:
    corner = centre + turn * _OFFSETS.item(0)
    warp = np.array([[turn.real, -turn.imag, corner.real], [turn.imag, turn.real, corner.imag]])
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(grey, warp, _OFFSETS.shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _detail(grey: Grey, fine: float, coarse: float) -> Grey:
    """What lies between two blurs, at even contrast, so that no one edge outweighs the rest."""
    band = _blur(grey, fine) - _blur(grey, coarse)
    return band / (np.sqrt(_blur(band * band, coarse)) + 1.5)


def _blur(grey: Grey, sigma: float) -> Grey:
    return cv2.GaussianBlur(grey, (0, 0), sigma)


def _misfit() -> Float[np.ndarray, "4 pixels"]:
    """Maps a picture of unit norm to the zoom, spin and shift of the sketch that explain it (Lucas-Kanade)."""
    sketch = sum(
        brightness * np.exp(-(((_OFFSETS.real - side) / width) ** 2 + ((_OFFSETS.imag - y) / height) ** 2) / 2)
        for x, y, width, height, brightness in _SKETCH
        for side in (-x, x)
    )
    down, right = np.gradient(sketch)
    around = (right + 1j * down) * _OFFSETS.conj()
    # A zoom also changes the sketch's norm. Adding the sketch undoes that, so that a perfect fit stays put.
    motions = np.stack([around.real + sketch, around.imag, right, down]).reshape(4, -1)
    return (np.linalg.pinv(motions.T) * np.linalg.norm(sketch)).astype(np.float32)


def _kept_waves() -> Int[np.ndarray, " bits"]:
    """The longest waves that mirroring keeps, then the longest that it inverts."""
    down, across = np.indices(_FADE.shape).reshape(2, -1)
    longest_first = np.argsort(down**2 + across**2, kind="stable")[9:]  # The first few are alike in all faces.
    return np.concatenate([longest_first[across[longest_first] % 2 == odd][: 4 * SIZE] for odd in (0, 1)])


_MISFIT = _misfit()
_MIDDLE = np.exp(-(((_OFFSETS.real / 16) ** 2 + (_OFFSETS.imag / 19) ** 2) ** 2)).astype(np.float32)
_FADE = np.outer(*(np.sin(np.pi * (np.arange(n) + 0.5) / n) ** 0.4 for n in _OFFSETS.shape))
_KEPT_WAVES = _kept_waves()
