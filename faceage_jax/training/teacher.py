"""Computes and caches the soft targets for distillation: a trained model's age distribution for each face."""

import math
from collections.abc import Generator, Sequence

import numpy as np

from faceage_jax import distribution
from faceage_jax.ages import AgeScale, Ranges
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.pipeline import SoftTargets
from faceage_jax.data.protocols import Indices, Split
from faceage_jax.errors import UserError
from faceage_jax.inference.batched import RowPredictor, scoring_batch
from faceage_jax.inference.frozen import REVISION, fill_cache
from faceage_jax.io import files
from faceage_jax.stored import model_folder, run_migrations
from faceage_jax.stored.feature_cache import FeatureCache

_BATCHES_AT_ONCE = 16  # After so many, the results are cached and SIGTERM is noticed.


class Teacher:
    def __init__(self, named: str, scale: AgeScale, weight: float, cache: str) -> None:
        self.model = model = model_folder.load(named)
        self._scale, self._weight, self._folder = scale, weight, cache
        if (own := model.architecture.scale).groups and own != scale:
            raise UserError(f"The teacher predicts the {own}, and the student {scale}. Use a teacher in years.")
        self.label, self.seen = model.label(named), model.seen()
        self.digest = run_migrations.teacher_digest(model)
        about = f"soft targets of the teacher {model.architecture}, {model.compute.name}"
        fingerprint = files.fingerprint([REVISION, self.digest, model.compute.name])
        self._cache = FeatureCache(cache, fingerprint, about, memory=math.inf)

    def targets_for(self, pieces: Sequence[tuple[Dataset, Split]], targets: Ranges) -> tuple[Ranges, SoftTargets]:
        """Returns each row's label, and its soft target multiplied by that target's share of the loss.

        A row without a label gets a draw from its soft target, for the parts that a head fits outside the loss.
        """
        probabilities = np.concatenate([self._probabilities(dataset, split["train"]) for dataset, split in pieces])
        own, scale = self.model.architecture.scale, self._scale
        soft, labels = distribution.rescaled(probabilities, own, scale), targets.copy()
        unlabelled = np.flatnonzero(np.isnan(targets[:, 0]))
        levels = (0.02 + 0.96 * (unlabelled[:, None] * 0.618034 % 1)).astype(np.float32)
        labels[unlabelled] = (
            distribution.quantile(soft[unlabelled], levels, scale).round().clip(scale.first, scale.last)[:, None]
        )
        # A label outside the teacher's range is trained on without a soft target.
        shares = np.where(own.excludes(np.concatenate([dataset.labels for dataset, _ in pieces])), 0, self._weight)
        shares[unlabelled] = 1
        return labels, soft * shares[:, None].astype(np.float32)

    def _probabilities(self, dataset: Dataset, rows: Indices) -> SoftTargets:
        """Returns the teacher's distribution for each of `rows`, and zeros for the other rows. Every host calls it."""
        about = dataset.description  # Together with a photo's digest, this decides its stored face.
        source = files.fingerprint([about.kind, about.preparation, about.alignment.geometry])
        keys = [files.fingerprint([source, dataset.rows[row].digest]) for row in rows]

        def compute(missing: Indices) -> Generator[np.ndarray, None, None]:
            predictor, at_once = RowPredictor(self.model, dataset, self._folder), _BATCHES_AT_ONCE * scoring_batch()
            predictor.prepare(rows[missing])
            for start in range(0, len(missing), at_once):
                yield predictor(rows[missing[start : start + at_once]]).estimate.probabilities

        fill_cache(self._cache, keys, "soft targets", compute)
        probabilities = np.zeros((len(dataset.rows), len(self.model.architecture.scale)), np.float32)
        for row, key in zip(rows, keys, strict=True):
            probabilities[row] = np.frombuffer(self._cache.get(key) or b"", np.float32)
        return probabilities
