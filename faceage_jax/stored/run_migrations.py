"""Reads the runs that earlier releases stored. Nothing is rewritten on disk.

A new config field or a changed default needs no new version, since a run's config is loaded as it was stored.
"""

import re
import unicodedata
from typing import Any

import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict

from faceage_jax.data.dataset import Dataset, Row
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.protocols import Indices, Known, Protocol
from faceage_jax.io import files
from faceage_jax.stored import model_info

_RATE = "optimizer.learning_rate"
# The fields whose default in a recipe changed after each version. Such a field was not set by the run's user.
_CHANGED_DEFAULTS = {1: ("model.flip_average",)}
_CHANGED_AFTER_FIRST_TUNED_RECIPE = (
    *("batch", "face_zoom", "model.median", "model.forest.ordered", "model.forest.update_every"),
    *("model.resnext.reopen_last_stage", "optimizer.stage_decay", "optimizer.head_rate_scale", "optimizer.schedule"),
    _RATE,
)
# The siglip config's defaults up to version 4, for real photos, that have changed since.
_SIGLIP_DEFAULTS = {"size": "base", "init": "zero-shot", "views": 1}


def run_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a workdir's config.json as version 5 would hold it.

    Up to version 4 it did not say which fields the user had set. So all count as the user's, except those that are
    known to have been defaults.
    """
    version, config, identity = stored["format_version"], flatten_dict(stored["config"], sep="."), stored["identity"]
    if version > 4 or "scored_model" in identity:
        return stored
    defaults = {key for changed, keys in _CHANGED_DEFAULTS.items() if version <= changed for key in keys}
    if config.pop("recipe_revision", 1) == version == 1 and config["recipe"] == "tuned":
        defaults.update(_CHANGED_AFTER_FIRST_TUNED_RECIPE)
    if machine_batch := config.pop("machine_batch", 0):
        defaults.add("batch")
    # The recipe's rate ignored a batch that a config file set.
    nano, siglip = config["size"] == "nano", config["model.backbone"] == "siglip"
    recipe_batch = machine_batch or (64 if siglip else 32 if nano else 16)
    rates = [1e-3 if nano else 1e-5] if siglip else [2e-3] if nano else [2e-4, 1e-3, 2.25e-3]
    recipe_rates = np.array(rates) * (recipe_batch / 32) ** 0.5
    if config["recipe"] == "tuned" and config["batch"] != recipe_batch and config[_RATE] in recipe_rates:
        defaults.add(_RATE)
    if siglip and not nano and config["model.head"] == "prior":  # It was the default for bare weights too.
        defaults.add("model.head")
    if siglip and not nano:
        defaults.update(key for key, value in _SIGLIP_DEFAULTS.items() if config.get(key) == value)
        defaults -= {"size"} if config["dataset"] == "demo" else set()
    if config["res"] == (224 if not nano else 64 if siglip else 56):  # It did not follow the model in `init`.
        defaults.update(["res", "face_zoom"] if config.get("face_zoom") == 1 else ["res"])
    users = sorted(config.keys() - defaults)
    config["model.ordinal.shared"] = False
    config.setdefault("model.classes", bool(identity["model"]["scale"]["groups"]))
    contents = {
        "also": identity.get("also", []),
        "hash_kinds": [["likeness"]] * (1 + len(identity.get("also", []))),
        "frozen": "unknown" if "frozen" in identity else None,  # That digest also covered the backbone's fields.
        # A user's part was hashed by its bytecode, which another Python version does not reproduce.
        "code": {kind: "unknown" if identity["model"][kind].get("(code)") else "" for kind in ("backbone", "head")},
    }
    config = unflatten_dict(config | {"set_by_user": users, "extends": ""}, ".")
    return stored | {"config": config, "identity": identity | contents}


def teacher_digest(model: model_info.ModelInfo) -> str:
    """Hashes a teacher's weights, architecture and alignment as stored, with the fields that version 1 lacks."""
    later = {"median": False, "train_blocks": None, "shift": 0.0}
    return files.fingerprint([model.digest, later | model.record["architecture"], model.record["alignment"]])


def model_of(record: dict[str, Any], field: str, named: str) -> str:
    """Returns the model that a name in `init` or `teacher` stands for in a stored run. That may be a retired one."""
    for path in model_info.RETIRED.glob(f"*/{model_info.RECORD}") if record else ():
        model = model_info.load(path.parent)
        same = record["identity"].get(field) == (teacher_digest(model) if field == "teacher" else model.digest)
        # A name that is gone has no other meaning, and the run's identity then shows the difference.
        if named == model.record["run"]["name"] and (same or named not in model_info.SHIPPED):
            return str(path.parent)
    return named


def protocol_of(record: dict[str, Any], name: str, dataset: Dataset) -> Protocol | None:
    """Rebuilds the folds of version 1, which stored no split. It knew no near-copies, and fewer spellings of an id."""
    if record.get("format_version") != 1:
        return None

    class Version1Row(Row):
        @property
        def person(self) -> str:
            key = " ".join(unicodedata.normalize("NFKC", self.subject).casefold().split())
            return number[1] if (number := re.fullmatch(r"0*([0-9]+)(\.0)?", key)) else key or self.digest

    class Version1Protocol(Protocol):
        def _validation(self, rest: Indices, fold: int, known: Known) -> Indices:
            people = self._by_person(rest, "validation")
            drawn = people[: max(1, round(len(people) * 0.1), min(10, len(people) // 5))]
            return given if len(given := rest[self.given_val[rest]]) else np.concatenate([rest[:0], *drawn])

    rows = [Version1Row(row.path, row.age, row.subject, row.part, row.fold, digest=row.digest) for row in dataset.rows]
    return Version1Protocol(name, rows, PhotoGraph.of(rows), public=True)


def checkpoint_tree(step_folder: epath.Path, item: str) -> epath.Path:
    """Returns the folder of a checkpoint's tree. Version 1 wrote it straight into the step's folder."""
    return step_folder / item if (step_folder / item).exists() else step_folder
