"""From `--config=FILE:choices` and `--config.a.b=value` to a config."""

import logging
import math
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from faceage_jax.configs import abc_swin, ca_xtree, common
from faceage_jax.errors import UserError

BUILT_IN = {"abc_swin": abc_swin.get_config, "ca_xtree": ca_xtree.get_config}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}

log = logging.getLogger(__name__)


def load_config(
    named: str, overrides: Mapping[str, str] | None = None, *, workdir_config: dict[str, Any] | None = None
) -> ConfigDict:
    source, _, options = named.partition(":")
    settings = common.split_options(options) | dict(overrides or {})
    # A choice goes through the config file however it was given, since other fields follow from it.
    choices = {key: settings.pop(key) for key in common.CHOICES if key in settings}
    config = _config_function(source)(choices)
    if workdir_config and _began_under_an_earlier_recipe(workdir_config, config):
        log.info("This run began under an earlier release's recipe, and keeps it.")
        config = _with_stored_recipe(config, choices, workdir_config)
    for key, text in settings.items():
        _set(config, key, text)
    return config.lock()


def _began_under_an_earlier_recipe(stored: dict[str, Any], config: ConfigDict) -> bool:
    same_recipe = all(stored.get(key) == config[key] for key in ("name", "recipe"))
    return same_recipe and stored.get("recipe_revision", 1) < config.recipe_revision


def _with_stored_recipe(config: ConfigDict, choices: dict[str, str], stored: dict[str, Any]) -> ConfigDict:
    """Fields that the stored run lacks are as `base_config` has them: switched off."""
    kept = common.base_config(config.name, common.Choices(), epochs=stored["epochs"], batch=stored["batch"])
    kept.update({key: stored[key] for key in common.RECIPE_FIELDS if key in stored})
    for key in set(common.RECIPE_FIELDS) - set(choices):
        config[key] = kept[key]
    return config


def _config_function(source: str) -> Any:
    if source in BUILT_IN:
        return BUILT_IN[source]
    if not (source.endswith(".py") and Path(source).is_file()):
        raise UserError(f"There is no config {source!r}. Name a Python file, or {' or '.join(BUILT_IN)}.")
    function = runpy.run_path(source).get("get_config")
    if function is None:
        raise UserError(f"{source} has no get_config(options). Start from a copy of configs/abc_swin.py.")
    return function


def _set(config: ConfigDict, key: str, text: str) -> None:
    section, parts = config, key.split(".")
    for depth, part in enumerate(parts):
        if part not in section or (depth + 1 < len(parts) and not isinstance(section[part], ConfigDict)):
            valid = ", ".join(".".join([*parts[:depth], name]) for name in section)
            raise UserError(f"The config has no key {key!r}. Valid keys there: {valid}.")
        if isinstance(section[part], ConfigDict):
            section = section[part]
        else:
            section[part] = _parse(key, text, section.get_type(part))
            return
    raise UserError(f"{key} is a section. Set one of {', '.join(f'{key}.{name}' for name in section)}.")


def _parse(key: str, text: str, kind: type) -> Any:
    if kind is str:
        return text
    try:
        value = _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        value = math.nan
    if not 0 <= value < math.inf:  # No field takes a negative number.
        wanted = {bool: "true or false", int: "a whole number, 0 or more"}.get(kind, "a number, 0 or more")
        raise UserError(f"{key} is {text!r}. Set it to {wanted}.")
    return value
