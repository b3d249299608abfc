"""All that the training loop is told. It holds no test photo."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from faceage_jax.ages import Ranges, years_outside
from faceage_jax.data.leakage.graph import Codes
from faceage_jax.data.pipeline import Pipeline, SoftTargets
from faceage_jax.data.protocols import Indices
from faceage_jax.distribution import Estimate
from faceage_jax.models.weights import Weights
from faceage_jax.training.step import Steps


@dataclasses.dataclass(frozen=True)
class Job:
    config: ConfigDict
    steps: Steps
    pipeline: Pipeline
    train: Indices
    val: Indices
    people: Codes
    targets: Ranges  # Each row's label, on the model's scale.
    first_weights: Callable[[], Weights]  # Not called for a run that resumes.
    soft_targets: SoftTargets | None = None

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.train) / self.config.batch)

    @property
    def error_name(self) -> str:
        exact = not np.ptp(self.targets[self.val], axis=1).any()
        return "error rate" if self.steps.architecture.scale.groups else "MAE" if exact else "years outside the label"

    def validation_misses(self, estimate: Estimate) -> Float[np.ndarray, " val"]:
        misses = np.abs(years_outside(estimate.age, self.targets[self.val]))
        return np.sign(misses) if self.steps.architecture.scale.groups else misses
