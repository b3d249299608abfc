"""Fitting only a trained model's bias and intervals to other photos."""

import dataclasses
import os
from typing import Any

import numpy as np
from etils import epath

from faceage_jax import distribution, files, wording
from faceage_jax.data import demo, protocols
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.protocols import Split
from faceage_jax.errors import UserError
from faceage_jax.experiments import familiar_faces
from faceage_jax.inference.examiner import Examiner
from faceage_jax.scoring import results
from faceage_jax.scoring.calibration import MIN_PEOPLE, Calibration, Evidence
from faceage_jax.stored import model_folder

_PARTS = 5


def calibrate(
    named: str | os.PathLike[str], name: str, root: epath.Path, out: epath.Path, unrelated_ids: bool
) -> tuple[epath.Path, dict[str, Any]]:
    """A given test part is left alone, for `evaluate` to score."""
    if out.exists() and (not out.is_dir() or files.children(out)):
        raise UserError(f"{out} exists already. Name a new folder with --out.")
    model, dataset = model_folder.load(named), demo.open_or_draw(name, root)
    if (scale := model.architecture.scale).groups:
        raise UserError("This model names age groups, so it has no bias or intervals to calibrate.")
    same, seen = PhotoGraph.of_dataset(dataset), model.seen()
    known, (low, high) = seen.recognises(dataset, same, unrelated_ids), dataset.labels.T
    tested = np.array([row.part == "test" for row in dataset.rows])
    parts = protocols.unusable(dataset.rows, same, public=False)
    for mask, reason in (
        (np.isin(same.person, same.person[tested]), "kept for testing"),
        (known.trained, protocols.SEEN),
        (low < high, "no exact age"),
        (True, "val"),
    ):
        parts[mask & (parts == "")] = reason
    rows = (split := Split(parts))["val"]
    people, people_numbers = np.unique(same.person[rows], return_inverse=True)
    if len(people) < MIN_PEOPLE:
        raise UserError(
            f"Calibrating needs exact ages of {MIN_PEOPLE} people outside the test part whom the model has not trained "
            f"on, and {name} has {len(people)}. {' '.join(known.notes) or 'Add photos of more people.'}"
        )

    estimate, embeddings = Examiner(model, dataset)(rows)
    spread = distribution.spread(estimate, scale)
    misses, part = low[rows] - spread.age, people_numbers % _PARTS
    # Each photo is judged under the shift that other people's photos give.
    shifts = np.array([np.median(misses[part != own]) for own in range(_PARTS)])[part]
    shifted = spread._replace(age=(spread.age + shifts).clip(scale.first, scale.last))
    calibration = Calibration.fit(Evidence(shifted, dataset.labels[rows], people_numbers), scale)
    shift = float(np.median(misses))
    before, after = (np.abs(low[rows] - ages).mean() for ages in (spread.age, shifted.age))
    note = (
        f"Calibrated on {wording.count_of(len(rows), 'photo')} of {name}: ages move by {shift:+.1f} years, which takes "
        f"the MAE there from {before:.2f} to {after:.2f}, cross-fitted. Intervals are {calibration.stretch:.2f} times "
        f"the head's own, and were {model.calibration.stretch:.2f}."
    )
    metrics = results.compose(model.record["run"] | {"calibrated_on": name}, None, [], 0, [note, *known.notes])
    architecture = dataclasses.replace(model.architecture, shift=model.architecture.shift + shift)
    familiarity = familiar_faces.record(dataset, rows, embeddings, same.person)
    changed = dataclasses.replace(model, architecture=architecture, calibration=calibration, familiarity=familiarity)
    model_folder.save(out, changed, seen.plus(dataset, split), metrics)
    return out, metrics
