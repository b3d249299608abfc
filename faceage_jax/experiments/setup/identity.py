"""A run's identity is the settings and contents that decide its result. Names and paths are not part of it."""

import json
from collections.abc import Mapping
from typing import Any

from flax.nnx import traversals

from faceage_jax.configs import common
from faceage_jax.io import files

# Digests of what the config only names, and how the data is split. The rest of an identity is config fields.
_CONTENTS = ("data", "also", "init", "teacher", "frozen", "code", "hash_kinds", "protocol", "fold")
_UNKNOWN = "unknown"  # A digest that a stored run lacks. It matches any other.
_NOT_SETTINGS = (*_CONTENTS, "dataset", "name", "extends", "note", "runtime", "set_by_user")


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of a config that affect the result, by dotted name."""
    model = config["model"]
    in_use = model["backbone"], model["head"]
    settings = {key: value for key, value in config.items() if key not in _NOT_SETTINGS}
    settings["model"] = {key: value for key, value in model.items() if key in in_use or not isinstance(value, Mapping)}
    return flatten(settings)


def neutral_defaults() -> dict[str, Any]:
    """Returns each field's value before any recipe sets it. A run that is older than a field gets this value."""
    return flatten(common.base_config("", common.Choices(size="base"), epochs=0, batch=0).to_dict())


def with_new_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Gives a stored run's config and identity the fields that were added since, at their neutral defaults."""
    config = traversals.unflatten_mapping(neutral_defaults() | flatten(record["config"]), sep=".")
    contents = {key: record["identity"].get(key) for key in _CONTENTS}
    return record | {"config": config, "identity": settings_of(config) | contents}


def fingerprint(identity: Mapping[str, Any]) -> str:
    """Hashes an identity without the fields at their neutral defaults, so that a new field changes nothing."""
    defaults = neutral_defaults()
    return files.fingerprint({key: value for key, value in identity.items() if value != defaults.get(key)})


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """Lists the fields that differ, as `epochs: 4 -> 8`. It is empty if none does."""
    left, right = (flatten(json.loads(json.dumps(side))) for side in (stored, wanted))
    changed = sorted(key for key in left.keys() | right.keys() if left.get(key) not in (right.get(key), _UNKNOWN))
    return "; ".join(f"{key}: {left.get(key, 'unset')} -> {right.get(key, 'unset')}" for key in changed)


def without_seed(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what the runs of several seeds have in common. Frozen weights follow from `init` and the seed."""
    return {key: value for key, value in flatten(identity).items() if key not in ("seed", "frozen")}


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    return traversals.flatten_mapping(tree, sep=".")
