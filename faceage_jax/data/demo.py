"""Draws the demo data set, whose synthetic faces change with age. They only serve to test the code."""

import logging
from typing import Any

import cv2
import numpy as np
from etils import epath

from faceage_jax.data import dataset, shards, storage
from faceage_jax.faces.align import SIDE, TEMPLATE
from faceage_jax.faces.decode import Rgb
from faceage_jax.io import files

NAME = "demo"
_PEOPLE, _PHOTOS_EACH = 300, 4
_DRAWING = "drawing-1"  # Change it with the drawing, so that stored demos are made again.

log = logging.getLogger(__name__)


def open_or_draw(name: str, root: epath.Path) -> dataset.Dataset:
    """Opens a prepared data set; the demo is drawn on first use."""
    draw_if_needed(name, root)
    return storage.open_dataset(name, root)


def draw_if_needed(name: str, root: epath.Path) -> None:
    folder = dataset.folder_of(name, root)
    if name == NAME and not _is_drawn(folder):
        with files.locked(folder / ".lock"):
            if not _is_drawn(folder):
                log.info("Drawing %d synthetic faces into %s", _PEOPLE * _PHOTOS_EACH, folder)
                storage.publish(folder, dataset.Description(NAME, "holdout", synthetic=True), _DRAWING, _write)


def _is_drawn(folder: epath.Path) -> bool:
    manifest = storage.read_manifest(folder)
    return manifest is not None and manifest["source_fingerprint"] == _DRAWING


def _write(folder: epath.Path) -> tuple[list[dataset.Row], dict[str, Any]]:
    ages = np.random.default_rng(0).integers(1, 81, _PEOPLE * _PHOTOS_EACH)
    rows = [
        dataset.Row(
            f"drawn_{index:04d}.jpg",
            float(age),
            subject=str(index // _PHOTOS_EACH),
            digest=files.fingerprint([_DRAWING, index]),
        )
        for index, age in enumerate(ages)
    ]
    faces = (draw_face(row.label[0], int(row.subject), index) for index, row in enumerate(rows))
    shards.write_shards(folder, map(shards.encode, faces), len(rows))
    return rows, {"kept": len(rows)}


def draw_face(age: float, person: int, photo: int) -> Rgb:
    """Draws a face. With age the head lengthens, the eyes shrink, the hair turns grey, and lines appear."""
    looks, scene = np.random.default_rng([1, person]), np.random.default_rng([2, photo])
    grown, old = min(age / 20, 1.0), age / 80
    skin = np.array([235, 190, 160]) * looks.uniform(0.5, 1.05)
    hair = (1 - old) * looks.uniform(15, 70) * np.array([1.0, 0.7, 0.4]) + old * 235
    image = np.full((SIDE, SIDE, 3), scene.integers(60, 200, 3), np.uint8)

    def oval(x: float, y: float, across: float, down: float, colour: Any, arc: int = 360, line: int = -1) -> None:
        shade = [float(value) for value in colour]
        cv2.ellipse(image, (int(x), int(y)), (int(across), int(down)), 0, 0, arc, shade, line, cv2.LINE_AA)

    width = 66 + 8 * grown + looks.uniform(-4, 4)
    oval(128, 105, width + 14, 82, hair)
    oval(128, 140 - 8 * old, width, 72 + 16 * grown + 6 * old, skin)
    for line in range(int(age // 16)):
        oval(128, 94 - 8 * line, 42, 3, skin * 0.55, arc=180, line=2)
    left_eye, right_eye, nose, left_lip, right_lip = TEMPLATE
    for x, y in (left_eye, right_eye):
        oval(x, y, 17 - 4 * grown, 14 - 5 * grown - 3 * old, (250, 250, 250))
        oval(x, y, 6, 6, (50, 40, 30))
        oval(x, y + 10, 14, 8, skin * (1 - 0.5 * old), arc=180, line=3)
    oval(*nose, 6 + 7 * grown, 5 + 7 * old, skin * 0.75)
    oval(128, left_lip[1] - 4, (right_lip[0] - left_lip[0]) / 2, scene.uniform(2, 12), (160, 60, 60), 180, 5)

    pose = cv2.getRotationMatrix2D((SIDE / 2, SIDE / 2), scene.uniform(-5, 5), scene.uniform(0.96, 1.04))
    return cv2.warpAffine(image, pose, (SIDE, SIDE), borderMode=cv2.BORDER_REPLICATE)
