"""Comparing what makes two runs the same run."""

import json
from collections.abc import Mapping
from typing import Any


def differences(one: dict[str, Any], other: dict[str, Any]) -> str:
    left, right = (flatten(json.loads(json.dumps(side))) for side in (one, other))
    changed = sorted(key for key in left.keys() | right.keys() if left.get(key) != right.get(key))
    return "; ".join(f"{key}: {left.get(key, 'unset')} -> {right.get(key, 'unset')}" for key in changed)


def but_for_the_seed(identity: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted name. Frozen weights follow from `init` and the seed."""
    return {key: value for key, value in flatten(identity).items() if key not in ("seed", "frozen")}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
