"""Reads the model folders and the metrics.json files of earlier releases. Nothing is rewritten on disk."""

from typing import Any

from faceage_jax.scoring.correction import Correction


def model_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of model.json with every field that the current format has."""
    return {"groups": [], "base": None, "familiar": None, "correction": {}, "old_prints": None} | stored


def architecture(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored architecture with today's fields. A new field gets the value that keeps the old behaviour."""
    head = {"shared": False} | stored["head"] if stored["head"]["name"] == "ordinal" else stored["head"]
    return {key: value for key, value in stored.items() if key != "shift"} | {"head": head}


def correction(record: dict[str, Any]) -> Correction:
    """Returns a model's correction. Up to version 2, `faceage calibrate` stored one constant shift instead."""
    stored = Correction(**{name: tuple(map(float, values)) for name, values in record["correction"].items()})
    return Correction((0.0,), (shift,)).then(stored) if (shift := record["architecture"].get("shift")) else stored


def seen_record(stored: dict[str, Any], model_version: int) -> dict[str, Any]:
    """Returns the content of seen.json. Version 1 did not list validation photos apart, so all count as trained on."""
    if model_version > 1:
        return stored
    note = "The source model or an ancestor is of format 1, so it recognises a near-copy only beside its original."
    nothing: dict[str, Any] = {"photos": [], "likenesses": [], "people": {}}
    return {"trained": stored | {"likenesses": []}, "validated": nothing, "notes": [note]}


def needs_float32(model_version: int) -> bool:
    """Tells whether a model must predict in float32. Version 1 always did, and mixed precision would move its ages."""
    return model_version == 1


def metrics_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of metrics.json with the fields that the summary and `compare` need."""
    stored["run"] = {"dtype": "float32", "accumulate": 1} | stored["run"]
    for fold in stored["folds"]:
        fold.pop("calibration_people", None)
    if "test" in stored:
        stored["test"].setdefault("fingerprint", None)
        if "calibration_people" in stored["test"]:
            stored["test"].setdefault("calibration_photos", [None, None])
    return stored
