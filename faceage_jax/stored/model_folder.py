"""A trained model on disk or on the Hub: safetensors and JSON, and nothing that runs when it is loaded."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath

from faceage_jax import buckets, files, hub
from faceage_jax.data.seen import Seen
from faceage_jax.errors import UserError
from faceage_jax.faces.align import Alignment
from faceage_jax.faces.quality import Quality
from faceage_jax.library_call import library_call
from faceage_jax.models import precision, pretrained
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import Arrays, expected_shapes, frozen_names, part_of
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.familiarity import Cloud, Familiarity, Looks
from faceage_jax.stored import migrations
from faceage_jax.stored.card import model_card

FORMAT_VERSION = 2
RECORD, WEIGHTS, SEEN, CARD = "model.json", "model.safetensors", "seen.json", "README.md"
FAMILIAR = "familiar.safetensors"
SHIPPED = {name: Path(__file__).parent / "shipped" / name for name in ("builtin", "zero-shot")}


class Base(NamedTuple):
    """Published weights, and the arrays that are still just as they give them. If frozen, those are not stored."""

    published: hub.Published
    names: frozenset[str]


@dataclasses.dataclass(frozen=True)
class SavedModel:
    architecture: Architecture
    arrays: Arrays
    alignment: Alignment
    calibration: Calibration
    groups: tuple[str, ...] = ()  # The age groups of its training data, if that had any.
    base: Base | None = None
    familiarity: Familiarity = dataclasses.field(default_factory=Familiarity)
    record: dict[str, Any] = dataclasses.field(default_factory=dict)  # With `locate`, set when it is loaded.
    locate: Callable[[str], epath.Path] = epath.Path

    @property
    def digest(self) -> str:
        own = self.record["weights_sha256"][:16]
        calibrated = (
            [self.architecture.shift, self.calibration.stretch] if "calibrated_on" in self.record["run"] else None
        )
        return files.fingerprint([own, self.record["base"], calibrated]) if self.base or calibrated else own

    @property
    def compute(self) -> Compute:
        return migrations.served_compute(self.record, precision.served())

    @property
    def terms(self) -> list[str]:
        """What every model that starts or learns from this one must state too."""
        return list(self.record["run"].get("terms", ()))

    def label(self, named: str) -> str:
        """For results and cards, which hold no path."""
        return named if named in SHIPPED else f"a model trained on {self.record['run']['dataset']}"

    def seen(self) -> Seen:
        path = self.locate(SEEN)
        if not path.exists():
            raise UserError(
                f"{path} is missing, so what the model trained on cannot be kept out of a score. "
                "Ask whoever trained it for the file."
            )
        with files.parsing(path):
            return Seen.from_json(migrations.seen_record(files.read_json(path), self.record["format_version"]))


def save(folder: epath.Path, model: SavedModel, seen: Seen, metrics: dict[str, Any]) -> None:
    architecture, calibration = model.architecture, model.calibration
    fetched = model.base.names & frozen_names(architecture) if model.base else frozenset()
    content = safetensors.numpy.save(
        {name: np.ascontiguousarray(model.arrays[name]) for name in model.arrays.keys() - fetched}
    )
    record = {
        "format_version": FORMAT_VERSION,
        "architecture": architecture.to_json(),
        "alignment": dataclasses.asdict(model.alignment),
        "calibration": dataclasses.asdict(calibration),
        "groups": model.groups,
        "base": model.base.published._asdict() if model.base and fetched else None,
        "run": metrics["run"],
        "weights_sha256": hashlib.sha256(content).hexdigest(),
        "familiar": _save_familiarity(folder, model.familiarity),
    }
    files.write_atomically(folder / WEIGHTS, content)
    files.write_json(folder / SEEN, seen.to_json())
    files.write_atomically(folder / CARD, model_card(metrics, architecture.scale, calibration))
    files.write_json(folder / RECORD, record)  # Last: without it the folder is not a model.


@library_call()
def load(model: str | os.PathLike[str]) -> SavedModel:
    """`model` is `builtin`, `zero-shot`, a workdir, the model folder in it, or a Hugging Face repo id."""
    locate = _locator(os.path.expanduser(SHIPPED.get(model, model) if isinstance(model, str) else model))
    record = files.read_json(path := locate(RECORD))
    files.check_format(record, FORMAT_VERSION, path)
    with files.parsing(path):
        architecture = Architecture.from_json(record["architecture"])
        alignment, calibration = Alignment.from_json(record["alignment"]), Calibration(**record["calibration"])
        checksum, groups = record["weights_sha256"], architecture.scale.groups or tuple(record.get("groups", ()))
        published = hub.Published(**record["base"]) if record.get("base") else None
        familiarity = _load_familiarity(locate, record["familiar"]) if "familiar" in record else Familiarity()

    arrays, base = _checked_arrays(weights := locate(WEIGHTS), checksum), None
    if published:
        fetched = pretrained.fixed_by(architecture, hub.checked_weights(published), published=True)
        arrays, base = fetched | arrays, Base(published, frozenset(fetched.keys() - arrays.keys()))
    if {name: array.shape for name, array in arrays.items()} != expected_shapes(architecture):
        raise UserError(f"{weights} does not fit the architecture in {path}. Restore that file from a copy.")
    return SavedModel(architecture, arrays, alignment, calibration, groups, base, familiarity, record, locate)


def _save_familiarity(folder: epath.Path, familiarity: Familiarity) -> dict[str, Any]:
    record: dict[str, Any] = {"usual": familiarity.usual._asdict(), "poor": familiarity.poor._asdict()}
    arrays = {
        f"{kind}.{name}": np.array(part, "float32", order="C")
        for kind, cloud in zip(Looks._fields, familiarity.clouds, strict=False)
        for name, part in cloud._asdict().items()
    }
    if arrays:
        files.write_atomically(folder / FAMILIAR, content := safetensors.numpy.save(arrays))
        record["sha256"] = hashlib.sha256(content).hexdigest()
    return record


def _load_familiarity(locate: Callable[[str], epath.Path], record: dict[str, Any]) -> Familiarity:
    arrays = _checked_arrays(locate(FAMILIAR), record["sha256"]) if "sha256" in record else {}
    clouds = tuple(Cloud(**part_of(arrays, kind)) for kind in Looks._fields if arrays)
    return Familiarity(Quality(**record["usual"]), Quality(**record["poor"]), clouds)


def _checked_arrays(path: epath.Path, sha256: str) -> Arrays:
    content = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(f"{path} is missing, damaged or another model's. Copy the whole model folder again.")
    return safetensors.numpy.load(content)


def _locator(model: str) -> Callable[[str], epath.Path]:
    path = buckets.path(model)
    for folder in (path / "model", path, *([path.parent] if path.name in (RECORD, WEIGHTS) else [])):
        if (folder / RECORD).exists():
            return folder.joinpath
    # `runs/typo` has the form of a repo id, but where `runs` exists it is a path and stays off the network.
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not path.parent.exists():
        remedy = "It is not a local folder either. Name a workdir, its model folder, or a repo that holds one."
        return lambda name: epath.Path(hub.download(model, name, remedy=remedy))
    if folds := sorted(path.glob("fold_*")):
        raise UserError(f"{model} holds a model for each fold. Name one, such as {folds[0]}.")
    state = "holds no finished model" if path.exists() else "does not exist"
    raise UserError(f"{model} {state}. Name a finished run's workdir, its model folder, or a Hugging Face repo.")
