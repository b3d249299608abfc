"""FG-NET: `images/001A02.JPG` is subject 1 at age 2, and `points/001a02.pts` holds its landmarks."""

import re
from pathlib import Path

import numpy as np

from faceage_jax import wording
from faceage_jax.data.dataset import Description, Row
from faceage_jax.data_prep.source import Photo, Problem, Source, files_under, wrong_folder
from faceage_jax.faces.align import Landmarks
from faceage_jax.faces.listing import is_photo

_EXPECTED = "images/001A02.JPG and points/001a02.pts"
_NAME = re.compile(r"([0-9]{3})a([0-9]{2})[a-z]?")
_FIVE_POINTS = [31, 36, 67, 48, 54]  # Of its 68, which are not in dlib's order.


def read(folder: Path) -> Source:
    found = files_under(folder, _EXPECTED)
    points = {file.stem.casefold(): file for file in found if file.suffix.casefold() == ".pts"}
    source = Source(Description("fgnet", "lopo"))
    for file in filter(is_photo, found):
        path, stem = file.relative_to(folder).as_posix(), file.stem.casefold()
        if name := _NAME.fullmatch(stem):
            row = Row(path, float(name[2]), subject=name[1])
            source.photos.append(Photo(file, row, landmarks=_landmarks(points.get(stem))))
        else:
            source.problems.append(Problem("", path, "name gives no subject and age"))
    if not source.photos:
        raise wrong_folder(folder, _EXPECTED)
    if without := [photo.row.path for photo in source.photos if photo.landmarks is None]:
        source.notes.append(f"no usable .pts file, so the detector aligned {wording.some_of(without, 3)}")
    return source


def _landmarks(file: Path | None) -> Landmarks | None:
    body = file.read_bytes().partition(b"{")[2] if file else b""
    numbers = re.findall(rb"-?[0-9]+\.?[0-9]*(?:e[+-]?[0-9]+)?", body)
    if len(numbers) != 2 * 68:
        return None
    points = np.array([float(number) for number in numbers]).reshape(68, 2)[_FIVE_POINTS]
    return points if np.ptp(points, axis=0).all() else None
