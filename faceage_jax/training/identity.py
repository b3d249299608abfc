"""Comparing what makes two runs the same run, across hosts and across releases."""

import dataclasses
import json
from typing import Any

from faceage_jax.models.model import Architecture
from faceage_jax.training.optimizer import OptimizerSpec


def differences(one: dict[str, Any], other: dict[str, Any]) -> str:
    left, right = (_flatten(json.loads(json.dumps(side))) for side in (one, other))
    changed = sorted(key for key in left.keys() | right.keys() if left.get(key) != right.get(key))
    return "; ".join(f"{key}: {left.get(key, 'unset')} -> {right.get(key, 'unset')}" for key in changed)


def with_later_fields(identity: dict[str, Any]) -> dict[str, Any]:
    """A field that a later release added takes the value that changes nothing, so the run still resumes."""
    if "model" not in identity:  # A trained model's score.
        return identity
    return (
        {"face_zoom": 1.0}
        | identity
        | {
            "model": Architecture.from_json(identity["model"]).to_json(),
            "optimizer": dataclasses.asdict(OptimizerSpec(**identity["optimizer"])),
        }
    )


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
