"""A config and its data set, checked and resolved into everything that a run needs, before any compiling."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Float
from ml_collections import ConfigDict

from faceage_jax import wording
from faceage_jax.ages import OLDEST, AgeScale, range_name, typical_ages
from faceage_jax.data import demo, likenesses
from faceage_jax.data.augment import Augmentation
from faceage_jax.data.dataset import Dataset, open_dataset
from faceage_jax.data.pipeline import Pipeline
from faceage_jax.data.protocols import Indices, Known, Protocol, Split
from faceage_jax.data.seen import Seen
from faceage_jax.data.training_sets import TrainingSets
from faceage_jax.distributed import hosts, mesh
from faceage_jax.distribution import Estimate, Spread
from faceage_jax.errors import UserError
from faceage_jax.experiments import machine
from faceage_jax.experiments.starting_point import StartingPoint
from faceage_jax.faces.align import MAX_ZOOM
from faceage_jax.inference.batched import host_pipeline
from faceage_jax.inference.frozen import FrozenFeatures
from faceage_jax.models import precision, registry
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import Weights, blank_model, frozen_names
from faceage_jax.scoring.calibration import Calibration, Evidence
from faceage_jax.scoring.predictions import Predictions
from faceage_jax.stored import migrations
from faceage_jax.stored.estimates_file import Estimates
from faceage_jax.training.job import Job
from faceage_jax.training.optimizer import OptimizerSpec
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
    def cross_fits(self) -> bool:
        """Only for one small run, where nothing says how to validate."""
        config, rows = self.config, self.sets.labels
        given = config.validation_share is not None or self.protocol.gives_validation or not self.dataset.is_labelled
        return config.cross_fit > 1 and len(self.protocol) == 1 and len(rows) <= _MOST_CROSS_FITTED and not given

    def split(self, fold: int) -> Split:
        split = self.protocol.split(fold, self.known, validate=not self.cross_fits)
        if self.steps.optimizer.schedule == "plateau" and not len(split["val"]):
            raise UserError("The plateau schedule needs validation photos, and this run has none. Choose another.")
        return self.sets.extended(split)

    def job(self, split: Split) -> Job:
        targets, lessons = self.architecture.scale.targets(self.sets.labels), None
        if self.teacher:
            targets, lessons = self.teacher.teach(self.sets.each(split), targets)

        def first_weights() -> Weights:
            return self.start.weights(typical_ages(targets[split["train"]]))

        images = self.config.epochs * len(split["train"])
        return Job(
            self.config,
            self.steps,
            dataclasses.replace(self.pipeline, processes=machine.input_processes(self.config, images)),
            split["train"],
            split["val"],
            self.protocol.same.person,
            targets,
            first_weights,
            lessons,
        )

    def calibration(self, rows: Indices, spread: Float[np.ndarray, "3 rows"]) -> Calibration:
        people, named = self.protocol.same.person[rows], self.protocol.has_subjects
        evidence = Evidence(Spread(*spread), self.dataset.labels[rows], people, named)
        return Calibration.fit(evidence, self.architecture.scale)

    def predictions(self, estimates: Estimates, calibration: Calibration, fold: int) -> Predictions | None:
        rows, estimate = estimates.test_rows, Estimate(estimates.test_age, estimates.test_probabilities)
        return (
            Predictions.of(self.dataset, rows, estimate, calibration, self.architecture.scale, fold)
            if len(rows)
            else None
        )

    def identity(self, fold: int | str) -> dict[str, Any]:
        """What makes two runs the same run: contents, never names or paths."""
        config = self.config
        return {
            "model": self.architecture.to_json(),
            "init": self.start.digest,
            "data": self.dataset.fingerprint,
            "protocol": self.protocol.name,
            "fold": fold,
            **{key: config[key] for key in ("recipe", "epochs", "batch", "seed", "validation_share", "cross_fit")},
            **{key: config[key] for key in ("refit_before_validation", "unrelated_ids", "face_zoom", "views")},
            **({"refit_from_steps": True} if self.steps.keeps_recent else {}),
            **({"frozen": self.frozen.digest} if self.frozen else {}),
            **({"also": [dataset.fingerprint for dataset in self.sets.also]} if self.sets.also else {}),
            **({"teacher": self.teacher.digest, "teacher_weight": config.teacher_weight} if self.teacher else {}),
            **{key: config[key].to_dict() for key in ("optimizer", "augment")},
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
            "synthetic": self.dataset.description.synthetic,
            "protocol": self.protocol.name,
            **{key: self.config[key] for key in ("recipe", "epochs", "batch", "seed")},
            "dtype": self.steps.compute.name,
            "accumulate": self.steps.accumulate,
        }

    def notes(self) -> list[str]:
        """Ways in which this run is not what its name suggests."""
        notes = [note for note in (self.config.note, *self.known.notes) if note]
        sources = filter(None, (self.start.trained, self.teacher.model if self.teacher else None))
        if self.seen.trained.likenesses and {model.alignment.method for model in sources} - {
            self.pipeline.alignment.method
        }:
            notes.append("The source model's photos had another --align, so near-copies of them may go unrecognised.")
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


def make_plan(config: ConfigDict, data_root: epath.Path, stored: dict[str, Any] | None = None) -> Plan:
    """`stored` is the record of the run that is being resumed."""
    resuming = stored is not None and stored.get("identity", {}).get("batch") == config.batch
    mesh.check_batch(config.batch, config.runtime.accumulate, resuming)
    augment = Augmentation(**config.augment)
    if not 1 <= config.face_zoom <= MAX_ZOOM:
        raise UserError(f"face_zoom is {config.face_zoom}. Set it from 1 to {MAX_ZOOM:g}.")
    if config.teacher_weight > 1:
        raise UserError(f"teacher_weight is {config.teacher_weight}. It is a share: set it from 0 to 1.")
    steps_of(config, AgeScale())  # So that a mistake in the config shows before any data is read or drawn.
    dataset, *also = open_sets(config, data_root)
    return hosts.together(lambda: _with_data(config, dataset, also, augment, stored or {}))


def open_sets(config: ConfigDict, data_root: epath.Path) -> list[Dataset]:
    """The main set, then those in `also`, on all hosts."""
    names = [config.dataset, *(name.strip() for name in config.also.split("+") if config.also)]
    if len(set(names)) < len(names):
        raise UserError(f"also is {config.also!r}. Name each set once, and leave out {config.dataset}, the main one.")
    for name in names:
        hosts.on_lead(functools.partial(demo.draw_if_needed, name, data_root))  # First alone: a bucket has no lock.
    return hosts.together(lambda: [open_dataset(name, data_root) for name in names])


def _with_data(
    config: ConfigDict, dataset: Dataset, also: list[Dataset], augment: Augmentation, stored: dict[str, Any]
) -> Plan:
    protocol = _protocol(config, dataset, stored)
    protocol.check_fold(config.fold)
    steps = steps_of(config, scale := _scale(config, dataset))
    frozen_names(steps.architecture)  # It checks the resolution and train_blocks, before any download.
    sets = TrainingSets(dataset, protocol.same, also, scale, bool(config.teacher), config.unrelated_ids)
    alignment, runtime = dataset.description.alignment.zoomed(config.face_zoom), config.runtime
    pipeline = host_pipeline(dataset, alignment, config.res, config.batch, runtime.workers)
    pipeline = dataclasses.replace(pipeline, augment=augment, views=max(1, config.views), also=also)
    start = StartingPoint(config.init, steps.architecture, config.seed)
    teacher = Teacher(config.teacher, scale, config.teacher_weight, runtime.feature_cache) if config.teacher else None
    known = sets.known_to(seen := start.seen | teacher.seen if teacher else start.seen)
    if known.seen.all() and protocol.name != "all":
        raise UserError(
            f"The model in init{' or teacher' * bool(teacher)} has seen everyone in {dataset.name}, so nothing could "
            "be scored. If equal subject ids stand for other people, add --config.unrelated_ids=true. To train "
            "without a score, use protocol=all."
        )
    frozen = None
    if steps.architecture.train_blocks is not None:
        frozen = FrozenFeatures(steps.architecture, start.arrays, precision.served(), pipeline, runtime.feature_cache)
    pipeline = frozen.pipeline if frozen else pipeline
    return Plan(config, sets, protocol, start, steps, pipeline, frozen, teacher, seen, known)


def _protocol(config: ConfigDict, dataset: Dataset, stored: dict[str, Any]) -> Protocol:
    description = dataset.description
    if config.teacher and not dataset.is_labelled and config.protocol in ("", "all"):
        return Protocol("all", dataset.rows, likenesses.sameness(dataset), description.public, 0, taught=True)
    name = config.protocol or description.protocol
    return migrations.protocol_of(stored, name, dataset) or Protocol(
        name, dataset.rows, likenesses.sameness(dataset), description.public, config.validation_share
    )


def steps_of(config: ConfigDict, scale: AgeScale) -> Steps:
    backbone, head = _part(config, "backbone"), _part(config, "head")
    blocks = None if config.train_blocks == "all" else int(config.train_blocks)
    return Steps(
        Architecture(backbone, head, config.res, scale, config.model.flip_average, config.model.median, blocks),
        precision.compute_named(config.runtime.dtype, config.runtime.remat),
        OptimizerSpec(**config.optimizer),
        config.runtime.accumulate,
        config.refit_from_steps,
    )


def _part(config: ConfigDict, part: str) -> Any:
    name, specs = config.model[part], registry.specs(part)
    if name not in specs:
        raise UserError(f"model.{part} is {name!r}. Choose from {', '.join(specs)}.")
    sized = any(field.name == "size" for field in dataclasses.fields(specs[name]))
    return specs[name](**config.model[name], **{"size": config.size} if sized else {})


def _scale(config: ConfigDict, dataset: Dataset) -> AgeScale:
    own, first, last = dataset.description.scale, config.model.min_age, config.model.max_age
    if config.model.classes and dataset.description.groups:
        if first is not None or last is not None:
            raise UserError(f"{dataset.name} is trained as age groups. Leave model.min_age and max_age unset.")
        return AgeScale.of_groups(dataset.description.groups)
    scale = AgeScale(own.first if first is None else first, own.last if last is None else last)
    if not 0 <= scale.first < scale.last <= OLDEST:
        raise UserError(f"model.min_age and max_age give {scale}. Set them in order, within 0-{OLDEST}.")
    low, high = dataset.labels.T
    outside = np.flatnonzero(scale.excludes(dataset.labels)).tolist()
    if outside:
        examples = [f"{dataset.rows[index].path} ({range_name(low[index], high[index])})" for index in outside]
        raise UserError(
            f"{dataset.name} has {wording.count_of(len(outside), 'label')} outside the model's {scale}: "
            f"{wording.some_of(examples, 3)}. Widen the range with --config.model.min_age="
            f"{math.floor(np.nanmin(high))} --config.model.max_age={math.ceil(np.nanmax(low))}."
        )
    return scale
