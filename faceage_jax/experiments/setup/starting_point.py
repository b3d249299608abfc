"""Finds a run's initial weights, which are random, published, or those of a trained model."""

import functools
import logging
import os
from pathlib import Path

import numpy as np
from flax import nnx
from jaxtyping import Float

from faceage_jax.data.leakage.seen import Seen
from faceage_jax.distributed import mesh
from faceage_jax.errors import UserError
from faceage_jax.io import buckets, hub
from faceage_jax.models import pretrained
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import AgeModel, Architecture
from faceage_jax.models.weights import (
    Arrays,
    Weights,
    blank_model,
    expected_shapes,
    frozen_names,
    learning_weights,
    model_with,
    part_of,
    weights_of,
)
from faceage_jax.stored import model_folder

log = logging.getLogger(__name__)


class StartingPoint:
    """Finds the weights at once, so that a run fails early, and converts them once for all its folds."""

    def __init__(self, init: str, architecture: Architecture, seed: int) -> None:
        self._architecture, self._seed = architecture, seed
        self._file = _weight_file(init := os.path.expanduser(init), architecture)
        self._published: hub.Published | None = None
        self.trained: model_folder.SavedModel | None = None
        self.seen = Seen()
        self.label = self.digest = "random"
        if self._file:
            self.label, sha256 = self._file[0], hub.sha256_of(self._file[1])
            self.digest, published = sha256[:16], architecture.backbone.published()
            if published and (self.label == published.repo or sha256 == published.sha256):
                self._published = published._replace(sha256=sha256)
        elif init != "random":
            self.trained = model_folder.load(init)
            self.label, self.digest, self.seen = self.trained.label(init), self.trained.digest, self.trained.seen()
            _ = self._given  # This checks that the backbone matches.

    @functools.cached_property
    def arrays(self) -> Arrays:
        """All arrays of the model, before the head is initialised from the labels."""
        architecture, rngs = self._architecture, nnx.Rngs(self._seed)
        blank = blank_model(architecture)
        if len(self._given) == len(weights_of(blank.backbone).merged()):  # Drawing a large backbone takes seconds.
            head = weights_of(architecture.head.build(blank.backbone.width, architecture.scale, rngs)).merged()
            return self._given | {f"head.{name}": np.array(array) for name, array in head.items()}
        fresh = mesh.to_host(weights_of(AgeModel(architecture, Compute(), rngs)).merged())
        if not self._file:
            return fresh
        blank_backbone = part_of(fresh, "backbone")
        backbone = pretrained.converted(architecture.backbone, blank_backbone, self._file[1], bool(self._published))
        return fresh | {f"backbone.{name}": array for name, array in backbone.items()}

    @property
    def base(self) -> model_folder.Base | None:
        if self.trained:
            source, own = self.trained.architecture, self._architecture
            return self.trained.base if (source.backbone, source.res) == (own.backbone, own.res) else None
        frozen = self._published and frozen_names(self._architecture)
        return model_folder.Base(self._published, frozenset(self._given)) if self._published and frozen else None

    def weights(self, training_ages: Float[np.ndarray, " images"]) -> Weights:
        architecture = self._architecture
        model = model_with(architecture, Compute(), self.arrays)
        model.head.start_from(training_ages)
        if self.trained:
            source = model_with(self.trained.architecture, Compute(), self.trained.arrays).head
            if alike := _head_layout(self.trained.architecture) == _head_layout(architecture):
                nnx.update(model.head, nnx.state(source))
            if alike or model.head.inherit(source):
                log.info(
                    "The head starts from the trained model's head, which covers %s.", self.trained.architecture.scale
                )
            else:
                log.info("The trained model's head is of another kind or shape, so a new head is initialised.")
        return learning_weights(model)

    @functools.cached_property
    def _given(self) -> Arrays:
        """The backbone's arrays that do not depend on the seed."""
        if self._file:
            return pretrained.fixed_by(self._architecture, self._file[1], bool(self._published))
        return _resized_backbone(self.trained, self._architecture) if self.trained else {}


def _weight_file(init: str, architecture: Architecture) -> tuple[str, Path] | None:
    """Returns the name and path of the file, if `init` names weights for the backbone alone."""
    published = architecture.backbone.published()
    if init in ("imagenet", "pretrained"):
        if published is None:
            raise UserError(f"{architecture} has no ImageNet weights. Use init=random, or a larger size.")
        init = published.repo
    if init.endswith(".safetensors") and not (buckets.path(init).parent / model_folder.RECORD).exists():
        if not Path(init).is_file():
            raise UserError(f"init names {init}, which does not exist. Check the path.")
        return Path(init).name, Path(init)
    if Path(init).exists():
        return None
    if published and init == published.repo and published.sha256:
        return init, hub.checked_weights(published)
    if init.startswith("timm/") or (published and init == published.repo):
        remedy = f"Download {hub.WEIGHTS} from https://huggingface.co/{init} and pass init=PATH, or use init=random."
        return init, hub.download(init, hub.WEIGHTS, remedy=remedy)
    return None


def _resized_backbone(trained: model_folder.SavedModel, architecture: Architecture) -> Arrays:
    spec, wanted = architecture.backbone, part_of(expected_shapes(architecture), "backbone")
    arrays = {
        name: array if array.shape == wanted.get(name, array.shape) else spec.resize(name, array, wanted[name])
        for name, array in part_of(trained.arrays, "backbone").items()
    }
    same_size = getattr(trained.architecture.backbone, "size", None) == getattr(spec, "size", None)
    if not same_size or {name: array.shape for name, array in arrays.items()} != wanted:
        raise UserError(
            f"init names a model with the backbone {trained.architecture.backbone}, and this config "
            f"has {spec}. Use its config, size and backbone settings."
        )
    return {f"backbone.{name}": array for name, array in arrays.items()}


def _head_layout(architecture: Architecture) -> tuple[object, ...]:
    return architecture.head.name, architecture.scale, part_of(expected_shapes(architecture), "head")
