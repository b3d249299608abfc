"""Checking a config and its data, and resolving them into a plan, before any compiling."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from faceage_jax import wording
from faceage_jax.ages import OLDEST, AgeScale, range_name
from faceage_jax.data import demo
from faceage_jax.data.augment import Augmentation
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.leakage.training_sets import TrainingSets
from faceage_jax.data.protocols import Protocol
from faceage_jax.data.storage import open_dataset
from faceage_jax.distributed import hosts, mesh
from faceage_jax.errors import UserError
from faceage_jax.experiments.setup.machine import Machine
from faceage_jax.experiments.setup.plan import Plan
from faceage_jax.experiments.setup.starting_point import StartingPoint
from faceage_jax.faces.align import MAX_ZOOM
from faceage_jax.inference.batched import host_pipeline
from faceage_jax.inference.frozen import FrozenFeatures
from faceage_jax.models import precision, registry
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import frozen_names
from faceage_jax.stored import run_migrations
from faceage_jax.training.optimizer import OptimizerSpec
from faceage_jax.training.step import Steps
from faceage_jax.training.teacher import Teacher


def check_config(config: ConfigDict) -> None:
    """Finds the mistakes that show without reading any data."""
    if config.runtime.accumulate < 1:
        raise UserError(f"runtime.accumulate is {config.runtime.accumulate}. Set it to 1 or more.")
    if not 1 <= config.face_zoom <= MAX_ZOOM:
        raise UserError(f"face_zoom is {config.face_zoom}. Set it from 1 to {MAX_ZOOM:g}.")
    if config.teacher_weight > 1:
        raise UserError(f"teacher_weight is {config.teacher_weight}. It is a share: set it from 0 to 1.")
    Augmentation(**config.augment)
    steps_of(config, AgeScale())


def make_plan(
    config: ConfigDict, data_root: epath.Path, stored: dict[str, Any] | None = None, machine: Machine | None = None
) -> Plan:
    """`stored` is the record of the run that is being resumed. `machine` is this one by default."""
    machine = machine or Machine.here()
    resuming = stored is not None and stored["config"]["batch"] == config.batch
    mesh.check_batch(config.batch, machine.devices, config.runtime.accumulate, resuming)
    sets = open_sets(config, data_root)
    if stored:  # A run finds near-copies as it did when it began, so that folds which begin now fit the others.
        kinds = stored["identity"]["hash_kinds"]
        sets[: len(kinds)] = (
            dataclasses.replace(one, hash_kinds=tuple(own)) for one, own in zip(sets, kinds, strict=False)
        )
    dataset, *also = sets
    return hosts.together(lambda: _with_data(config, dataset, also, machine.platform, stored or {}))


def open_sets(config: ConfigDict, data_root: epath.Path) -> list[Dataset]:
    """The main set, then those in `also`, on all hosts."""
    names = [config.dataset, *(name.strip() for name in config.also.split("+") if config.also)]
    if len(set(names)) < len(names):
        raise UserError(f"also is {config.also!r}. Name each set once, and leave out {config.dataset}, the main one.")
    for name in names:
        hosts.on_lead(functools.partial(demo.draw_if_needed, name, data_root))  # First alone: a bucket has no lock.
    return hosts.together(lambda: [open_dataset(name, data_root) for name in names])


def _with_data(
    config: ConfigDict, dataset: Dataset, also: list[Dataset], platform: str, stored: dict[str, Any]
) -> Plan:
    protocol = _protocol(config, dataset, stored)
    protocol.check_fold(config.fold)
    steps = steps_of(config, scale := _scale(config, dataset), platform)
    frozen_names(steps.architecture)  # It checks the resolution and train_blocks, before any download.
    sets = TrainingSets(dataset, protocol.graph, also, scale, bool(config.teacher), config.unrelated_ids)
    alignment, runtime = dataset.description.alignment.zoomed(config.face_zoom), config.runtime
    pipeline = host_pipeline(dataset, alignment, config.res, config.batch, runtime.workers)
    pipeline = dataclasses.replace(
        pipeline, augment=Augmentation(**config.augment), views=max(1, config.views), also=also
    )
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
        return Protocol("all", dataset.rows, PhotoGraph.of_dataset(dataset), description.public, 0, distilled=True)
    name = config.protocol or description.protocol
    return run_migrations.protocol_of(stored, name, dataset) or Protocol(
        name, dataset.rows, PhotoGraph.of_dataset(dataset), description.public, config.validation_share
    )


def steps_of(config: ConfigDict, scale: AgeScale, platform: str = "cpu") -> Steps:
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
