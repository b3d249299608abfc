"""Running a saved model over rows of a prepared data set."""

from faceage_jax.data.dataset import Dataset
from faceage_jax.data.protocols import Indices
from faceage_jax.distributed import mesh
from faceage_jax.distribution import ModelOutput
from faceage_jax.inference.batched import host_pipeline, predict_rows, scoring_batch
from faceage_jax.inference.frozen import FrozenFeatures
from faceage_jax.models.weights import frozen_names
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
        return output._replace(estimate=model.correction(output.estimate, model.architecture.scale))
