"""Runs a model over rows of a data set, each exactly once, on any number of hosts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from faceage_jax.data.dataset import Dataset
from faceage_jax.data.pipeline import Pipeline
from faceage_jax.data.protocols import Indices
from faceage_jax.distributed import mesh
from faceage_jax.distribution import Estimate, ModelOutput
from faceage_jax.faces.align import Alignment
from faceage_jax.inference.frozen import FrozenFeatures
from faceage_jax.models import precision
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import Architecture, Images
from faceage_jax.models.weights import Arrays, blank_model, frozen_names, model_with
from faceage_jax.runtime import parallel
from faceage_jax.stored import feature_cache
from faceage_jax.stored.model_folder import SavedModel


class RowPredictor:
    """Gives a model's outputs for rows. With a frozen backbone, it shares the features in `cache` with training."""

    def __init__(self, model: SavedModel, dataset: Dataset, cache: str | None = None) -> None:
        architecture, arrays = model.architecture, model.arrays
        self._model, self._frozen = model, None
        self._pipeline = host_pipeline(dataset, model.alignment, architecture.res, scoring_batch())
        if architecture.train_blocks == 0:
            folder = feature_cache.default_folder() if cache is None else cache
            self._frozen = FrozenFeatures(architecture, arrays, model.compute, self._pipeline, folder)
            self._pipeline = self._frozen.pipeline
            arrays = {name: arrays[name] for name in arrays.keys() - frozen_names(architecture)}
        self._arrays = mesh.replicate(arrays)

    def prepare(self, rows: Indices) -> None:
        if self._frozen:
            self._frozen.fill(rows)

    def __call__(self, rows: Indices) -> ModelOutput:
        self.prepare(rows)
        model = self._model
        output = predict_rows(model.architecture, self._arrays, self._pipeline, rows, model.compute)
        return output._replace(estimate=model.corrected(output))


def predict_rows(
    architecture: Architecture, arrays: Arrays, pipeline: Pipeline, rows: Indices, compute: Compute | None = None
) -> ModelOutput:
    """Estimates rows as `predict` would, whatever the pipeline's batch. `arrays` must be on every device."""
    if not len(rows):
        bins, width = len(architecture.scale), blank_model(architecture).backbone.width
        age, probabilities, embedding = (np.zeros(shape, np.float32) for shape in (0, (0, bins), (0, width)))
        return ModelOutput(Estimate(age, probabilities), embedding)
    compute = compute or precision.served()
    pipeline = dataclasses.replace(pipeline, batch=scoring_batch(head_alone=architecture.train_blocks == 0))
    predict = compiled_predict(architecture, compute, mesh.all_devices())
    return over_rows(functools.partial(predict, arrays), pipeline, rows)


def host_pipeline(dataset: Dataset, alignment: Alignment, res: int, batch: int, workers: int = 0) -> Pipeline:
    workers = workers or (1 if jax.default_backend() == "cpu" else min(16, parallel.core_count()))
    return Pipeline(dataset, alignment, res, batch, jax.process_index(), jax.process_count(), workers)


def scoring_batch(head_alone: bool = False) -> int:
    """Returns a batch size that fills an accelerator. On a CPU, a larger batch would only add padding."""
    return jax.device_count() * (64 if head_alone or jax.default_backend() != "cpu" else 16)


def over_rows(function: Callable[..., Any], pipeline: Pipeline, rows: Indices) -> Any:
    """Applies `function` to batches of `rows`, and returns the same NumPy arrays on every host, without padding."""
    results: list[Any] = []
    with pipeline.evaluation(rows) as batches:
        for images in batches:
            results.append(function(mesh.shard(images)))
            if len(results) > 1:  # Copying stays one batch behind, so that the devices never wait.
                results[-2] = mesh.to_host(results[-2])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *results)


@functools.cache
def compiled_predict(architecture: Architecture, compute: Compute, devices: Mesh) -> Any:
    def predict(arrays: Arrays, images: Images) -> ModelOutput:
        return model_with(architecture, compute, arrays).predict(images)

    return mesh.jit(predict, devices, (False, True))
