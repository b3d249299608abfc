"""How model folders of earlier format versions are read. Nothing is rewritten on disk."""

from typing import Any


def model_record(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of model.json with every field that the current format has."""
    return {"groups": [], "base": None, "familiar": None, "correction": {}} | stored


def architecture(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored architecture, where a field that it lacks has the value that models had before it existed."""
    return stored | {"head": {"shared": False} | stored["head"]} if stored["head"]["name"] == "ordinal" else stored


def seen_record(stored: dict[str, Any], model_version: int) -> dict[str, Any]:
    """Returns the content of seen.json. Version 1 did not list validation photos apart, so all count as trained on."""
    if model_version > 1:
        return stored
    note = "The source model or an ancestor is of format 1, and knows a near-copy only beside its original."
    nothing: dict[str, Any] = {"photos": [], "likenesses": [], "people": {}}
    return {"trained": stored | {"likenesses": []}, "validated": nothing, "notes": [note]}


def needs_float32(model_version: int) -> bool:
    """Version 1 always predicted in float32, and mixed precision would move its ages slightly."""
    return model_version == 1
