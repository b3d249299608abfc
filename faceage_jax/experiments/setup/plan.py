"""A plan holds everything that a run needs. `make_plan` checks a config and its data, and compiles nothing."""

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
from faceage_jax.data import demo
from faceage_jax.data.augment import Augmentation
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.leakage.seen import Seen
from faceage_jax.data.leakage.training_sets import TrainingSets
from faceage_jax.data.pipeline import Pipeline
from faceage_jax.data.protocols import Indices, Known, Protocol, Split
from faceage_jax.data.storage import open_dataset
from faceage_jax.distributed import hosts, mesh
from faceage_jax.distribution import Estimate, ModelOutput, Spread
from faceage_jax.errors import UserError
from faceage_jax.experiments.setup.identity import settings_of
from faceage_jax.experiments.setup.machine import Machine, input_processes
from faceage_jax.experiments.setup.starting_point import StartingPoint
from faceage_jax.inference.batched import host_pipeline, predict_rows
from faceage_jax.inference.frozen import FrozenFeatures
from faceage_jax.models import precision, registry
from faceage_jax.models.heads.prior import PriorSpec
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import Arrays, blank_model, frozen_names
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.predictions import Predictions
from faceage_jax.stored import run_migrations
from faceage_jax.stored.estimates_file import Estimates
from faceage_jax.stored.model_folder import SavedModel
from faceage_jax.training.loop import Job
from faceage_jax.training.monitor import Callback, labelled
from faceage_jax.training.optimizer import OptimizerSpec
from faceage_jax.training.step import Steps
from faceage_jax.training.teacher import Teacher

_MOST_CROSS_FITTED = 5000  # Photos. A larger data set can spare a tenth for validation.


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
    seen: Seen  # What the models in `init` and `teacher` have seen.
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
        """Tells whether the run uses cross-fitting. It must be small, with one fold and no given validation part."""
        config, rows = self.config, self.sets.labels
        given = config.validation_share is not None or self.protocol.gives_validation or not self.dataset.is_labelled
        return config.cross_fit > 1 and len(self.protocol) == 1 and len(rows) <= _MOST_CROSS_FITTED and not given

    @property
    def callback(self) -> Callback | None:
        """The callback that the config file has set."""
        return labelled(self.config.runtime.callback, seed=self.config.seed)

    def stored_config(self) -> dict[str, Any]:
        """Returns the config for config.json, which holds no code."""
        config = self.config.to_dict()
        del config["runtime"]["callback"]
        return config

    def split(self, fold: int) -> Split:
        split = self.sets.extended(self.protocol.split(fold, self.known, validate=not self.cross_fits))
        if self.steps.optimizer.schedule == "plateau" and not len(split["val"]):
            raise UserError("The plateau schedule needs validation photos, and this run has none. Use another one.")
        return split

    def job(self, split: Split) -> Job:
        """Prepares the input of the training loop. That includes any soft targets and frozen features."""
        targets, soft_targets = self.architecture.scale.targets(self.sets.labels), None
        if self.teacher:
            targets, soft_targets = self.teacher.targets_for(self.sets.each(split), targets)
        if self.frozen:
            self.frozen.fill(split["train"], self.pipeline.views)
            self.frozen.fill(split["val"])
        images = self.config.epochs * len(split["train"])
        return Job(
            self.config,
            self.steps,
            dataclasses.replace(self.pipeline, processes=input_processes(self.config, images)),
            split["train"],
            split["val"],
            self.protocol.graph.person,
            targets,
            lambda: self.start.weights(typical_ages(targets[split["train"]])),
            soft_targets,
        )

    def predict(self, arrays: Arrays, rows: Indices) -> ModelOutput:
        """Runs the model with the weights in `arrays` on rows of the data."""
        if self.frozen:
            self.frozen.fill(rows)
        trained = mesh.replicate({name: arrays[name] for name in arrays.keys() - frozen_names(self.architecture)})
        return predict_rows(self.architecture, trained, self.pipeline, rows)

    def calibration(self, rows: Indices, spread: Float[np.ndarray, "3 rows"]) -> Calibration:
        people, named = self.protocol.graph.person[rows], self.protocol.has_subjects
        return Calibration.fit(Spread(*spread), self.dataset.labels[rows], people, self.architecture.scale, named)

    def predictions(self, estimates: Estimates, calibration: Calibration, fold: int) -> Predictions | None:
        if not len(rows := estimates.test_rows):
            return None
        estimate = Estimate(estimates.test_age, estimates.test_probabilities)
        return Predictions.of(self.dataset, rows, estimate, calibration, self.architecture.scale, fold)

    def identity(self, fold: int | str) -> dict[str, Any]:
        """Returns the settings and contents that decide the result. Names and paths are not among them."""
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
        """Describes the run for the results, the report and the model card."""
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
        """Lists the ways in which this run differs from what its config suggests."""
        notes = [note for note in (self.config.note, *self.known.notes) if note]
        if isinstance(head := self.architecture.head, PriorSpec) and head.captions:
            notes.append(
                "This head compares the face with captions, like the model that it starts from, so a number in the "
                "picture moves the age. A new run from builtin or large uses no captions."
            )
        method = self.pipeline.alignment.method
        aligned_otherwise = any(model.alignment.method != method for model in self.sources)
        if aligned_otherwise and self.seen.trained.needs_same_alignment(self.dataset):
            notes.append(
                "The source model's photos were prepared with another --align, and it or this data set is from an "
                "earlier release. Near-copies of those photos may go unrecognised."
            )
        if self.pipeline.alignment.hide_neighbours:
            notes += [note for dataset in self.sets.also for note in dataset.notes_on_neighbours(model_hides=True)]
        elif any(model.alignment.hide_neighbours for model in self.sources):
            loss = "Otherwise the new model does not hide them in `predict`, although its source model does."
            notes += [f"{note} {loss}" for note in self.dataset.notes_on_neighbours(model_hides=True)]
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


