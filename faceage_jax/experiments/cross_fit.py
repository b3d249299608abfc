"""Calibrating without setting anyone aside: each fifth of the people is estimated by a model of the others."""

import logging

import numpy as np
from etils import epath

from faceage_jax.data.protocols import Indices, Split
from faceage_jax.distributed import mesh
from faceage_jax.experiments.plan import Plan
from faceage_jax.inference.batched import examine_rows
from faceage_jax.models.model import Examined
from faceage_jax.training import loop

FOLDER = "cross_fit"

log = logging.getLogger(__name__)


def held_out(plan: Plan, split: Split, workdir: epath.Path) -> tuple[Indices, Examined]:
    """The main set's training rows that the source model does not know, and their estimates."""
    train, parts = split["train"], plan.config.cross_fit
    rows = np.intersect1d(train, np.flatnonzero(~plan.known.trained))
    part = np.unique(plan.protocol.same.person[rows], return_inverse=True)[1] % parts
    held = [rows[part == number] for number in range(parts)]
    held = [own for own in held if 0 < len(own) < len(train)]
    estimates = [examine_rows(plan.architecture, {}, plan.pipeline, rows[:0])]
    for number, own in enumerate(held):
        log.info("Cross-fitting %d of %d, without %d images", number + 1, len(held), len(own))
        weights = loop.fit(plan.job(plan.sets.without(split, own)), workdir / FOLDER / str(number), None).weights
        estimates.append(examine_rows(plan.architecture, mesh.replicate(weights.merged()), plan.pipeline, own))
    return np.concatenate([rows[:0], *held]), Examined.joined(estimates)
