"""A trained model's distribution over ages for each clean training face, computed once and cached."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np

from faceage_jax import distribution, wording
from faceage_jax.ages import AgeScale, Ranges
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.pipeline import SoftTargets
from faceage_jax.data.protocols import Indices, Split
from faceage_jax.distributed import hosts, interrupts
from faceage_jax.errors import Preempted, UserError
from faceage_jax.inference.batched import RowPredictor, scoring_batch
from faceage_jax.inference.frozen import REVISION, progress_bar
from faceage_jax.io import files
from faceage_jax.stored import model_folder, run_migrations
from faceage_jax.stored.feature_cache import FeatureCache

_BATCHES_AT_ONCE = 16  # Then they are cached, and a stop signal is heard.

log = logging.getLogger(__name__)


class Teacher:
    def __init__(self, named: str, scale: AgeScale, weight: float, cache: str) -> None:
        self.model = model = model_folder.load(named)
        self._scale, self._weight, self._folder = scale, weight, cache
        if (own := model.architecture.scale).groups and own != scale:
            raise UserError(f"The teacher only names the {own}, and the student has {scale}. Name a teacher in years.")
        self.label, self.seen = model.label(named), model.seen()
        self.digest = files.fingerprint([model.digest, *run_migrations.teacher_settings(model.record)])
        about = f"answers of the teacher {model.architecture}, {model.compute.name}"
        self._cache = FeatureCache(cache, files.fingerprint([REVISION, self.digest, model.compute.name]), about)
        self._held: dict[str, bytes] = {}

    def targets_for(self, pieces: Sequence[tuple[Dataset, Split]], targets: Ranges) -> tuple[Ranges, SoftTargets]:
        """For the rows of all `pieces`: a label, and the teacher's distribution times its share of the row's loss.

        A row without a label gets a draw from that distribution, for what a head fits outside the loss.
        """
        answers = np.concatenate([self._answers(dataset, split["train"]) for dataset, split in pieces])
        own, scale = self.model.architecture.scale, self._scale
        distilled, labels = distribution.rescaled(answers, own, scale), targets.copy()
        bare = np.flatnonzero(np.isnan(targets[:, 0]))
        levels = (0.02 + 0.96 * (bare[:, None] * 0.618034 % 1)).astype(np.float32)
        labels[bare] = (
            distribution.quantile(distilled[bare], levels, scale).round().clip(scale.first, scale.last)[:, None]
        )
        # Of an age that the teacher cannot give, it has nothing to teach.
        shares = np.where(own.excludes(np.concatenate([dataset.labels for dataset, _ in pieces])), 0, self._weight)
        shares[bare] = 1
        return labels, distilled * shares[:, None].astype(np.float32)

    def _answers(self, dataset: Dataset, rows: Indices) -> SoftTargets:
        """Zeros but for `rows`. Every host calls it, and computes its share of what any host lacks."""
        cut = dataset.description  # With a photo's digest, all that decides its stored face.
        source = files.fingerprint([cut.kind, cut.preparation, dataclasses.asdict(cut.alignment)])
        keys = {row: files.fingerprint([source, dataset.rows[row].digest]) for row in rows.tolist()}
        self._held |= {key: found for key in keys.values() if key not in self._held and (found := self._cache.get(key))}
        lacking = hosts.gather([row for row, key in keys.items() if key not in self._held])
        if missing := sorted(set().union(*lacking)):
            self._compute(dataset, np.array(missing), keys)
        answers = np.zeros((len(dataset.rows), len(self.model.architecture.scale)), np.float32)
        for row, key in keys.items():
            answers[row] = np.frombuffer(self._held[key], np.float32)
        return answers

    def _compute(self, dataset: Dataset, rows: Indices, keys: dict[int, str]) -> None:
        log.info("Asking the teacher about %s of %s, once", wording.count_of(len(rows), "photo"), dataset.name)
        predictor, at_once = RowPredictor(self.model, dataset, self._folder), _BATCHES_AT_ONCE * scoring_batch()
        predictor.prepare(rows)
        with progress_bar(len(rows)) as bar:
            for some in np.split(rows, range(at_once, len(rows), at_once)):
                if any(hosts.gather(interrupts.is_terminated())):
                    raise Preempted("Stopped by SIGTERM. The teacher's answers so far are cached for the same command.")
                for row, answer in zip(some.tolist(), predictor(some).estimate.probabilities, strict=True):
                    self._held[keys[row]] = answer.tobytes()
                    self._cache.put(keys[row], answer.tobytes())
                bar.update(len(some))
