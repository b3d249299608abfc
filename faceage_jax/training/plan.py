"""A config and its data set, checked and resolved into everything that a run needs, before any compiling."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from etils import epath
from jaxtyping import Bool
from ml_collections import ConfigDict

from faceage_jax import parallel, wording
from faceage_jax.ages import OLDEST, AgeScale
from faceage_jax.data import demo
from faceage_jax.data.augment import Augmentation
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.pipeline import Pipeline
from faceage_jax.data.protocols import Protocol, Split
from faceage_jax.errors import UserError
from faceage_jax.faces.align import MAX_ZOOM, Alignment
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import BACKBONES, HEADS, Architecture
from faceage_jax.training import mesh
from faceage_jax.training.optimizer import OptimizerSpec
from faceage_jax.training.origin import Origin
from faceage_jax.training.step import Steps


@dataclasses.dataclass(frozen=True)
class Plan:
    config: ConfigDict
    dataset: Dataset
    protocol: Protocol
    origin: Origin
    steps: Steps
    pipeline: Pipeline
    augment: Augmentation
    fold: int
    known: Bool[np.ndarray, " rows"]  # Rows that the model in `init` trained on, or whose person it did.

    @functools.cached_property
    def split(self) -> Split:
        return self.protocol.split(self.fold)

    @property
    def architecture(self) -> Architecture:
        return self.steps.architecture

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.split.train) / self.config.batch)

    def for_fold(self, fold: int) -> "Plan":
        return dataclasses.replace(self, fold=fold)

    def identity(self) -> dict[str, Any]:
        """What makes two runs the same run: contents, never names or paths."""
        config = self.config
        return {
            "model": self.architecture.to_json(),
            "init": self.origin.digest,
            "data": self.dataset.fingerprint,
            "protocol": self.protocol.name,
            "fold": self.fold,
            **{key: config[key] for key in ("recipe", "epochs", "batch", "seed")},
            **{key: config[key] for key in ("refit_before_validation", "unrelated_ids", "face_zoom")},
            **{key: config[key].to_dict() for key in ("optimizer", "augment")},
        }

    def description(self) -> dict[str, Any]:
        """For people: it heads results, reports and the model card."""
        return {
            "name": self.config.name,
            "model": str(self.architecture),
            "init": self.origin.label,
            "dataset": self.dataset.name,
            "synthetic": self.dataset.description.synthetic,
            "protocol": self.protocol.name,
            **{key: self.config[key] for key in ("recipe", "epochs", "batch", "seed")},
        }

    def notes(self) -> list[str]:
        """Ways in which this run is not what its name suggests."""
        notes = []
        if self.known.any():
            notes.append(
                f"The model in init has seen the people in {wording.count_of(int(self.known.sum()), 'photo')} here, "
                "which are neither scored nor calibrated on. If equal subject ids stand for other people, "
                "add --config.unrelated_ids=true."
            )
        paper = self.config.recipe == "paper" and self.config.name == "abc_swin"
        if paper and self.dataset.description.kind == "fgnet" and not self.origin.trained:
            notes.append(
                "This run departs from the paper, which starts FG-NET from a model trained on MORPH II. "
                "Name one with init=MODEL."
            )
        if self.steps.accumulate > 1 and self.origin.has_batch_statistics:
            notes.append(
                f"With accumulation, BatchNorm sees a micro-batch of {self.config.batch // self.steps.accumulate} "
                f"images, not the batch of {self.config.batch}."
            )
        return notes


def make_plan(config: ConfigDict, data_root: epath.Path) -> Plan:
    runtime = config.runtime
    mesh.check_batch(config.batch, runtime.accumulate)
    augment = Augmentation(**config.augment)
    if not 1 <= config.face_zoom <= MAX_ZOOM:
        raise UserError(f"face_zoom is {config.face_zoom}. Set it from 1 to {MAX_ZOOM:g}.")
    steps_of(config, AgeScale())  # So that a mistake in the config shows before any data is read or drawn.

    dataset = demo.open_or_draw(config.dataset, data_root)
    protocol = Protocol(config.protocol or dataset.description.protocol, dataset.rows)
    protocol.check_fold(config.fold)
    steps = steps_of(config, _scale(config, dataset))
    pipeline = host_pipeline(
        dataset, dataset.description.alignment.zoomed(config.face_zoom), config.res, config.batch, runtime.workers
    )
    origin = Origin(config.init, steps.architecture)
    known = origin.seen.recognises(dataset, config.unrelated_ids)
    if known.all() and protocol.name != "all":
        raise UserError(
            f"The model in init has seen everyone in {dataset.name}, so nothing could be scored. If equal subject "
            "ids stand for other people, add --config.unrelated_ids=true. To train without a score, use protocol=all."
        )
    return Plan(config, dataset, protocol, origin, steps, pipeline, augment, config.fold, known)


def steps_of(config: ConfigDict, scale: AgeScale) -> Steps:
    backbone, head = _part(config, "backbone", BACKBONES, size=config.size), _part(config, "head", HEADS)
    return Steps(
        Architecture(backbone, head, config.res, scale, config.model.flip_average, config.model.median),
        Compute(compute_type(config.runtime.dtype), config.runtime.remat),
        OptimizerSpec(**config.optimizer),
        config.runtime.accumulate,
    )


def compute_type(named: str = "auto") -> str:
    if named not in ("auto", "float32", "bfloat16"):
        raise UserError(f"runtime.dtype is {named!r}. Choose auto, float32 or bfloat16.")
    if named == "auto":
        return "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return named


def host_pipeline(dataset: Dataset, alignment: Alignment, res: int, batch: int, workers: int = 0) -> Pipeline:
    workers = workers or (1 if jax.default_backend() == "cpu" else min(16, parallel.core_count()))
    return Pipeline(dataset, alignment, res, batch, jax.process_index(), jax.process_count(), workers)


def _part(config: ConfigDict, part: str, specs: dict[str, Any], **more: Any) -> Any:
    name = config.model[part]
    if name not in specs:
        raise UserError(f"model.{part} is {name!r}. Choose from {', '.join(specs)}.")
    return specs[name](**config.model[name], **more)


def _scale(config: ConfigDict, dataset: Dataset) -> AgeScale:
    own, first, last = dataset.description.scale, config.model.min_age, config.model.max_age
    if own.groups:
        if first is not None or last is not None:
            raise UserError(f"{dataset.name} is labelled with age groups. Leave model.min_age and max_age unset.")
        return own
    scale = AgeScale(own.first if first is None else first, own.last if last is None else last)
    if not 0 <= scale.first < scale.last <= OLDEST:
        raise UserError(f"model.min_age and max_age give {scale}. Set them in order, within 0-{OLDEST}.")
    outside = np.flatnonzero((dataset.ages < scale.first) | (dataset.ages > scale.last)).tolist()
    if outside:
        examples = [f"{dataset.rows[index].path} ({dataset.ages[index]:g})" for index in outside]
        raise UserError(
            f"{dataset.name} has {wording.count_of(len(outside), 'label')} outside the model's {scale}: "
            f"{wording.some_of(examples, 3)}. Widen the range with --config.model.min_age="
            f"{math.floor(dataset.ages.min())} --config.model.max_age={math.ceil(dataset.ages.max())}."
        )
    return scale
