"""How the metrics.json of an earlier release is read. Nothing is rewritten on disk."""

from typing import Any


def metrics_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Adds the fields that the summary and `compare` need, and removes one that repeated another."""
    stored["run"] = {"dtype": "float32", "accumulate": 1} | stored["run"]
    for fold in stored["folds"]:
        fold.pop("calibration_people", None)
    if "calibration_people" in stored.get("test", {}):
        stored["test"].setdefault("calibration_photos", [None, None])
    return stored
