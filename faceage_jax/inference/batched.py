"""Running a model over rows of a data set, each exactly once, on any number of hosts."""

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
from faceage_jax.models import precision
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import Architecture, Images
from faceage_jax.models.weights import Arrays, blank_model, model_with
from faceage_jax.runtime import parallel


def predict_rows(
    architecture: Architecture, arrays: Arrays, pipeline: Pipeline, rows: Indices, compute: Compute | None = None
) -> ModelOutput:
    """As `predict` would estimate them, whatever the pipeline's batch. `arrays` are on every device."""
    if not len(rows):
        bins, width = len(architecture.scale), blank_model(architecture).backbone.width
        age, probabilities, embedding = (np.zeros(shape, np.float32) for shape in (0, (0, bins), (0, width)))
        return ModelOutput(Estimate(age, probabilities), embedding)
    compute = compute or precision.served()
    pipeline = dataclasses.replace(pipeline, batch=scoring_batch(head_alone=architecture.train_blocks == 0))
    return over_rows(
        functools.partial(compiled_predict(architecture, compute, mesh.all_devices()), arrays), pipeline, rows
    )


def host_pipeline(dataset: Dataset, alignment: Alignment, res: int, batch: int, workers: int = 0) -> Pipeline:
    workers = workers or (1 if jax.default_backend() == "cpu" else min(16, parallel.core_count()))
    return Pipeline(dataset, alignment, res, batch, jax.process_index(), jax.process_count(), workers)


def scoring_batch(head_alone: bool = False) -> int:
    """Enough to fill an accelerator. A CPU gains nothing from more images, and pays for the padding."""
    return jax.device_count() * (64 if head_alone or jax.default_backend() != "cpu" else 16)


def over_rows(function: Callable[..., Any], pipeline: Pipeline, rows: Indices) -> Any:
    """Host arrays with an entry for each of `rows`, the same on every host. The padding is cut off."""
    results: list[Any] = []
    with pipeline.evaluation(rows) as batches:
        for images in batches:
            results.append(function(mesh.shard(images)))
            if len(results) > 1:  # One batch behind, so that the devices never wait.
                results[-2] = mesh.to_host(results[-2])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *results)


@functools.cache
def compiled_predict(architecture: Architecture, compute: Compute, devices: Mesh) -> Any:
    def predict(arrays: Arrays, images: Images) -> ModelOutput:
        return model_with(architecture, compute, arrays).predict(images)

    return mesh.jit(predict, devices, (False, True))
