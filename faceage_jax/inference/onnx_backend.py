"""Runs an exported model for the estimator, on ONNX Runtime."""

import numpy as np

from faceage_jax.distribution import Estimate, ModelOutput
from faceage_jax.errors import UserError
from faceage_jax.faces.decode import Rgb
from faceage_jax.inference.answers import Explanation
from faceage_jax.stored.onnx_file import NETWORK_OUTPUTS, ExportedModel

NO_EXPLANATIONS = "An .onnx file cannot explain its estimates. Use the model that it was exported from."
_BATCH = 16  # ONNX Runtime keeps the memory of its largest batch.


class OnnxBackend:
    def __init__(self, model: ExportedModel) -> None:
        self._session = model.session

    def predict(self, faces: np.ndarray) -> ModelOutput:
        batches = np.split(faces, range(_BATCH, len(faces), _BATCH))
        parts = (self._session.run(NETWORK_OUTPUTS, {"images": batch}) for batch in batches)
        return ModelOutput.joined(ModelOutput(Estimate(*estimate), embedding) for *estimate, embedding in parts)

    def explain(self, face: Rgb) -> Explanation:
        raise UserError(NO_EXPLANATIONS)
