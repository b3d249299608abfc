"""Runs a JAX model for the estimator. Prediction imports JAX only through this module."""

from typing import Any

import jax
import numpy as np

from faceage_jax.distribution import ModelOutput
from faceage_jax.faces.decode import Rgb
from faceage_jax.inference.answers import Explanation, TreePath
from faceage_jax.models import target
from faceage_jax.models.heads.forest import ForestHead
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import Images
from faceage_jax.models.weights import Arrays, model_with
from faceage_jax.runtime import xla
from faceage_jax.stored import model_folder
from faceage_jax.stored.model_info import ModelInfo

BATCH_SIZES = (1, 4, 16)  # Only these shapes are compiled.
PATHS_PER_TREE = 3


class JaxBackend:
    def __init__(self, info: ModelInfo) -> None:
        xla.take_memory_as_needed()
        self.model = model = info if isinstance(info, model_folder.SavedModel) else model_folder.load(info)
        self._arrays = jax.device_put(model.arrays)

        def predict(arrays: Arrays, images: Images) -> ModelOutput:
            return model_with(model.architecture, model.compute, arrays).predict(images)

        def explain_batch(arrays: Arrays, images: Images) -> tuple[Any, Any]:
            network = model_with(model.architecture, Compute(), arrays)
            outputs, features = network(images)
            return features.head_maps, network.head.tree_leaves(outputs) if isinstance(network.head, ForestHead) else ()

        self._predict_batch, self._explain_batch = target.jit(predict), target.jit(explain_batch)

    def predict(self, faces: np.ndarray) -> ModelOutput:
        parts = []
        while len(faces):
            size = max(size for size in BATCH_SIZES if len(faces) >= 0.75 * size)  # Padding costs as much as a face.
            batch, faces = faces[:size], faces[size:]
            padded = np.resize(batch, (size, *batch.shape[1:]))
            parts.append(jax.device_get(self._predict_batch(self._arrays, padded)).at(slice(len(batch))))
        return ModelOutput.joined(parts)

    def explain(self, face: Rgb) -> Explanation:
        energy, forest = jax.device_get(self._explain_batch(self._arrays, face[None]))
        maps = None if energy is None else np.moveaxis(energy[0] / np.maximum(energy[0].max((0, 1)), 1e-30), -1, 0)
        return Explanation(maps, _likeliest_paths(*forest) if forest else [])


def _likeliest_paths(log_weights: np.ndarray, means: np.ndarray, spreads: np.ndarray) -> list[TreePath]:
    depth, paths = log_weights.shape[-1].bit_length() - 1, []
    for tree, weights in enumerate(np.exp(log_weights[0])):
        for leaf in np.argsort(-weights)[:PATHS_PER_TREE]:
            turns = f"{leaf:0{depth}b}".replace("0", "L").replace("1", "R")
            paths.append(TreePath(tree, turns, *map(float, (weights[leaf], means[tree, leaf], spreads[tree, leaf]))))
    return paths
