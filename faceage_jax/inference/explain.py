"""A model's reasons for one face: where its ABC heads look, and which paths its forest takes."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from faceage_jax.faces.decode import Rgb
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import Architecture, Images
from faceage_jax.models.weights import Arrays, model_with

PATHS_PER_TREE = 3


@dataclasses.dataclass(frozen=True)
class TreePath:
    tree: int
    turns: str  # From the root, L or R at each level.
    probability: float  # Within its tree.
    leaf_age: float  # Years; for age groups, a position among the groups' indices.
    leaf_spread: float  # The leaf's standard deviation.


@dataclasses.dataclass(frozen=True)
class Explanation:
    head_maps: Float[np.ndarray, "heads height width"] | None  # Each head's output energy, scaled to peak at 1.
    paths: list[TreePath]  # Each tree's most likely ones; empty without a forest.


class Explainer:
    def __init__(self, architecture: Architecture, arrays: Arrays) -> None:
        self._architecture, self._arrays = architecture, arrays
        self._look_inside = jax.jit(self._insides)

    def __call__(self, aligned: Rgb) -> Explanation:
        energy, forest = jax.device_get(self._look_inside(self._arrays, aligned[None]))
        maps = None if energy is None else np.moveaxis(energy[0] / np.maximum(energy[0].max((0, 1)), 1e-30), -1, 0)
        return Explanation(maps, _likeliest_paths(*forest) if forest else [])

    def _insides(self, arrays: Arrays, images: Images) -> tuple[Any, Any]:
        model = model_with(self._architecture, Compute(), arrays)
        outputs, features = model(images)
        return features.head_maps, model.head.tree_leaves(outputs)


def _likeliest_paths(log_weights: np.ndarray, means: np.ndarray, spreads: np.ndarray) -> list[TreePath]:
    depth = log_weights.shape[-1].bit_length() - 1
    return [
        TreePath(
            tree,
            f"{leaf:0{depth}b}".replace("0", "L").replace("1", "R"),
            float(np.exp(weights[leaf])),
            float(means[tree, leaf]),
            float(spreads[tree, leaf]),
        )
        for tree, weights in enumerate(log_weights[0])
        for leaf in np.argsort(-weights)[:PATHS_PER_TREE]
    ]
