"""Telling a CPU's user, before anything compiles, that a run would take days."""

import contextlib
import copy
import logging
import math
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from faceage_jax import parallel
from faceage_jax.errors import UserError
from faceage_jax.experiments.plan import Plan
from faceage_jax.experiments.planning import steps_of
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import expected_shapes, frozen_names
from faceage_jax.scoring import results

_FLOPS_PER_CORE = 65e9  # By the count below, between what Swin-T and ResNeXt-50 reach with AVX2.
_TOO_MANY_HOURS, _BEARABLE_HOURS = 24, 12
_SMALLER: list[dict[str, Any]] = [
    {"res": 112},
    {"size": "tiny", "res": 112},
    {"size": "nano", "res": 56, "init": "random"},
]

log = logging.getLogger(__name__)


def warn_of_days(plan: Plan, workdirs: Mapping[int, epath.Path]) -> None:
    """`workdirs` has one for each fold that was asked for."""
    config = plan.config
    if jax.default_backend() != "cpu":
        return
    if not (folds := [fold for fold, workdir in workdirs.items() if not (workdir / results.METRICS).exists()]):
        return
    if _hours(plan.architecture, len(plan.sets.labels) * len(folds) * config.epochs) < _TOO_MANY_HOURS:
        return
    per_epoch = len(plan.split(folds[0])["train"]) * len(folds)
    if (hours := _hours(plan.architecture, per_epoch * config.epochs)) >= _TOO_MANY_HOURS:
        log.warning("On this CPU, training takes roughly %.1f days. %s", hours / 24, _advice(plan, per_epoch))


def _advice(plan: Plan, per_epoch: int) -> str:
    """Published weights for fewer epochs come before a `nano` model, which has none."""
    options = []
    for choices in _SMALLER[:1] if plan.start.trained else _SMALLER:  # A trained model has its size.
        config = copy.deepcopy(plan.config)
        config.update(choices, res=min(config.res, choices["res"]))
        with contextlib.suppress(UserError):  # Not every backbone has each size.
            hours = _hours(steps_of(config, plan.architecture.scale).architecture, per_epoch)
            if epochs := min(config.epochs, int(_BEARABLE_HOURS / hours)):
                named = ",".join(f"{key}={config[key]}" for key in choices) + f",epochs={epochs}"
                options.append((config.size == "nano", -epochs, len(choices), named, epochs * hours))
    if not options:
        return "Use an accelerator, or --config=siglip, which sees each photo once."
    *_, named, hours = min(options)
    return f"With {named} after the config's colon it takes roughly {hours:.1f} hours."


def _hours(architecture: Architecture, images: int) -> float:
    """Our backbones use a weight about once for each 16 x 16 pixels, and training takes 6 operations for a use."""
    shapes, frozen = expected_shapes(architecture), frozen_names(architecture)
    weights = sum(math.prod(shapes[name]) for name in shapes.keys() - frozen if name.startswith("backbone."))
    operations = 6 * weights * (architecture.res / 16) ** 2 * images
    return operations / (_FLOPS_PER_CORE * parallel.core_count() * jax.process_count()) / 3600
