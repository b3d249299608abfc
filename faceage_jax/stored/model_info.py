"""Reads everything about a stored model except its network. It imports no JAX, so it serves any backend."""

import contextlib
import dataclasses
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from etils import epath

from faceage_jax.ages import AgeScale
from faceage_jax.data.leakage.seen import Seen
from faceage_jax.distribution import Estimate, ModelOutput
from faceage_jax.errors import UserError
from faceage_jax.faces.align import Alignment
from faceage_jax.io import buckets, files, hub
from faceage_jax.runtime.library_call import library_call
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.correction import Correction
from faceage_jax.scoring.old_prints import PrintCorrection
from faceage_jax.scoring.out_of_distribution import OodRecord
from faceage_jax.stored import migrations

FORMAT_VERSION = 4
RECORD, WEIGHTS, SEEN, CARD = "model.json", "model.safetensors", "seen.json", "README.md"
OOD_ARRAYS = "familiar.safetensors"
METADATA_FILES = (RECORD, CARD, OOD_ARRAYS)  # All that prediction reads besides the weights. An export carries them.
SHIPPED = {name: Path(__file__).parent / "shipped" / name for name in ("builtin", "large", "fast")}
RETIRED = Path(__file__).parent / "retired"  # Earlier built-in models, which only stored runs use.


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """A model's metadata: what its network takes, and how the network's output becomes an answer."""

    alignment: Alignment
    calibration: Calibration
    groups: tuple[str, ...] = ()  # The age groups of its training data, if that had any.
    ood: OodRecord = dataclasses.field(default_factory=OodRecord)
    correction: Correction = dataclasses.field(default_factory=Correction)  # For every estimate of the network.
    record: dict[str, Any] = dataclasses.field(default_factory=dict)  # The content of model.json, once it is stored.
    locate: Callable[[str], epath.Path] = epath.Path  # Gives the path of one of the model's files.
    old_prints: PrintCorrection | None = dataclasses.field(default=None, kw_only=True)  # It precedes `correction`.

    @property
    def res(self) -> int:
        return self.record["architecture"]["res"]

    @property
    def scale(self) -> AgeScale:
        return msgspec.convert(self.record["architecture"]["scale"], AgeScale)

    @property
    def digest(self) -> str:
        """Returns a hash of the weights, and of the corrections and the calibration that were added to them."""
        own, base, calibrated = self.record["weights_sha256"][:16], self.record["base"], None
        if "calibrated_on" in self.record["run"]:
            calibrated = [self.record["architecture"].get("shift", 0.0), self.calibration.stretch]
        if self.record["correction"].get("knots"):
            calibrated = [calibrated, self.record["correction"]]
        if self.record["old_prints"]:
            calibrated = [calibrated, self.record["old_prints"]]
        return files.fingerprint([own, base, calibrated]) if base or calibrated else own

    @property
    def terms(self) -> list[str]:
        """Returns the licence terms that pass to every model that is fine-tuned or distilled from this one."""
        return list(self.record["run"].get("terms", ()))

    def corrected(self, output: ModelOutput) -> Estimate:
        """Returns the model's estimate for the network's output. The arrays may be NumPy's or JAX's."""
        estimate = self.old_prints(output, self.scale) if self.old_prints else output.estimate
        return self.correction(estimate, self.scale)

    def label(self, named: str) -> str:
        """Returns a name for results and model cards, which must not contain a path."""
        if Path(named).parent == RETIRED:
            return f"{self.record['run']['name']} of an earlier release"
        return named if named in SHIPPED else f"a model trained on {self.record['run']['dataset']}"

    def card(self) -> str | None:
        """Returns the model card, which states the licence terms. A model can be shared without it."""
        with contextlib.suppress(FileNotFoundError, UserError):
            return self.locate(CARD).read_bytes().decode(errors="replace")
        return None

    def seen(self) -> Seen:
        path = self.locate(SEEN)
        if not path.exists():
            raise UserError(
                f"{path} is missing, so the model's training photos cannot be kept out of a score. "
                "Ask the person who trained the model for this file."
            )
        with files.parsing(path):
            return Seen.from_json(migrations.seen_record(files.read_json(path), self.record["format_version"]))


@library_call()
def load(model: str | os.PathLike[str]) -> ModelInfo:
    """Reads the metadata of a built-in model, a workdir, a model folder or a Hugging Face repo."""
    return read(_locator(os.path.expanduser(SHIPPED.get(model, model) if isinstance(model, str) else model)))


def is_export(model: str | os.PathLike[str]) -> bool:
    return os.fspath(model).lower().endswith(".onnx") and not os.path.isdir(os.path.expanduser(model))


def read(locate: Callable[[str], epath.Path]) -> ModelInfo:
    stored = files.read_json(path := locate(RECORD))
    files.check_format(stored, FORMAT_VERSION, path)
    with files.parsing(path):
        record = migrations.model_record(stored)
        ood = record["familiar"] or {}
        arrays = checked_arrays(locate(OOD_ARRAYS), ood["sha256"]) if "sha256" in ood else {}
        return ModelInfo(
            msgspec.convert(record["alignment"], Alignment),
            Calibration.from_json(record["calibration"]),
            msgspec.convert(record["architecture"]["scale"], AgeScale).groups or tuple(record["groups"]),
            OodRecord.from_stored(ood, arrays) if ood else OodRecord(),
            migrations.correction(record),
            record,
            locate,
            old_prints=msgspec.convert(record["old_prints"], PrintCorrection | None),
        )


def checked_arrays(path: epath.Path, sha256: str) -> dict[str, np.ndarray]:
    content = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(f"{path} is missing, damaged or from another model. Copy the whole model folder again.")
    return safetensors.numpy.load(content)


def _locator(model: str) -> Callable[[str], epath.Path]:
    if is_export(model):
        raise UserError(f"{model} is an export, which can only predict. Name the model that it was exported from.")
    if model == "zero-shot":
        raise UserError(
            "The model zero-shot is retired, because it read numbers in the picture. Use builtin or large. A stored "
            "run that began with it still continues, if you repeat its command."
        )
    if Path(model) == RETIRED / "fast-1":  # Only its record differs from that of `fast`, whose other files are large.
        return lambda name: epath.Path(model if name == RECORD else SHIPPED["fast"], name)
    path = buckets.path(model)
    for folder in (path / "model", path, *([path.parent] if path.name in (RECORD, WEIGHTS) else [])):
        if (folder / RECORD).exists():
            return folder.joinpath
    # `runs/typo` has the form of a repo id. If `runs` exists, it is taken as a path and no request is sent.
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not path.parent.exists():
        remedy = "It is not a local folder either. Name a workdir, its model folder, or a repo that holds one."
        return lambda name: epath.Path(hub.download(model, name, remedy=remedy))
    if folds := files.children(path, "fold_*"):
        raise UserError(f"{model} holds a model for each fold. Name one, such as {folds[0]}.")
    state = "holds no finished model" if path.exists() else "does not exist"
    raise UserError(f"{model} {state}. Name a finished run's workdir, its model folder, or a Hugging Face repo.")
