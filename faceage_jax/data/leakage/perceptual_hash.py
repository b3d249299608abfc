"""Computes perceptual hashes: 64 bytes that change little when a picture is resaved, stretched or mirrored.

Data sets and models store hashes, and a model's cannot be computed again. So never change a hash: add a new kind.
"""

import cv2
import numpy as np
from jaxtyping import Float, Int

from faceage_jax.faces.align import resize
from faceage_jax.faces.decode import Rgb

Grey = Float[np.ndarray, "height width"]
Warp = Float[np.ndarray, "3 3"]  # From offsets around the face's centre to places in the picture.
Step = Float[np.ndarray, "6 pixels"]  # From a picture of unit norm to the first two rows of a correction to its warp.

# The kinds of hash, by the names under which they are stored.
FACE_V1 = "likeness"
FACE = "v2_face_hash"
PHOTO = "v2_photo_hash"
SCENE = "v2_scene_hash"  # The photo hash of a photo whose face is small.

SIZE = 64  # Bytes. Mirroring a picture keeps the bits of the first half, and inverts those of the second.
BLANK = bytes(SIZE)  # The hash of a picture with too little texture. It matches nothing, not even itself.

_SIDE = 64  # Every length below is in pixels of a face this small.
_FACE = np.s_[14:56, 12:52]  # Without most of the background, which crops and black borders change.
_SKIN = np.s_[33:53, 20:44]
_UNMOVED = np.array([[1, 0, 31.5], [0, 1, 36], [0, 0, 1]])  # The centre lies between the eyes and the mouth.
_Y, _X = (places[_FACE] - centre for places, centre in zip(np.indices((_SIDE, _SIDE)), (36, 31.5), strict=True))
# The template of a face: soft spots on both sides of the centre, each with x, y, width, height and brightness.
_SPOTS = (
    (5, -15, 3, 2, 0.9),  # Forehead
    (8, -6.5, 3.5, 2, -2.7),  # Eyes
    (0, -2.5, 1.3, 7.5, 1.3),  # Nose
    (10, 0, 3, 4, 1.5),  # Cheeks
    (3, 5, 3, 1.2, -1.3),  # Nostrils
    (4.5, 11.5, 2.5, 1.7, -1.9),  # Mouth
)


def face_hash(face: Rgb) -> bytes:
    """Hashes an aligned face, after an affine registration that undoes stretching."""
    grey = _normalised(face)
    if _is_plain(grey, least_shading=3):
        return BLANK
    warp = _register(_detail(grey, fine=0.7, coarse=4), _AFFINE_STEPS, momentum=0.4)
    # A fit that has run away shows a few stripes, which would match those of other faces.
    zooms = np.linalg.svd(warp[:2, :2], compute_uv=False)
    fits = zooms.min() > 0.45 and np.abs(warp - _UNMOVED)[:, 2].max() < 16
    return _signs(_view(grey, warp if fits else _UNMOVED, cv2.INTER_CUBIC))


def face_hash_v1(face: Rgb) -> bytes:
    """Hashes an aligned face after a registration that only turns, zooms and shifts it.

    Earlier models and runs have only this hash. It also finds some unstretched copies that `face_hash` misses.
    """
    grey = resize(cv2.cvtColor(face, cv2.COLOR_RGB2GRAY), _SIDE).astype(np.float32)
    if _is_plain(grey, least_shading=5):
        return BLANK
    warp = _register(_detail(grey, fine=1, coarse=3), _SIMILARITY_STEPS, momentum=0.3)
    return _signs(_view(grey, warp, cv2.INTER_CUBIC))


FACE_HASHES = {FACE_V1: face_hash_v1, FACE: face_hash}


def photo_hash(photo: Rgb) -> bytes:
    """Hashes a whole photo, squeezed into a square, so that neither its shape nor its alignment matters."""
    grey = _normalised(photo)
    if _is_plain(grey, least_shading=5):
        return BLANK
    return _signs(cv2.resize(grey, _X.shape[::-1], interpolation=cv2.INTER_AREA))


def _normalised(picture: Rgb) -> Grey:
    """Returns a small grey square of standard brightness, without thin bright lines such as a watermark's."""
    grey = cv2.resize(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), (2 * _SIDE,) * 2, interpolation=cv2.INTER_AREA)
    small = resize(cv2.morphologyEx(grey, cv2.MORPH_OPEN, np.ones((3, 3))).astype(np.float32), _SIDE)
    return small * np.float32(150 / (small[_FACE].mean() + 1))


