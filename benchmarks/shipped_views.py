"""The FairFace photos on which the built-in models are fitted, and the edited views of them."""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from faceage_jax.data import augment
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.pipeline import Pipeline
from faceage_jax.data.protocols import Indices
from faceage_jax.data.shards import FaceSource
from faceage_jax.faces.align import resize
from faceage_jax.faces.decode import Rgb
from faceage_jax.faces.quality import Quality


def in_order(dataset: Dataset) -> Indices:
    """Returns the training rows, sharpest first, so that the first rows have the same mix of ages as all rows."""
    rows = np.flatnonzero([row.part == "train" for row in dataset.rows])
    faces, ranges, places = FaceSource(dataset.shards), dataset.labels[rows, 0], np.zeros(len(rows))
    qualities = np.array([Quality.of(faces[row]) for row in rows.tolist()])
    detail, light = qualities.T
    detail *= light.clip(max=150)  # In a dark photo, noise counts as detail.
    for own in (ranges == low for low in np.unique(ranges)):
        places[own] = ((-detail[own]).argsort().argsort() + 0.5) / own.sum()
    return rows[places.argsort(stable=True)]


def unframed(picture: Rgb) -> Rgb:
    """Fills the black frame around a tight crop with the colours beside it. Ordinary portraits have no such frame."""
    side, filled = len(picture), picture.astype(np.float32)
    outline = np.zeros((side, side), np.uint8)
    cv2.fillConvexPoly(outline, cv2.convexHull(cv2.findNonZero((picture.max(-1) > 12).astype(np.uint8))), 1)
    inside = cv2.GaussianBlur(cv2.erode(outline, np.ones((9, 9))).astype(np.float32), (0, 0), 1.5)[..., None]
    layers = cv2.resize(np.dstack([filled * inside, inside]), (32, 32), interpolation=cv2.INTER_AREA)
    spread = np.sum([cv2.GaussianBlur(layers, (0, 0), sigma) / sigma**4 for sigma in (1, 3, 9)], axis=0)
    around = cv2.resize(spread[..., :3] / (spread[..., 3:] + 1e-12), (side, side), interpolation=cv2.INTER_CUBIC)
    return (filled * inside + around * (1 - inside)).clip(0, 255).round().astype(np.uint8)


def with_number(picture: Rgb, random: Generator) -> Rgb:
    return augment.with_number(picture, len(picture) // 3, random)


def beside_hidden_neighbour(picture: Rgb, random: Generator) -> Rgb:
    """Blackens a head's area on one side of the face, as hiding a neighbour does."""
    points = np.indices(picture.shape[:2]).T / len(picture)
    centre = 0.5 + random.choice([-1, 1]) * random.uniform(0.4, 0.75), random.uniform(0.35, 0.75)
    head = np.linalg.norm((points - centre) / (0.52, 0.68), axis=-1)
    own = np.linalg.norm((points - (0.5, 0.53)) / (0.32, 0.42) / random.uniform(0.92, 1.08), axis=-1)
    return (picture * (1 - np.minimum(1 - head, own - 1) / 0.04).clip(0, 1)[..., None]).astype(np.uint8)


def saved_again(picture: Rgb, random: Generator) -> Rgb:
    """Adds the artefacts of a JPEG of another size, and the small shift that they cause in the landmarks."""
    side = len(picture)
    photo = resize(picture, int(side * random.uniform(0.5, 1.2)))
    artefacts = augment.compressed(photo, random, (60, 92)).astype(np.float32) - photo
    changed = (picture + cv2.resize(artefacts, (side, side))).clip(0, 255).round().astype(np.uint8)
    warp = cv2.getRotationMatrix2D((side / 2, side / 2), random.normal(0, 0.4), random.normal(1, 0.006))
    warp[:, 2] = warp[:, 2] + random.normal(0, side / 300, 2)
    return cv2.warpAffine(changed, warp, (side, side), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


def as_old_print(picture: Rgb, random: Generator) -> Rgb:
    """Imitates a scan of a print: faded or without colour, soft, and grainy."""
    side = len(picture)
    faded = cv2.addWeighted(
        augment.sepia(picture, random), share := min(1, random.uniform(0.3, 1.5)), picture, 1 - share, 0
    )
    if random.random() < 0.3:
        faded = cv2.cvtColor(cv2.cvtColor(faded, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    grain = cv2.GaussianBlur(random.normal(0, random.uniform(3, 16), (side, side)), (0, 0), random.uniform(0.5, 1.2))
    soft = cv2.GaussianBlur(faded, (0, 0), side * random.uniform(0.001, 0.006))
    return (soft + grain[..., None]).clip(0, 255).round().astype(np.uint8)


# Each edit, with its probability. A view costs a pass of the tower, so it combines several.
EDITS: dict[Callable[[Rgb, Generator], Rgb], float] = {
    with_number: 0.8,
    as_old_print: 0.3,
    augment.in_coloured_light: 0.35,
    beside_hidden_neighbour: 0.15,
    saved_again: 0.4,
}
_UNFRAMED = 0.7  # The share of faces without their frame. The others stand for users' tight crops.


class Edited(Pipeline):
    """Serves a face as view 0, and edits of that picture as the other views. They all have the same crop."""

    def picture(self, row: int, view: int) -> Rgb:
        picture, digest = super().picture(row, 0), int(self.dataset.rows[row].digest, 16)
        if np.random.default_rng(digest).random() < _UNFRAMED:
            picture = unframed(picture)
        random = np.random.default_rng([digest, view])
        for edit, probability in EDITS.items() if view else ():
            picture = edit(picture, random) if random.random() < probability else picture
        return picture
