"""How what an earlier release stored is read today. Nothing is rewritten on disk.

A release that changes a stored field, or a default of a recipe, raises that format's version and adds a step here.
"""

import copy
import re
import unicodedata
from typing import Any

import numpy as np
from etils import epath

from faceage_jax.data.dataset import Dataset, Row
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.protocols import Indices, Known, Protocol
from faceage_jax.models.interface import Compute

# Fields that version 1 gained one by one, each with the value that changes nothing.
_NEUTRAL = {
    "face_zoom": 1.0,
    "model.median": False,
    "model.forest.ordered": False,
    "model.resnext.reopen_last_stage": False,
    "optimizer.stage_decay": 1.0,
}
_DEGRADATIONS = ("sepia", "low_res", "blur", "dark", "jpeg", "surroundings")  # Since version 4.
_FIRST_TUNED_RECIPE = (
    *_NEUTRAL,
    *("batch", "model.forest.update_every"),
    *("optimizer.learning_rate", "optimizer.head_rate_scale", "optimizer.schedule"),
)


def run_record(stored: dict[str, Any]) -> dict[str, Any]:
    """A workdir's config.json. `kept` holds the run's settings that today's defaults would get wrong."""
    record: dict[str, Any] = copy.deepcopy(stored) | {"kept": {}}
    config, identity = record["config"], record["identity"]
    if stored["format_version"] == 1 and "model" in identity:  # A trained model's score has no recipe.
        for key, value in _NEUTRAL.items():
            section, _, field = key.rpartition(".")
            (_at(config, section) if section else config).setdefault(field, value)
        changed = ["model.flip_average"]
        if config["recipe"] == "tuned" and config.get("recipe_revision", 1) == 1:
            changed += _FIRST_TUNED_RECIPE
        record["kept"] = {key: _at(config, key) for key in changed}
        record["kept"] |= {"optimizer.plateau_checks": 1, "model.classes": bool(identity["model"]["scale"]["groups"])}
        identity |= {"face_zoom": config["face_zoom"], "validation_share": None, "cross_fit": 0, "views": 1}
        identity["optimizer"] |= {"stage_decay": config["optimizer"]["stage_decay"], "plateau_checks": 1}
        identity["model"] |= {"median": config["model"]["median"], "train_blocks": None, "shift": 0.0}
        for part in (identity["model"]["backbone"], identity["model"]["head"]):
            part |= config["model"][part["name"]]
    if stored["format_version"] <= 2:
        record["kept"]["refit_from_steps"] = False
    if stored["format_version"] <= 3 and "augment" in identity:
        identity["augment"] |= dict.fromkeys(_DEGRADATIONS, 0.0)
        record["kept"] |= {f"augment.{name}": 0.0 for name in _DEGRADATIONS}
    record["kept"]["machine_batch"] = config.get("machine_batch", 0)  # Up to version 2, no machine had a say.
    return record


def protocol_of(record: dict[str, Any], name: str, dataset: Dataset) -> Protocol | None:
    """The folds of a run of version 1, which stored no split. It knew no near-copies, and fewer spellings of an id."""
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


def seen_record(stored: dict[str, Any], model_version: int) -> dict[str, Any]:
    """A model's seen.json. Version 1 did not tell validated-on from trained-on, so all counts as trained on."""
    if model_version > 1:
        return stored
    note = "The source model or an ancestor is of format 1, and knows a near-copy only beside its original."
    nothing: dict[str, Any] = {"photos": [], "likenesses": [], "people": {}}
    return {"trained": stored | {"likenesses": []}, "validated": nothing, "notes": [note]}


def served_compute(model_record: dict[str, Any], today: Compute) -> Compute:
    """A model of version 1 keeps its ages to the last digit, which rounder products would move."""
    return Compute() if model_record["format_version"] == 1 else today


def checkpoint_tree(step_folder: epath.Path, item: str) -> epath.Path:
    """Version 1 wrote the tree straight into the step's folder."""
    return step_folder / item if (step_folder / item).exists() else step_folder


def _at(config: dict[str, Any], key: str) -> Any:
    for name in key.split("."):
        config = config[name]
    return config
