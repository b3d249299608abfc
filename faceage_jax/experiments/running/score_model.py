"""Scores a trained model on a prepared data set, leaving out the photos and people that it has seen."""

from typing import Any

import numpy as np
from etils import epath

from faceage_jax import wording
from faceage_jax.data import demo, protocols
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.protocols import Split
from faceage_jax.distributed import hosts
from faceage_jax.errors import UserError
from faceage_jax.experiments.running import ood_check
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.inference.batched import RowPredictor
from faceage_jax.io.buckets import PathLike
from faceage_jax.scoring import out_of_distribution
from faceage_jax.scoring.predictions import Predictions
from faceage_jax.stored import model_folder, results, split_file
from faceage_jax.stored.model_folder import SavedModel


class NotScorable(UserError):
    """This model cannot be scored on this data set, although another model may be."""


def score(
    named_model: PathLike, name: str, root: epath.Path, named: PathLike | None, unrelated_ids: bool, reuse: bool = False
) -> tuple[epath.Path, dict[str, Any]]:
    """Returns the workdir and the metrics. With `reuse`, a score that is stored there is not computed again."""
    model = hosts.together(lambda: model_folder.load(named_model))
    dataset = hosts.together(lambda: demo.open_or_draw(name, root))
    scale = model.scale
    if scale.groups and scale.groups != dataset.description.groups:
        raise NotScorable(
            f"The model predicts only the {scale}, which are not {dataset.name}'s labels. "
            "Fine-tune it on this data set instead, with `train` and init=MODEL."
        )
    split, notes = hosts.together(lambda: split_for(model, dataset, unrelated_ids))

    identity = {"scored_model": model.digest, "data": dataset.fingerprint, "unrelated_ids": unrelated_ids}
    workdir = workdirs.choose(named, "score", dataset.name, identity)
    workdirs.claim(workdir, identity, lambda: {"config": {"dataset": dataset.name, "model": model.record["run"]}})
    if reuse and hosts.on_lead((workdir / results.METRICS).exists):
        stored = hosts.on_lead(lambda: results.read(workdir))
        if stored["run"].get("settings") == model.record["run"].get("settings"):  # Two models may share their weights.
            return workdir, stored
    output = RowPredictor(model, dataset)(split["test"])
    predictions = Predictions.of(dataset, split["test"], output.estimate, model.calibration, scale, 0)
    flags = ood_check.flags(model.ood, dataset, split["test"], output)
    run = model.record["run"] | {
        "dataset": dataset.name,
        "synthetic": dataset.description.synthetic,
        "protocol": "official test part" if _gives_test_part(dataset) else "whole data set",
    }
    fold = results.FoldRecord.of(0, dataset, split).under(model.calibration)
    warning = filter(None, [out_of_distribution.note(int(flags.sum()), len(flags))])
    metrics = results.compose(run, predictions, [fold], 1, [*_notes(model, dataset, predictions), *notes, *warning])
    hosts.on_lead(lambda: split_file.write(workdir, [dataset], split))
    hosts.on_lead(lambda: results.write(workdir, metrics, predictions, dataset))
    return workdir, metrics


def split_for(model: SavedModel, dataset: Dataset, unrelated_ids: bool = False) -> tuple[Split, tuple[str, ...]]:
    """Returns a split whose `test` part the model has not seen, and notes for the user."""
    graph, given = PhotoGraph.of_dataset(dataset), _gives_test_part(dataset)
    known = model.seen().recognises(dataset, graph, unrelated_ids)
    parts = protocols.unusable(dataset.rows, None if given else graph, dataset.description.public)
    parts[[given and row.part != "test" for row in dataset.rows]] = "not in the test part"
    parts[parts == ""] = np.where(known.seen[parts == ""], protocols.SEEN, "test")
    if protocols.SEEN in parts and "test" not in parts:
        raise NotScorable(
            f"The model was trained, validated or calibrated on all {len(Split(parts)[protocols.SEEN]):,} photos to be "
            f"scored, or on their people. {' '.join(known.notes) or 'Score other photos, or keep a test part aside.'}"
        )
    if "test" not in parts:
        raise UserError(f"{dataset.name} has no usable photo with a label to score. Prepare a data set with ages.")
    return Split(parts), known.notes


def _gives_test_part(dataset: Dataset) -> bool:
    return any(row.part == "test" for row in dataset.rows)


def _notes(model: SavedModel, dataset: Dataset, predictions: Predictions) -> list[str]:
    source, scale = model.record["run"], model.scale
    kind = " (synthetic faces)" if source["synthetic"] else ""
    calibrated_on = source.get("calibrated_on", source["dataset"])
    notes = [f"The model was trained on {source['dataset']}{kind}, and its intervals were set on {calibrated_on}."]
    if not scale.groups and (outside := int(scale.excludes(predictions.labels).sum())):
        notes.append(f"The score includes {wording.count_of(outside, 'label')} outside the model's {scale}.")
    if model.alignment.method != dataset.description.alignment.method:
        notes.append(f"The data set is not aligned as the model's was (--align={model.alignment.method}).")
    return notes + dataset.notes_on_neighbours(model.alignment.hide_neighbours)
