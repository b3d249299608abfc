"""Cross-fitting: estimates each fold of the training people with a model of the others, to calibrate on."""

import logging

import numpy as np
from etils import epath

from faceage_jax.data.leakage.graph import person_folds
from faceage_jax.data.protocols import Indices, Split
from faceage_jax.distributed import mesh
from faceage_jax.experiments.setup.plan import Plan
from faceage_jax.inference.batched import predict_rows
from faceage_jax.models.model import ModelOutput
from faceage_jax.training import loop

FOLDER = "cross_fit"

log = logging.getLogger(__name__)


def held_out(plan: Plan, split: Split, workdir: epath.Path) -> tuple[Indices, ModelOutput]:
    """Returns the main set's training rows that no source model trained on, and their out-of-fold estimates."""
    train, parts = split["train"], plan.config.cross_fit
    rows = np.intersect1d(train, np.flatnonzero(~plan.known.trained))
    part = person_folds(plan.protocol.graph.person[rows], parts)
    held = [rows[part == number] for number in range(parts)]
    held = [own for own in held if 0 < len(own) < len(train)]
    estimates = [predict_rows(plan.architecture, {}, plan.pipeline, rows[:0])]
    for number, own in enumerate(held):
        log.info("Cross-fitting %d of %d, without %d images", number + 1, len(held), len(own))
        weights = loop.fit(plan.job(plan.sets.without(split, own)), workdir / FOLDER / str(number), None).weights
        estimates.append(predict_rows(plan.architecture, mesh.replicate(weights.merged()), plan.pipeline, own))
    return np.concatenate([rows[:0], *held]), ModelOutput.joined(estimates)