def _is_plain(grey: Grey, least_shading: float) -> bool:
    """Tells whether it is a drawing, a flat colour or a ramp. Different ones would get the same hash."""
    skin = grey[_SKIN]
    shading = np.median(np.abs(skin - np.median(skin)))
    # Real skin is shaded by several grey levels, unless the whole photo is dim.
    return bool(
        shading < min(least_shading, 0.3 * grey[_FACE].std()) or np.abs(skin - _blur(grey, 1)[_SKIN]).mean() < 0.4
    )


def _register(detail: Grey, steps: list[Step], momentum: float) -> Warp:
    """Finds the warp under which a face best fits the template.

    A copy's landmarks differ by a tenth of the distance between the eyes, which would scramble the hash.
    This fit depends on the picture alone, so both copies end in the same place.
    """
    warp, correction = _UNMOVED, np.zeros((2, 3))
    for step in steps:
        seen = _view(detail, warp, cv2.INTER_LINEAR)
        correction = momentum * correction + (step @ seen.ravel() / (cv2.norm(seen * _MIDDLE) + 1e-6)).reshape(2, 3)
        warp = warp - warp[:, :2] @ correction
    return warp


def _view(grey: Grey, warp: Warp, interpolation: int) -> Grey:
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(grey, warp[:2] @ _CORNER, _X.shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _signs(grey: Grey) -> bytes:
    """Returns the signs of 512 DCT coefficients of the picture's detail."""
    return np.packbits(cv2.dct(_detail(grey, fine=0.5, coarse=1.3) * _WINDOW).ravel()[_COEFFICIENTS] > 0).tobytes()


def _detail(grey: Grey, fine: float, coarse: float) -> Grey:
    """Returns a difference of Gaussians with even contrast, so that no single edge outweighs the rest."""
    band = _blur(grey, fine) - _blur(grey, coarse)
    return band / (np.sqrt(_blur(band * band, coarse)) + 1.5)


def _blur(grey: Grey, sigma: float) -> Grey:
    return cv2.GaussianBlur(grey, (0, 0), sigma)


def _step(motions: Float[np.ndarray, "motions 6"], blur: float) -> Step:
    """Returns one Lucas-Kanade step towards the blurred template, within the span of some affine motions."""
    template = np.zeros(_X.shape)
    for x, y, width, height, brightness in _SPOTS:
        wide, high = np.hypot((width, height), blur)
        spots = sum(np.exp(-(((_X - side) / wide) ** 2 + ((_Y - y) / high) ** 2) / 2) for side in (-x, x))
        template += brightness * width * height / (wide * high) * spots
    down, right = np.gradient(template)
    # A zoom also changes the template's norm. Adding the template undoes that, so that a perfect fit stays put.
    changes = np.stack([right * _X + template / 2, right * _Y, right, down * _X, down * _Y + template / 2, down])
    inverse = np.linalg.pinv((motions @ changes.reshape(6, -1)).T)
    return (motions.T @ inverse * np.linalg.norm(template)).astype(np.float32)


def _coefficients() -> Int[np.ndarray, " bits"]:
    """Returns the lowest frequencies that mirroring keeps, then the lowest that it inverts."""
    down, across = np.indices(_X.shape).reshape(2, -1)
    lowest_first = np.argsort(down**2 + across**2, kind="stable")[9:]  # The first few are alike in all faces.
    return np.concatenate([lowest_first[across[lowest_first] % 2 == odd][: 4 * SIZE] for odd in (0, 1)])


_SIMILARITIES = np.array([[1, 0, 0, 0, 1, 0], [0, -1, 0, 1, 0, 0], [0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1]])
_SIMILARITY_STEPS = [_step(_SIMILARITIES, blur=0)] * 12
_AFFINE_STEPS = [_step(np.eye(6), blur=2)] * 6 + [_step(np.eye(6), blur=0.8)] * 18
_CORNER = np.array([[1, 0, _X[0, 0]], [0, 1, _Y[0, 0]], [0, 0, 1]])
_MIDDLE = np.exp(-(((_X / 16) ** 2 + (_Y / 19) ** 2) ** 2)).astype(np.float32)
_WINDOW = np.outer(*(np.sin(np.pi * (np.arange(n) + 0.5) / n) ** 0.4 for n in _X.shape))
_COEFFICIENTS = _coefficients()
