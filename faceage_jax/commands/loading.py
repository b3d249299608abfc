"""Starts an estimator for a command. It imports JAX only for a model that needs it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from faceage_jax.inference.estimator import AgeEstimator
from faceage_jax.runtime import xla
from faceage_jax.stored.model_info import ModelInfo
from faceage_jax.stored.onnx_file import ExportedModel


@contextlib.contextmanager
def estimator(model: ModelInfo, detector: str | None, **options: Any) -> Iterator[AgeEstimator]:
    with contextlib.ExitStack() as settings:
        if not isinstance(model, ExportedModel):
            xla.dispatch_in_turn()
            settings.enter_context(xla.compilation_cache())
        yield AgeEstimator(model, detector, **options)
