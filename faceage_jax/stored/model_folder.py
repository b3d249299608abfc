"""Saves and loads a trained model with its weights. A model folder holds safetensors and JSON, and no code."""

import dataclasses
import hashlib
import os
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from etils import epath

from faceage_jax.ages import AgeScale
from faceage_jax.data.leakage.seen import Seen
from faceage_jax.errors import UserError
from faceage_jax.io import files, hub
from faceage_jax.models import precision, pretrained
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import Arrays, expected_shapes, frozen_names
from faceage_jax.runtime.library_call import library_call
from faceage_jax.stored import eight_bit, migrations, model_info
from faceage_jax.stored.card import model_card
from faceage_jax.stored.model_info import CARD, FORMAT_VERSION, OOD_ARRAYS, RECORD, SEEN, WEIGHTS, ModelInfo


class Base(NamedTuple):
    """Published weights, and the names of the arrays that training has not changed. Frozen ones are not stored."""

    published: hub.Published
    names: frozenset[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SavedModel(ModelInfo):
    """A model's metadata together with its JAX network."""

    architecture: Architecture
    arrays: Arrays
    base: Base | None = None

    @property
    def scale(self) -> AgeScale:
        return self.architecture.scale  # A model that is not stored yet has no record to read it from.

    @property
    def compute(self) -> Compute:
        return Compute() if migrations.needs_float32(self.record["format_version"]) else precision.served()


def save(
    folder: epath.Path,
    model: SavedModel,
    seen: Seen,
    metrics: dict[str, Any],
    card: str | None = None,
    *,
    rounded: bool = False,
) -> None:
    """Writes the model folder, with 8-bit kernels if `rounded`. Without a `card`, one is made from `metrics`."""
    fetched = model.base.names & frozen_names(model.architecture) if model.base else frozenset()
    ood, gaussians = model.ood.to_stored()
    if gaussians:
        ood["sha256"] = _write_arrays(folder / OOD_ARRAYS, gaussians)
    own_arrays = {name: model.arrays[name] for name in model.arrays.keys() - fetched}
    record = {
        "format_version": FORMAT_VERSION,
        "architecture": model.architecture.to_json(),
        **{name: dataclasses.asdict(getattr(model, name)) for name in ("alignment", "correction", "calibration")},
        "old_prints": model.old_prints and dataclasses.asdict(model.old_prints),
        "groups": model.groups,
        "base": model.base.published._asdict() if model.base and fetched else None,
        "run": metrics["run"],
        "weights_sha256": _write_arrays(folder / WEIGHTS, eight_bit.packed(own_arrays) if rounded else own_arrays),
        "familiar": ood,
    }
    files.write_json(folder / SEEN, seen.to_json())
    files.write_atomically(folder / CARD, card or model_card(metrics, model.architecture.scale, model.calibration))
    files.write_json(folder / RECORD, record)  # Written last, because it marks the folder as a finished model.


@library_call()
def load(model: str | os.PathLike[str] | ModelInfo) -> SavedModel:
    """Loads a model that `model_info.load` can find, or the weights that belong to metadata that it has read."""
    info = model if isinstance(model, ModelInfo) else model_info.load(model)
    with files.parsing(path := info.locate(RECORD)):
        architecture = Architecture.from_json(migrations.architecture(info.record["architecture"]))
        checksum = info.record["weights_sha256"]
        published = hub.Published(**info.record["base"]) if info.record["base"] else None

    arrays, base = eight_bit.unpacked(model_info.checked_arrays(weights := info.locate(WEIGHTS), checksum)), None
    if published:
        fetched = pretrained.fixed_by(architecture, hub.checked_weights(published), published=True)
        arrays, base = fetched | arrays, Base(published, frozenset(fetched.keys() - arrays.keys()))
    if {name: array.shape for name, array in arrays.items()} != expected_shapes(architecture):
        raise UserError(f"{weights} does not fit the architecture in {path}. Restore that file from a copy.")
    return SavedModel(**vars(info), architecture=architecture, arrays=arrays, base=base)


def _write_arrays(path: epath.Path, arrays: Arrays) -> str:
    """Writes a safetensors file, and returns its SHA-256."""
    content = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
    files.write_atomically(path, content)
    return hashlib.sha256(content).hexdigest()
