"""Where a run's weights start: chance, published weights, or a model trained before."""

import hashlib
import logging
import os
from pathlib import Path

import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Float

from faceage_jax import hub
from faceage_jax.data.seen import Seen
from faceage_jax.distributed import mesh
from faceage_jax.errors import UserError
from faceage_jax.models import pretrained
from faceage_jax.models.interface import SERVED
from faceage_jax.models.model import AgeModel, Architecture
from faceage_jax.models.weights import Arrays, Weights, expected_shapes, model_with, part_of, weights_of
from faceage_jax.stored import model_folder

log = logging.getLogger(__name__)


class StartingPoint:
    """Finds the weights at once, so that a run fails early, and converts them once for all its folds."""

    def __init__(self, init: str, architecture: Architecture) -> None:
        self._architecture = architecture
        self._file = _weight_file(init := os.path.expanduser(init), architecture)
        self._converted: dict[int, Arrays] = {}
        self.trained: model_folder.SavedModel | None = None
        self.seen = Seen()
        self.label = self.digest = "random"
        if self._file:
            self.label, path = self._file
            with path.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            self.digest = sha256[:16]
            self._is_published = bool({self.label, sha256} & set(architecture.backbone.published() or ()))
        elif init != "random":
            self.trained = model_folder.load(init)
            self.label = f"a model trained on {self.trained.record['run']['dataset']}"
            self.digest, self.seen = self.trained.digest, self.trained.seen()
            self._trained_backbone = _resized_backbone(self.trained, architecture)

    def weights(self, seed: int, training_ages: Float[np.ndarray, " images"]) -> Weights:
        architecture = self._architecture
        if seed not in self._converted:
            fresh = mesh.to_host(weights_of(AgeModel(architecture, SERVED, nnx.Rngs(seed))).merged())
            backbone = self._backbone(part_of(fresh, "backbone"))
            self._converted[seed] = fresh | {f"backbone.{name}": array for name, array in backbone.items()}
        model = model_with(architecture, SERVED, self._converted[seed])
        model.head.start_from(training_ages)
        if self.trained:
            source = model_with(self.trained.architecture, SERVED, self.trained.arrays).head
            if alike := _head_layout(self.trained.architecture) == _head_layout(architecture):
                nnx.update(model.head, nnx.state(source))
            if alike or model.head.inherit(source):
                log.info("The head keeps what it knows of %s.", self.trained.architecture.scale)
            else:
                log.info("The trained model's head is of another kind or shape, so this one starts anew.")
        return weights_of(model)

    def _backbone(self, fresh: Arrays) -> Arrays:
        if self._file:
            return pretrained.converted(self._architecture.backbone, fresh, self._file[1], self._is_published)
        return self._trained_backbone if self.trained else {}


def _weight_file(init: str, architecture: Architecture) -> tuple[str, Path] | None:
    """Its name and place, if `init` names bare weights for the backbone."""
    published = architecture.backbone.published()
    if init == "imagenet":
        if published is None:
            raise UserError(f"{architecture} has no ImageNet weights. Use init=random, or a larger size.")
        init = published.repo
    if init.endswith(".safetensors") and not (epath.Path(init).parent / model_folder.RECORD).exists():
        if not Path(init).is_file():
            raise UserError(f"init names {init}, which does not exist. Check the path.")
        return Path(init).name, Path(init)
    if (init.startswith("timm/") or (published and init == published.repo)) and not Path(init).exists():
        remedy = (
            f"Download model.safetensors from https://huggingface.co/{init} and pass init=PATH, "
            "or pass init=random to train from scratch."
        )
        return init, hub.download(init, "model.safetensors", remedy=remedy)
    return None


def _resized_backbone(trained: model_folder.SavedModel, architecture: Architecture) -> Arrays:
    spec, wanted = architecture.backbone, part_of(expected_shapes(architecture), "backbone")
    arrays = {
        name: array if array.shape == wanted.get(name, array.shape) else spec.resize(name, array, wanted[name])
        for name, array in part_of(trained.arrays, "backbone").items()
    }
    if {name: array.shape for name, array in arrays.items()} != wanted:
        raise UserError(
            f"init names a model with the backbone {trained.architecture.backbone}, and this config "
            f"has {spec}. Use its config, size and backbone settings."
        )
    return arrays


def _head_layout(architecture: Architecture) -> tuple[object, ...]:
    return architecture.head.name, architecture.scale, part_of(expected_shapes(architecture), "head")
