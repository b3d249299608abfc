"""From `FILE:choices` and overrides of single fields to a config."""

import ast
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_flags import config_path

from faceage_jax import user_code
from faceage_jax.configs import abc_swin, ca_xtree, common, siglip
from faceage_jax.errors import UserError
from faceage_jax.experiments.identity import flatten
from faceage_jax.models import registry

BUILT_IN = {"abc_swin": abc_swin.get_config, "ca_xtree": ca_xtree.get_config, "siglip": siglip.get_config}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def load_config(
    named: str, overrides: Mapping[str, Any] | None = None, *, kept: Mapping[str, Any] | None = None
) -> ConfigDict:
    """`kept` are a stored run's settings whose defaults have changed since it began, or follow the machine."""
    source, _, options = named.partition(":")
    settings = common.split_options(options) | flatten(overrides or {})
    # A choice goes through the config file however it was given, since other fields follow from it.
    choices = {key: str(settings.pop(key)) for key in common.CHOICES if settings.get(key) is not None}
    kept = dict(kept or {})
    if machine_batch := kept.pop("machine_batch", 0):
        choices.setdefault("machine_batch", str(machine_batch))
    config = _config_function(source)(choices)
    common.add_part_sections(config)
    if "head" in choices:
        config.model.head = choices["head"]
    for key in kept.keys() - {*choices, *settings}:
        config_path.set_value(key, config, kept[key])
    for key, value in settings.items():
        _set(config, key, value)
    return config.lock()


def _config_function(source: str) -> Any:
    if source in BUILT_IN:
        return BUILT_IN[source]
    if not (source.endswith(".py") and Path(source).is_file()):
        raise UserError(f"There is no config {source!r}. Name a Python file, or one of {', '.join(BUILT_IN)}.")
    if function := user_code.run_file(source).get("get_config"):
        return function
    raise UserError(f"{source} has no get_config(options). Start from a copy of configs/abc_swin.py.")


def _set(config: ConfigDict, key: str, value: Any) -> None:
    *sections, field = parts = key.split(".")
    if key not in flatten(config.to_dict()):
        section, depth = config, 0
        while depth < len(parts) and isinstance(section.get(parts[depth]), ConfigDict):
            section, depth = section[parts[depth]], depth + 1
        valid = ", ".join(".".join([*parts[:depth], name]) for name in section)
        raise UserError(f"The config has no key {key!r} that takes a value. Valid keys there: {valid}.")
    section = functools.reduce(ConfigDict.get, sections, config)
    spec = (registry.specs("backbone") | registry.specs("head")).get(sections[-1] if sections else "")
    least = -math.inf if spec and not registry.is_ours(spec) else 0  # No field of ours takes a negative number.
    if value is not None or section[field] is not None:  # None is the default of a few fields.
        section[field] = _parse(key, str(value), section.get_type(field), least)


def _parse(key: str, text: str, kind: type, least: float) -> Any:
    """A typed value and its text, as a flag gives it, are checked alike."""
    try:
        if kind is bool:
            return _BOOLEANS[text.lower()]
        value: Any = (kind if kind in (str, int, float) else ast.literal_eval)(text)
        if kind not in (int, float) or (math.isfinite(value) and value >= least):
            return value
    except (KeyError, ValueError, SyntaxError):
        pass
    wanted = {bool: "true or false", int: "a whole number", float: "a number"}.get(kind, "a Python literal")
    raise UserError(f"{key} is {text!r}. Set it to {wanted}{', 0 or more' * (kind in (int, float) and not least)}.")
