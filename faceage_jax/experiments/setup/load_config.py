"""Builds a config from `NAME:choices` and overrides, and loads the config of a stored run."""

import ast
import functools
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from faceage_jax.configs import abc_swin, ca_xtree, common, siglip
from faceage_jax.errors import UserError
from faceage_jax.experiments.setup.identity import flatten, neutral_defaults
from faceage_jax.faces.align import MAX_ZOOM
from faceage_jax.models import registry
from faceage_jax.runtime.library_call import calling_user_code, run_user_file

BUILT_IN = {"abc_swin": abc_swin.get_config, "ca_xtree": ca_xtree.get_config, "siglip": siglip.get_config}
_MOST_SEEDS = 100
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def load_config(named: str, overrides: Mapping[str, Any] | None = None, default_batch: int = 0) -> ConfigDict:
    """Builds the config of a new run. Its field `set_by_user` lists the fields that are not the recipe's defaults.

    `default_batch` replaces the recipe's batch, unless the user or the config file sets one.
    """
    source, settings = named.partition(":")[0], settings_in(named, overrides)
    # A choice goes through the config file however it was given, since other fields follow from it.
    choices = {key: str(settings.pop(key)) for key in common.CHOICES if settings.get(key) is not None}
    given = {"batch": str(default_batch)} | choices if default_batch else choices
    get_config = _config_function(source)
    with calling_user_code():
        config = get_config(given)
    common.add_part_sections(config)
    if "head" in choices:
        config.model.head = choices["head"]
    if "batch" in choices:
        config.batch = int(choices["batch"])

    recipe = flatten(BUILT_IN[config.extends](given).to_dict()) if config.extends in BUILT_IN else neutral_defaults()
    by_file = {key for key, value in flatten(config.to_dict()).items() if value != recipe.get(key)}
    if "batch" in by_file and config.extends in BUILT_IN:  # A rate that only follows the file's batch is a default.
        followed = BUILT_IN[config.extends](given | {"batch": str(config.batch)}).optimizer.learning_rate
        by_file -= {"optimizer.learning_rate"} if config.optimizer.learning_rate == followed else set()
    by_file -= {"runtime.callback"}
    if settings.get("runtime.callback") or not (config.runtime.callback is None or callable(config.runtime.callback)):
        raise UserError("runtime.callback takes a function. Set it in a config file, or pass callback= in Python.")
    for key, value in settings.items():
        _set(config, key, value)
    if config.runtime.accumulate < 1:
        raise UserError(f"runtime.accumulate is {config.runtime.accumulate}. Set it to 1 or more.")
    if not 1 <= config.face_zoom <= MAX_ZOOM:
        raise UserError(f"face_zoom is {config.face_zoom}. Set it from 1 to {MAX_ZOOM:g}.")
    if config.teacher_weight > 1:
        raise UserError(f"teacher_weight is {config.teacher_weight}. Set it from 0 to 1.")
    by_file |= {"model.head"} if "head" in choices else set()
    config.set_by_user = sorted({*choices, *by_file, *(key for key in settings if settings[key] is not None)})
    return config.lock()


def resumed_config(stored: dict[str, Any], requested: ConfigDict) -> ConfigDict:
    """Loads a stored run's config. The fields that the user sets now, or set then, are taken from `requested`.

    So a default that has changed since does not affect the run, and a changed command is noticed.
    """
    if stored["extends"] not in ("", requested.extends):
        return requested
    own, users = flatten(stored), sorted({*stored["set_by_user"], *requested.set_by_user})
    fields = {
        key: value if key in (*users, "name", "extends", "fold") or key.startswith("runtime.") else own.get(key, value)
        for key, value in flatten(requested.to_dict()).items()
    }
    fields = {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
    config = ConfigDict(unflatten_dict(fields | {"set_by_user": users}, "."))
    common.add_part_sections(config)  # Sections without fields were lost by flattening.
    return config.lock()


def settings_in(named: str, overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the choices after the colon, together with the overrides."""
    return common.split_options(named.partition(":")[2]) | flatten(overrides or {})


def seed_range(named: str, overrides: Mapping[str, Any] | None) -> range:
    """Returns the seeds of a choice such as `seed=0-2`, or an empty range for a single seed."""
    seed = settings_in(named, overrides).get("seed")
    if not (ends := re.fullmatch("([0-9]{1,9}) ?- ?([0-9]{1,9})", str(seed))):
        return range(0)
    if not 0 < len(seeds := range(int(ends[1]), int(ends[2]) + 1)) <= _MOST_SEEDS:
        raise UserError(f"seed is {seed!r}. A range goes upwards and has at most {_MOST_SEEDS} seeds, as in seed=0-2.")
    return seeds


def numbers_in(chosen: str | Iterable[int] | None, count: int, noun: str) -> list[int]:
    """Parses a choice of folds or trials, such as `0,3` or `10-19`. None means all `count` of them."""
    if chosen is None:
        return list(range(count))
    text = ",".join(map(str, chosen)) if isinstance(chosen, Iterable) and not isinstance(chosen, str) else str(chosen)
    numbers: list[int] = []
    remedy = f"Choose among {noun}s 0 to {count - 1}, as in 0,3 or 0-4."
    for item in text.split(","):
        span = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", item)
        if not span or (last := int(span[2] or span[1])) < int(span[1]):
            raise UserError(f"--{noun}s is {text!r}. {remedy}")
        if last >= count:
            raise UserError(f"There is no {noun} {last}. {remedy}")
        numbers += range(int(span[1]), last + 1)
    return list(dict.fromkeys(numbers))


def refuse_ignored_fields(config: ConfigDict, keys: Iterable[str]) -> None:
    """Raises if one of the fields in `keys` has a value that this run would ignore."""
    parts = (registry.specs("backbone") | registry.specs("head")).keys() - {config.model.backbone, config.model.head}
    needs = {f"model.{part}.": f"a model with the part {part!r}" for part in parts}
    if config.train_blocks == "all":
        needs["views"] = "frozen blocks, such as train_blocks=2"
    if not config.teacher:
        needs["teacher_weight"] = "a teacher"
    if config.optimizer.schedule != "plateau":
        needs["optimizer.plateau_"] = "optimizer.schedule=plateau"
    if config.optimizer.schedule not in ("cosine", "linear"):
        needs["optimizer.warmup"] = "the cosine or the linear schedule"
    values, defaults = flatten(config.to_dict()), neutral_defaults()
    for key in keys:
        for prefix, needed in needs.items():
            if key.startswith(prefix) and values[key] != defaults.get(key):
                raise UserError(f"{key} would have no effect, because it needs {needed}. Leave it out.")


def _config_function(source: str) -> Any:
    if source in BUILT_IN:
        return BUILT_IN[source]
    if not (source.endswith(".py") and Path(source).is_file()):
        raise UserError(f"There is no config {source!r}. Name a Python file, or one of {', '.join(BUILT_IN)}.")
    if function := run_user_file(source).get("get_config"):
        return function
    raise UserError(f"{source} has no get_config(options). Start from a copy of configs/abc_swin.py.")


def _set(config: ConfigDict, key: str, value: Any) -> None:
    *sections, field = parts = key.split(".")
    if key not in flatten(config.to_dict()) or key == "extends":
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
    """Parses a field's value. A value from Python arrives as text too, so that it is checked like a flag."""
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
