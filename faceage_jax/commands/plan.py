"""Runs `faceage plan`."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import jax

from faceage_jax import api


def run(args: argparse.Namespace) -> int:
    platforms = jax.config.values["jax_platforms"]
    if args.device:  # A GPU that is here is left alone.
        jax.config.update("jax_platforms", "cpu")
    elif platforms and "cpu" not in platforms:  # FLOPs are counted on the CPU.
        jax.config.update("jax_platforms", f"{platforms},cpu")
    plan = api.plan(args.config, **{key: getattr(args, key) for key in ("device", "devices", "overrides", "data_dir")})
    if args.format == "json":
        print(json.dumps(plan, indent=2))
    else:
        print(*(f"{name:<12}{text}" for name, text in _rows(plan)), sep="\n")
    return 0


def _rows(plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "Model", plan["model"]
    yield "Data", f"{plan['dataset']}, protocol {plan['protocol']}, fold {plan['fold']} (of {plan['folds']} in all)"
    yield "Split", "{train:,} photos to train on, {val:,} to validate on, {test:,} to test on".format(**plan["split"])
    yield "Devices", f"{plan['devices']}, {plan['dtype']}"
    yield "Batch", f"{plan['batch']:,}, with a learning rate of {plan['learning_rate']:.3g}"
    yield "Steps", f"{plan['steps']:,} in {plan['epochs']:,} epochs"
    needed = "more than all" if plan["memory_bytes"] is None else _size(plan["memory_bytes"])
    yield "Memory", f"{needed} of the {_size(plan['memory_limit_bytes'])} on each device. {_verdict(plan)}"
    kinds = [f"{own['count']} x {kind} ({_size(own['bytes'])} in all)" for kind, own in plan["collectives"].items()]
    yield "Collectives", f"{', '.join(kinds) or 'none'} in each step"
    yield "Traffic", f"{_size(plan['memory_traffic_bytes'])} through each device's memory in each step"
    yield "Time", f"at least {_duration(plan['least_seconds'])} for this fold, bound by {plan['bound_by']}"
    yield from (("Note", note) for note in plan["notes"])
    yield "Note", "These figures come from compiling the training step. Nothing was run."


def _verdict(plan: dict[str, Any]) -> str:
    if plan["fits"]:
        return "The run fits."
    if not (settings := plan["settings_that_fit"]):
        return "The run does not fit, even one image at a time. Lower the batch, the res or the size."
    flags = (f"--config.{key}={json.dumps(value)}" for key, value in settings.items())
    return f"The run does not fit. It fits with {' '.join(flags)}"


def _size(count: int) -> str:
    unit, size = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / size:,.1f} {unit}"


def _duration(seconds: float) -> str:
    units = {"days": 86_400, "hours": 3600, "minutes": 60}
    unit = next((name for name, length in units.items() if seconds >= 2 * length), "seconds")
    return f"{seconds / units.get(unit, 1):.3g} {unit}"