def make_plan(
    config: ConfigDict, data_root: epath.Path, stored: dict[str, Any] | None = None, machine: Machine | None = None
) -> Plan:
    """Opens the data and the weights. `stored` is the record of a run to resume, and `machine` defaults to this one."""
    machine = machine or Machine.here()
    resuming = stored is not None and stored["config"]["batch"] == config.batch
    mesh.check_batch(config.batch, machine.devices, config.runtime.accumulate, resuming)
    sets = open_sets(config, data_root)
    if stored:  # A run finds near-copies as it did when it began, so that folds which begin now fit the others.
        kinds = stored["identity"]["hash_kinds"]
        sets[: len(kinds)] = (
            dataclasses.replace(one, hash_kinds=tuple(own)) for one, own in zip(sets, kinds, strict=False)
        )
    return hosts.together(lambda: _with_data(config, sets[0], sets[1:], machine.platform, stored or {}))


def open_sets(config: ConfigDict, data_root: epath.Path) -> list[Dataset]:
    """Opens the main data set and those in `also`, on all hosts."""
    names = [config.dataset, *(name.strip() for name in config.also.split("+") if config.also)]
    if len(set(names)) < len(names):
        raise UserError(f"also is {config.also!r}. Name each set once, and leave out {config.dataset}, the main one.")
    for name in names:
        hosts.on_lead(functools.partial(demo.draw_if_needed, name, data_root))  # A bucket has no locks.
    return hosts.together(lambda: [open_dataset(name, data_root) for name in names])


def _with_data(
    config: ConfigDict, dataset: Dataset, also: list[Dataset], platform: str, stored: dict[str, Any]
) -> Plan:
    protocol = _protocol(config, dataset, stored)
    protocol.check_fold(config.fold)
    steps = steps_of(config, scale := _scale(config, dataset), platform)
    frozen_names(steps.architecture)  # This checks the resolution and train_blocks, before any download.
    sets = TrainingSets(dataset, protocol.graph, also, scale, bool(config.teacher), config.unrelated_ids)
    alignment, runtime = dataset.description.alignment.zoomed(config.face_zoom), config.runtime
    pipeline = host_pipeline(dataset, alignment, config.res, config.batch, runtime.workers)
    pipeline = dataclasses.replace(
        pipeline, augment=Augmentation(**config.augment), views=max(1, config.views), also=also
    )
    init, taught_by = (run_migrations.model_of(stored, field, config[field]) for field in ("init", "teacher"))
    start = StartingPoint(init, steps.architecture, config.seed)
    teacher = Teacher(taught_by, scale, config.teacher_weight, runtime.feature_cache) if taught_by else None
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
        pipeline = frozen.pipeline
    return Plan(config, sets, protocol, start, steps, pipeline, frozen, teacher, seen, known)


def _protocol(config: ConfigDict, dataset: Dataset, stored: dict[str, Any]) -> Protocol:
    description = dataset.description
    if config.teacher and not dataset.is_labelled and config.protocol in ("", "all"):
        return Protocol("all", dataset.rows, PhotoGraph.of_dataset(dataset), description.public, 0, distilled=True)
    name = config.protocol or description.protocol
    return run_migrations.protocol_of(stored, name, dataset) or Protocol(
        name, dataset.rows, PhotoGraph.of_dataset(dataset), description.public, config.validation_share
    )


def steps_of(config: ConfigDict, scale: AgeScale, platform: str = "cpu") -> Steps:
    """Builds the model's architecture and the training step from a config."""
    backbone, head = _part(config, "backbone"), _part(config, "head")
    blocks = None if config.train_blocks == "all" else int(config.train_blocks)
    return Steps(
        Architecture(backbone, head, config.res, scale, config.model.flip_average, config.model.median, blocks),
        precision.compute_named(config.runtime.dtype, platform, config.runtime.remat),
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
    if outside := np.flatnonzero(scale.excludes(dataset.labels)).tolist():
        low, high = dataset.labels.T
        examples = [f"{dataset.rows[index].path} ({range_name(low[index], high[index])})" for index in outside]
        raise UserError(
            f"{dataset.name} has {wording.count_of(len(outside), 'label')} outside the model's {scale}: "
            f"{wording.some_of(examples, 3)}. Widen the range with --config.model.min_age="
            f"{math.floor(np.nanmin(high))} --config.model.max_age={math.ceil(np.nanmax(low))}."
        )
    return scale
