"""Scoring a trained model on any prepared data set, without what it trained on."""

from typing import Any

import jax
import numpy as np
from etils import epath

from faceage_jax import wording
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.protocols import without_copies
from faceage_jax.errors import UserError
from faceage_jax.evaluation import results
from faceage_jax.evaluation.predictions import Predictions
from faceage_jax.evaluation.seen import Seen
from faceage_jax.inference.model_folder import SavedModel
from faceage_jax.models.interface import Compute
from faceage_jax.models.weights import Weights
from faceage_jax.training import hosts, mesh
from faceage_jax.training import workdir as workdirs
from faceage_jax.training.plan import compute_type, host_pipeline
from faceage_jax.training.step import Steps, compiled
from faceage_jax.training.sweep import sweep

_BATCH_PER_DEVICE = 32


def score_model(
    model: SavedModel, dataset: Dataset, named_workdir: str | None, unrelated_ids: bool
) -> tuple[dict[str, Any], epath.Path]:
    architecture, scale = model.architecture, model.architecture.scale
    if scale.groups != dataset.description.scale.groups:
        raise UserError(
            f"The model estimates {scale}, and {dataset.name} is labelled with {dataset.description.scale}. "
            "Fine-tune it on this data set instead, with `train` and init=MODEL."
        )
    given = [index for index, row in enumerate(dataset.rows) if row.part == "test"]
    candidates = np.array(given or without_copies(dataset.rows), int)
    known = Seen.from_json(model.seen()).recognises(dataset, unrelated_ids)[candidates]
    rows = candidates[~known]
    if not len(rows):
        raise UserError(
            f"The model trained on all {len(candidates):,} photos to be scored, or on their people, so nothing is "
            "left. If equal subject ids here stand for other people, pass --unrelated_ids."
        )

    identity = {"scored_model": model.digest, "data": dataset.fingerprint, "unrelated_ids": unrelated_ids}
    workdir = workdirs.choose(named_workdir, "score", dataset.name, identity)
    workdirs.claim(workdir, identity, {"dataset": dataset.name, "model": model.record["run"]})
    estimate = sweep(
        compiled(Steps(architecture, Compute(compute_type()))).estimate,
        mesh.replicate(Weights(model.arrays, {})),
        host_pipeline(dataset, model.alignment, architecture.res, _BATCH_PER_DEVICE * jax.device_count()),
        rows,
    )
    predictions = Predictions.of(dataset, rows, estimate, model.calibration, scale, fold=0)
    fold = results.FoldRecord(
        fold=0,
        calibration_people=model.calibration.people,
        seen_photos=int(known.sum()),
        seen_people=dataset.count_people(candidates[known]),
        copies_dropped=0 if given else len(dataset.rows) - len(candidates),
    )
    run = model.record["run"] | {
        "dataset": dataset.name,
        "synthetic": dataset.description.synthetic,
        "protocol": "official test part" if given else "whole data set",
    }
    metrics = results.compose(run, predictions, [fold], 1, _notes(model, dataset, predictions))
    hosts.on_lead(lambda: results.write(workdir, metrics, predictions, dataset))
    return metrics, workdir


def _notes(model: SavedModel, dataset: Dataset, predictions: Predictions) -> list[str]:
    source, scale = model.record["run"], model.architecture.scale
    kind = " (synthetic faces)" if source["synthetic"] else ""
    notes = [f"The model was trained, and its intervals set, on {source['dataset']}{kind}."]
    if outside := int(((predictions["age"] < scale.first) | (predictions["age"] > scale.last)).sum()):
        notes.append(f"{wording.count_of(outside, 'label')} outside the model's {scale} count with their full error.")
    if model.alignment.method != dataset.description.alignment.method:
        notes.append(f"The data set is not aligned as the model's was (--align={model.alignment.method}).")
    return notes
