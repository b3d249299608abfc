"""Reading a metrics.json that an earlier release wrote. Nothing is rewritten on disk."""

from typing import Any


def scored_run(stored: dict[str, Any]) -> dict[str, Any]:
    """Fills in the fields that early runs did not record."""
    run = {"dtype": "float32", "accumulate": 1, "settings": None} | stored["run"]
    return stored | {"run": run, "test": {"fingerprint": None} | stored["test"]}
