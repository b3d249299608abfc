"""Calibrates a trained model's bias and intervals on other photos, for the ages that those photos cover."""

import dataclasses
from typing import Any

import numpy as np
from etils import epath

from faceage_jax import distribution, wording
from faceage_jax.ages import AgeScale
from faceage_jax.data import demo, protocols
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.leakage.graph import FOLDS, PhotoGraph, person_folds
from faceage_jax.data.protocols import Split
from faceage_jax.distribution import Spread, Years
from faceage_jax.errors import UserError
from faceage_jax.experiments.running import ood_check
from faceage_jax.inference.batched import RowPredictor
from faceage_jax.io import buckets, files
from faceage_jax.scoring.age_limits import Spans
from faceage_jax.scoring.calibration import ADULT, MIN_PEOPLE, Calibration
from faceage_jax.scoring.challenge import FALSE_ACCEPTS, challenge_for
from faceage_jax.scoring.correction import Correction, covered_spans
from faceage_jax.scoring.uncertainty import People
from faceage_jax.stored import card, model_folder, results
from faceage_jax.stored.model_info import ModelInfo


def calibrate(
    named: buckets.PathLike, name: str, root: epath.Path, out: epath.Path, unrelated_ids: bool
) -> tuple[epath.Path, dict[str, Any]]:
    """Writes the calibrated model to `out`. A given test part is not used, so that `evaluate` can score it."""
    if out.exists() and (not out.is_dir() or files.children(out)):
        raise UserError(f"{out} exists already. Name a new folder with --out.")
    model, dataset = model_folder.load(named), demo.open_or_draw(name, root)
    if (scale := model.scale).groups:
        raise UserError("This model predicts age groups, so it has no bias or intervals to calibrate.")
    split, person, notes = _calibration_photos(model, dataset, unrelated_ids)
    rows = split["val"]
    ages, people = dataset.labels[rows, 0], np.unique(person[rows], return_inverse=True)[1]
    estimate, embeddings = RowPredictor(model, dataset)(rows)
    spread = distribution.spread(estimate, scale)
    correction, calibration, held_out = refit(model.calibration, spread, ages, people, scale)

    ood = model.ood
    if (own := ood_check.record(dataset, rows, embeddings, person)).gaussians:  # With few photos there are none.
        ood = dataclasses.replace(own, ages=calibration.ages, elsewhere=ood)
    covered = _in_words(calibration.ages, scale)
    before, after = (np.abs(ages - estimates).mean() for estimates in (spread.age, held_out))
    summary = [
        f"Calibrated on {wording.count_of(len(rows), 'photo')} of {name}, for {covered}.",
        f"These ages move by {np.median(correction.shift_at(spread.age)):+.1f} years (the median).",
        f"The cross-validated MAE on these photos goes from {before:.2f} to {after:.2f}.",
        f"Their intervals are {calibration.stretch:.2f} times as wide as the network's own; the factor was "
        f"{model.calibration.at(float(np.median(spread.age))).stretch:.2f}.",
        "The correction fades out beside this range. All other ages and intervals are the base model's, and are not "
        "calibrated on these photos.",
        _age_check(model.calibration, calibration),
    ]
    run = model.record["run"]
    others = f"otherwise on {run.get('calibrated_on', run['dataset'])}" if model.calibration.calibrated else "no others"
    metrics = results.compose(
        run | {"calibrated_on": f"{name} for {covered}, and {others}"}, None, [], 0, summary + notes
    )
    changed = dataclasses.replace(model, correction=model.correction.then(correction), calibration=calibration, ood=ood)
    new_card = card.recalibrated(earlier, summary, model.terms) if (earlier := model.card()) else None
    model_folder.save(out, changed, model.seen().plus(dataset, split), metrics, new_card)
    return out, metrics


def refit(
    earlier: Calibration, spread: Spread, ages: Years, people: People, scale: AgeScale
) -> tuple[Correction, Calibration, Years]:
    """Returns a correction, a calibration for the ages that the photos cover, and cross-validated estimates."""
    estimates = spread.age.astype(float)
    if not (spans := covered_spans(estimates, ages, people)):
        raise UserError("These people's ages lie too far apart to show the model's bias. Add photos of more people.")
    correction, held_out = Correction.fit(estimates, ages, people, spans), estimates.copy()
    for own in (person_folds(people) == fold for fold in range(FOLDS)):
        held_out[own] = Correction.fit(estimates[~own], ages[~own], people[~own], spans).corrected(estimates[own])
    held_out = held_out.clip(scale.first, scale.last)
    calibration = Calibration.fit(spread._replace(age=held_out), np.c_[ages, ages], people, scale)
    corrected_spans = tuple(map(tuple, correction.corrected(np.array(spans)).tolist()))
    calibration = dataclasses.replace(calibration, ages=corrected_spans, elsewhere=earlier, moved=correction)
    return correction, calibration, held_out


def _calibration_photos(model: ModelInfo, dataset: Dataset, unrelated_ids: bool) -> tuple[Split, People, list[str]]:
    """Returns a split whose `val` part can calibrate the model, each row's person, and notes for the user."""
    graph = PhotoGraph.of_dataset(dataset)
    known, (low, high) = model.seen().recognises(dataset, graph, unrelated_ids), dataset.labels.T
    tested = np.array([row.part == "test" for row in dataset.rows])
    parts = protocols.unusable(dataset.rows, graph, public=False)
    for mask, reason in (
        (np.isin(graph.person, graph.person[tested]), "kept for testing"),
        (known.trained, protocols.SEEN),
        (low < high, "no exact age"),
        (True, "val"),
    ):
        parts[mask & (parts == "")] = reason
    if (count := len(np.unique(graph.person[parts == "val"]))) < MIN_PEOPLE:
        raise UserError(
            f"Calibration needs exact ages of {MIN_PEOPLE} people who are not in the test part and whom the model has "
            f"not trained on. {dataset.name} has {count}. {' '.join(known.notes) or 'Add photos of more people.'}"
        )
    return Split(parts), graph.person, [*known.notes, *dataset.notes_on_neighbours(model.alignment.hide_neighbours)]


def _age_check(earlier: Calibration, new: Calibration) -> str:
    before, after = (calibration.challenge(ADULT, FALSE_ACCEPTS).age for calibration in (earlier, new))
    own = challenge_for(new.estimates_by_age, ADULT, FALSE_ACCEPTS)
    basis = "rests on these photos" if own.supported else "cannot fall, because too few people here are near that age"
    return f"For a limit of {ADULT}, the challenge age goes from {before} to {after}. It {basis}."


def _in_words(spans: Spans, scale: AgeScale) -> str:
    return "ages " + " and ".join("{:.0f}-{:.0f}".format(*np.clip(span, scale.first, scale.last)) for span in spans)
