"""All that a run needs, and what follows from it for each fold."""

import dataclasses
from typing import Any

import numpy as np
from flax import nnx
from jaxtyping import Float
from ml_collections import ConfigDict

from faceage_jax import wording
from faceage_jax.ages import typical_ages
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.leakage.seen import Seen
from faceage_jax.data.leakage.training_sets import TrainingSets
from faceage_jax.data.pipeline import Pipeline
from faceage_jax.data.protocols import Indices, Known, Protocol, Split
from faceage_jax.distribution import Estimate, Spread
from faceage_jax.errors import UserError
from faceage_jax.experiments.setup import machine
from faceage_jax.experiments.setup.identity import settings_of
from faceage_jax.experiments.setup.starting_point import StartingPoint
from faceage_jax.inference.frozen import FrozenFeatures
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import Weights, blank_model
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.predictions import Predictions
from faceage_jax.stored.estimates_file import Estimates
from faceage_jax.stored.model_folder import SavedModel
from faceage_jax.training.job import Job
from faceage_jax.training.step import Steps
from faceage_jax.training.teacher import Teacher

_MOST_CROSS_FITTED = 5000  # Photos. With more, a tenth is hardly missed.


@dataclasses.dataclass(frozen=True)
class Plan:
    config: ConfigDict
    sets: TrainingSets
    protocol: Protocol
    start: StartingPoint
    steps: Steps
    pipeline: Pipeline
    frozen: FrozenFeatures | None
    teacher: Teacher | None
    seen: Seen  # By the models in `init` and `teacher`.
    known: Known  # The same, as rows of the main set.

    @property
    def dataset(self) -> Dataset:
        return self.sets.main

    @property
    def architecture(self) -> Architecture:
        return self.steps.architecture

    @property
    def sources(self) -> list[SavedModel]:
        """The trained models in `init` and `teacher`."""
        return list(filter(None, (self.start.trained, self.teacher.model if self.teacher else None)))

    @property
    def cross_fits(self) -> bool:
        """Only for one small run, where nothing says how to validate."""
        config, rows = self.config, self.sets.labels
        given = config.validation_share is not None or self.protocol.gives_validation or not self.dataset.is_labelled
        return config.cross_fit > 1 and len(self.protocol) == 1 and len(rows) <= _MOST_CROSS_FITTED and not given

    def split(self, fold: int) -> Split:
        split = self.sets.extended(self.protocol.split(fold, self.known, validate=not self.cross_fits))
        if self.steps.optimizer.schedule == "plateau" and not len(split["val"]):
            raise UserError("The plateau schedule needs validation photos, and this run has none. Choose another.")
        return split

    def job(self, split: Split) -> Job:
        targets, soft_targets = self.architecture.scale.targets(self.sets.labels), None
        if self.teacher:
            targets, soft_targets = self.teacher.targets_for(self.sets.each(split), targets)

        def first_weights() -> Weights:
            return self.start.weights(typical_ages(targets[split["train"]]))

        images = self.config.epochs * len(split["train"])
        return Job(
            self.config,
            self.steps,
            dataclasses.replace(self.pipeline, processes=machine.input_processes(self.config, images)),
            split["train"],
            split["val"],
            self.protocol.graph.person,
            targets,
            first_weights,
            soft_targets,
        )

    def calibration(self, rows: Indices, spread: Float[np.ndarray, "3 rows"]) -> Calibration:
        people, named = self.protocol.graph.person[rows], self.protocol.has_subjects
        return Calibration.fit(Spread(*spread), self.dataset.labels[rows], people, self.architecture.scale, named)

    def predictions(self, estimates: Estimates, calibration: Calibration, fold: int) -> Predictions | None:
        rows, estimate = estimates.test_rows, Estimate(estimates.test_age, estimates.test_probabilities)
        return (
            Predictions.of(self.dataset, rows, estimate, calibration, self.architecture.scale, fold)
            if len(rows)
            else None
        )

    def identity(self, fold: int | str) -> dict[str, Any]:
        """What makes two runs the same run: settings and contents, never names or paths."""
        return settings_of(self.config.to_dict()) | {
            "data": self.dataset.fingerprint,
            "also": [dataset.fingerprint for dataset in self.sets.also],
            "init": self.start.digest,
            "teacher": self.teacher.digest if self.teacher else None,
            "frozen": self.frozen.digest if self.frozen else None,
            "code": dict(zip(("backbone", "head"), self.architecture.code, strict=True)),
            "hash_kinds": [list(dataset.hash_kinds) for dataset in self.sets],
            "protocol": self.protocol.name,
            "fold": fold,
        }

    def description(self) -> dict[str, Any]:
        """For people: it heads results, reports and the model card."""
        return {
            "name": self.config.name,
            "model": str(self.architecture),
            "init": self.start.label,
            "dataset": self.dataset.name,
            **({"also": [dataset.name for dataset in self.sets.also]} if self.sets.also else {}),
            **({"teacher": self.teacher.label} if self.teacher else {}),
            **({"terms": terms} if (terms := sorted({own for model in self.sources for own in model.terms})) else {}),
            "synthetic": self.dataset.description.synthetic,
            "protocol": self.protocol.name,
            **{key: self.config[key] for key in ("recipe", "epochs", "batch", "seed")},
            "dtype": self.steps.compute.name,
            "accumulate": self.steps.accumulate,
        }

    def notes(self) -> list[str]:
        """Ways in which this run is not what its name suggests."""
        notes = [note for note in (self.config.note, *self.known.notes) if note]
        method = self.pipeline.alignment.method
        aligned_otherwise = any(model.alignment.method != method for model in self.sources)
        if aligned_otherwise and self.seen.trained.needs_same_alignment(self.dataset):
            notes.append(
                "The source model's photos were prepared with another --align, and it or this data set is from an "
                "earlier release. Near-copies of those photos may go unrecognised."
            )
        if known := int((self.protocol.given_val & self.known.trained).sum()):
            photos = wording.count_of(known, "photo")
            notes.append(f"Left out of validation: {photos} of people whom the source model trained on.")
        if (given := self.protocol.given_folds) != list(range(len(given))):
            notes.append(f"Folds count from 0: folds 0 to {len(given) - 1} are the table's {wording.some_of(given)}.")
        if self.steps.accumulate > 1 and nnx.state(blank_model(self.architecture), nnx.BatchStat):
            notes.append(
                f"With accumulation, BatchNorm sees a micro-batch of {self.config.batch // self.steps.accumulate} "
                f"images, not the batch of {self.config.batch}."
            )
        return notes
