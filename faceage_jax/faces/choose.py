"""Choosing the face that a photo's label belongs to."""

from collections.abc import Callable

import numpy as np

from faceage_jax.faces.box import Box
from faceage_jax.faces.decode import Rgb
from faceage_jax.faces.detect import Detector
from faceage_jax.faces.yunet import Detection

DOMINANCE = 2.0


def most_central(faces: list[Detection], photo: Rgb) -> Detection:
    """The face nearest to the centre. In a photo that is cropped around one person, a neighbour may be larger."""
    centre = np.array([photo.shape[1], photo.shape[0]]) / 2
    return min(faces, key=lambda face: float(np.linalg.norm(face.landmarks.mean(0) - centre)))


def clearly_dominant(
    faces: list[Detection], size: Callable[[Detection], float] = lambda face: face.box.area
) -> Detection | None:
    """The face with at least twice the size of any other, if there is one."""
    largest, *others = sorted(faces, key=size, reverse=True)
    return largest if not others or size(largest) >= DOMINANCE * size(others[0]) else None


def faces_in_box(detector: Detector, photo: Rgb, box: Box) -> list[Detection]:
    """The faces whose middle is in `box`. Only its surroundings are searched, so a small face is found as well."""
    start, end = np.reshape(box, (2, 2))
    margin = max(box.width, box.height) / 2
    corner = (start - margin).clip(0).astype(int)
    right, bottom = np.ceil(end + margin).astype(int)
    for search in (detector.main_faces, detector.all_faces):
        faces = [face.moved(np.c_[np.eye(2), corner]) for face in search(photo[corner[1] : bottom, corner[0] : right])]
        middles = [face.landmarks.mean(0) for face in faces]
        if inside := [face for face, at in zip(faces, middles, strict=True) if ((start <= at) & (at <= end)).all()]:
            return inside
    return []
