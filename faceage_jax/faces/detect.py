"""Finds the faces in a photo, whichever way up it is, and chooses the one that a label belongs to."""

import itertools
import math
import os
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from faceage_jax.faces import neighbours
from faceage_jax.faces.align import Alignment, Landmarks
from faceage_jax.faces.box import Box
from faceage_jax.faces.decode import Rgb
from faceage_jax.faces.quality import SMALLEST
from faceage_jax.faces.second_look import CLEAR, found_sideways, looked_at_again
from faceage_jax.faces.yunet import CLOSE_UP, LIKELY, PASS_SIDES, POSSIBLE, Detection, YuNet

_TURNS = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}
_MOST_HINTS = 8  # For each search, which bounds the time that a cluttered photo takes.


class Detector:
    """Finds faces, largest first. It is safe to share between threads."""

    def __init__(
        self, path: str | os.PathLike[str] | None = None, fast: bool = False, max_faces: float = math.inf
    ) -> None:
        self._yunet = YuNet(path, fast, max_faces)
        self.sha256 = self._yunet.sha256

    def all_faces(self, photo: Rgb) -> list[Detection]:
        """Returns every detection, including those that are not `human`."""
        faces = self._any_way_up(photo, stop_early=False)
        self._yunet.check_count(len(faces))
        return faces

    def main_faces(self, photo: Rgb) -> list[Detection]:
        """Returns the largest face and any of comparable size, exactly as `all_faces` finds them, but faster.

        Detections that are not `human` are returned only if there are no others.
        """
        faces = self._any_way_up(photo, stop_early=True)
        if faces and not any(face.human for face in faces):
            faces = self.all_faces(photo)
        return [face for face in faces if face.human] or faces

    def quick_faces(self, photo: Rgb) -> list[Detection]:
        """Returns the faces that are found without the slow searches for small faces and for a rotated photo."""
        return self._search(photo, PASS_SIDES[:2], stop_early=False)

    def has_close_up(self, photo: Rgb) -> bool:
        """Tells from the first pass whether a face is so large that the search will leave out the last."""
        faces = self._yunet.search(photo, PASS_SIDES[:1], stop_early=True)
        return any(face.score >= LIKELY and face.box.size > CLOSE_UP * max(photo.shape) for face in faces)

    def faces_in_box(self, photo: Rgb, box: Box) -> list[Detection]:
        """Finds the faces whose middle is in `box`. It searches only around the box, so it finds small faces too."""
        start, end = np.reshape(box, (2, 2))
        margin = max(box.width, box.height) / 2
        corner = (start - margin).clip(0).astype(int)
        right, bottom = np.ceil(end + margin).astype(int)
        for search in (self.main_faces, self.all_faces):
            faces = [
                face.moved(np.c_[np.eye(2), corner]) for face in search(photo[corner[1] : bottom, corner[0] : right])
            ]
            middles = [face.landmarks.mean(0) for face in faces]
            if inside := [face for face, at in zip(faces, middles, strict=True) if ((start <= at) & (at <= end)).all()]:
                return inside
        return []

    def without_neighbours(self, photo: Rgb, landmarks: Landmarks | None, face: Rgb, alignment: Alignment) -> Rgb:
        """Returns an aligned face with the other faces hidden, if its alignment asks for that."""
        if landmarks is None or not alignment.hide_neighbours:
            return face
        return neighbours.hidden(self._yunet, photo, landmarks, face, alignment)

    def _any_way_up(self, photo: Rgb, stop_early: bool) -> list[Detection]:
        """Searches a rotated photo again upright, so that it gets the same landmarks as the upright photo."""
        faces = self._search(photo, PASS_SIDES, stop_early)
        if not (quarters := self._quarter_turns(photo, faces)):
            return faces
        height, width = photo.shape[:2]
        back = {1: [[0, -1, width - 1], [1, 0, 0]], 2: [[-1, 0, width - 1], [0, -1, height - 1]]}
        warp = np.array(back.get(quarters, [[0, 1, 0], [-1, 0, height - 1]]), float)
        upright = [
            face.moved(warp) for face in self._search(cv2.rotate(photo, _TURNS[quarters]), PASS_SIDES, stop_early)
        ]
        faces = [face for face in faces if not any(face.overlaps(other) and other.human for other in upright)]
        faces += [face for face in upright if face.human]
        return sorted(faces, key=lambda face: -face.box.area)

    def _quarter_turns(self, photo: Rgb, faces: list[Detection]) -> int:
        """Finds how many anticlockwise quarter turns set the photo upright."""
        if people := [face for face in faces if face.human]:
            turns = [round(face.tilt / 90) % 4 if abs(face.tilt) > 60 else 0 for face in people]
            return int(np.bincount(turns, [face.box.size for face in people]).argmax())
        best = {0: CLEAR - 0.03}  # The score that a rotation must beat.
        for quarters, turn in _TURNS.items():
            found = self._yunet.search(cv2.rotate(photo, turn), PASS_SIDES[:3], stop_early=True)
            best[quarters] = max((face.score for face in found), default=0)
        return max(best, key=best.__getitem__)

    def _search(self, photo: Rgb, sides: Sequence[int], stop_early: bool) -> list[Detection]:
        faces: list[Detection] = []

        def is_new(face: Detection) -> bool:
            return not any(face.overlaps(known) for known in faces)

        candidates = self._yunet.search(photo, sides, stop_early)
        for first in (face for face in candidates if face.score >= POSSIBLE):
            face = looked_at_again(self._yunet, photo, first)
            if (face.human or first.score >= LIKELY) and is_new(face):
                faces.append(face)
        hints = (face for face in candidates if face.score < POSSIBLE and face.box.size >= SMALLEST and is_new(face))
        for hint in itertools.islice(hints, _MOST_HINTS):
            if (sideways := found_sideways(self._yunet, photo, hint)) and is_new(sideways):
                faces.append(sideways)
        return sorted(faces, key=lambda face: -face.box.area)


def most_central(faces: list[Detection], photo: Rgb) -> Detection:
    """Returns the face nearest to the centre. In a crop around one person, a neighbour may be larger."""
    centre = np.array([photo.shape[1], photo.shape[0]]) / 2
    return min(faces, key=lambda face: float(np.linalg.norm(face.landmarks.mean(0) - centre)))


def clearly_dominant(
    faces: list[Detection], size: Callable[[Detection], float] = lambda face: face.box.area
) -> Detection | None:
    """Returns the face with at least twice the size of any other, if there is one."""
    largest, *others = sorted(faces, key=size, reverse=True)
    return largest if not others or size(largest) >= 2 * size(others[0]) else None
