"""Checks a detection again at the size that suits YuNet, to find its rotation and whether it is a human face.

YuNet scores a clear upright face at 0.90-0.95, but rotated faces, covered faces and animals all at 0.75-0.89. Its
landmarks show only about a third of a face's tilt.
"""

import dataclasses

import cv2
import numpy as np

from faceage_jax.faces import symmetry
from faceage_jax.faces.decode import Rgb
from faceage_jax.faces.yunet import LIKELY, Detection, YuNet, rescale

CLEAR, _BEYOND_DOUBT = 0.9, 0.915  # The scores that confirm a face in one look, and in the best of many looks.
_SIDE = 160  # The side of each picture that YuNet is shown.
_SIZES = (88, 108)  # The sizes of the face in those pictures.
_TILTED = 20  # Degrees.
_HUMAN, _HUMAN_UNDER_A_MASK = 0.88, 0.83
_LOST_BY_ENLARGING = 0.04
_MASK = (170, 200, 220)


def looked_at_again(yunet: YuNet, photo: Rgb, face: Detection) -> Detection:
    """Returns the detection with `human` set, and with better landmarks if it is tilted or they are rough."""
    around = _Surroundings(yunet, photo, face)
    if face.score >= CLEAR and not face.rough and abs(around.tilt(face, 0)) < _TILTED:
        return face
    level, tilt = around.levelled()
    score, sure = max(face.score, level.score), face.score >= CLEAR or level.score >= _BEYOND_DOUBT
    tilted = abs((tilt + 180) % 360 - 180) >= _TILTED and level.score > face.score - 0.01
    if tilted and (sure or around.mean_score(level, tilt) >= CLEAR):
        return dataclasses.replace(level, score=score)
    if face.rough or face.score < LIKELY:
        face = around.look(face, 0) or face
    return dataclasses.replace(face, score=score, human=sure or around.is_human(face))


def found_sideways(yunet: YuNet, photo: Rgb, hint: Detection) -> Detection | None:
    """Returns the sideways face at a weak detection, if there is one. Two quick looks reject most hints."""
    around = _Surroundings(yunet, photo, hint)
    for degrees in (90, 270):
        if (seen := around.look(hint, degrees)) and seen.score >= _HUMAN:
            around = _Surroundings(yunet, photo, seen)
            level, tilt = around.levelled(degrees)
            return level if level.score >= _BEYOND_DOUBT or around.mean_score(level, tilt) >= CLEAR else None
    return None


class _Surroundings:
    """The part of a photo around one detection."""

    def __init__(self, yunet: YuNet, photo: Rgb, face: Detection) -> None:
        self._yunet, self._face = yunet, face
        (left, top), (right, bottom) = (face.box.centre + np.array([[-1.5], [1.5]]) * face.box.size).clip(0).astype(int)
        patch, shrink = photo[top : bottom + 1, left : right + 1], min(1, _SIZES[-1] / face.box.size)
        height, width = (max(1, round(side * shrink)) for side in patch.shape[:2])
        self._patch = rescale(patch, width, height) if patch.size else np.zeros((1, 1, 3), np.uint8)
        self._from_photo = np.array([[shrink, 0, -left * shrink], [0, shrink, -top * shrink], [0, 0, 1]])

    def levelled(self, guess: float = 0) -> tuple[Detection, float]:
        """Returns the face as it is found once the picture is rotated by its tilt, and that tilt."""
        looks = {guess: (first := self.look(self._face, guess))}
        if not first or first.score < CLEAR:
            looks |= {degrees: self.look(self._face, degrees) for degrees in range(45, 360, 45)}
        turn, seen = max(looks.items(), key=lambda look: look[1].score if look[1] else 0)
        face = seen or self._face
        for _ in range(2):
            turn = self.tilt(face, turn)
            face = self.look(face, turn) or face
        return face, turn

    def tilt(self, face: Detection, found_at: float) -> float:
        """Returns the tilt of a face that was found in a picture rotated by `found_at` degrees."""
        picture, warp = self._picture(face, found_at, _SIZES[0], masked=False)
        shown = face.moved(warp)
        return found_at + symmetry.tilt_of(
            picture, shown.landmarks.mean(0), shown.box.size, np.clip(2 * shown.tilt, -35, 35)
        )

    def is_human(self, face: Detection) -> bool:
        """Tells people from animals, whose score drops much further when their mouth is covered."""
        if face.score >= _HUMAN + 0.01:
            return True
        plain = self.mean_score(face, 0) + _LOST_BY_ENLARGING * (face.box.size < _SIZES[0] / 2)
        return max(plain, (plain + face.score) / 2) >= _HUMAN or self.mean_score(face, 0, True) >= _HUMAN_UNDER_A_MASK

    def mean_score(self, face: Detection, degrees: float, masked: bool = False) -> float:
        pictures = [self._picture(face, degrees, size, masked)[0] for size in _SIZES]
        found = [self._middle(shown) for picture in pictures for shown in (picture, cv2.flip(picture, 1))]
        return float(np.mean([seen.score if seen else 0 for seen in found]))

    def look(self, face: Detection, degrees: float) -> Detection | None:
        picture, warp = self._picture(face, degrees, _SIZES[0], masked=False)
        seen = self._middle(picture)
        return seen and seen.moved(cv2.invertAffineTransform(warp))

    def _picture(self, face: Detection, degrees: float, size: int, masked: bool) -> tuple[Rgb, np.ndarray]:
        """Returns a picture with the face in its middle, and the warp from the photo to that picture."""
        near = face.moved(self._from_photo[:2])
        warp = cv2.getRotationMatrix2D(near.box.centre.tolist(), degrees, size / near.box.size)
        warp[:, 2] += _SIDE / 2 - near.box.centre
        picture = cv2.warpAffine(self._patch, warp, (_SIDE, _SIDE))
        if masked:
            eyes, middle = near.moved(warp).landmarks[:2, 1].mean(), _SIDE / 2
            start, end = (middle - 0.42 * size, eyes + 0.15 * size), (middle + 0.42 * size, middle + 0.6 * size)
            cv2.rectangle(picture, [*map(int, start)], [*map(int, end)], _MASK, cv2.FILLED)
        return picture, warp @ self._from_photo

    def _middle(self, picture: Rgb) -> Detection | None:
        """Returns the best detection of the face in the middle, leaving out its neighbours and small parts of it."""
        found = self._yunet.in_picture(picture)
        own = [
            face
            for face in found
            if np.abs(face.box.centre - _SIDE / 2).max() < _SIDE / 5 and face.box.size > _SIDE / 4
        ]
        return max(own, key=lambda face: face.score, default=None)
