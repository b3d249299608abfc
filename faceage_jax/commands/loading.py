"""Starts an estimator for a command. It imports JAX only for a model that needs it."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from faceage_jax import wording
from faceage_jax.inference.estimator import AgeEstimator
from faceage_jax.runtime import xla
from faceage_jax.stored.model_info import ModelInfo
from faceage_jax.stored.onnx_file import ExportedModel

log = logging.getLogger(__name__)


@contextlib.contextmanager
def estimator(model: ModelInfo, detector: str | None, **options: Any) -> Iterator[AgeEstimator]:
    with contextlib.ExitStack() as settings:
        if not isinstance(model, ExportedModel):
            xla.dispatch_in_turn()
            settings.enter_context(xla.compilation_cache())
        yield AgeEstimator(model, detector, **options)


def warn_of_limits(model: ModelInfo) -> None:
    if model.record["run"]["synthetic"]:
        log.warning("This model was trained on synthetic drawings. Its ages for real faces are meaningless.")
    if not model.calibration.calibrated and not model.scale.groups:
        basis = wording.people_or_photos(model.calibration.people, model.calibration.images)
        log.warning("This model's intervals are uncalibrated, because only %s in validation had exact ages.", basis)
    if model.alignment.method == "none":
        log.warning("This model was trained with --align=none, so it treats each whole photo as one face.")
