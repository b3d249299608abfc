"""Pooling finished folds into one result, whose intervals are calibrated on the validation people of all folds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from faceage_jax.errors import UserError
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.experiments.setup.plan import Plan
from faceage_jax.io import files
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.predictions import Predictions
from faceage_jax.stored import estimates_file, results, split_file
from faceage_jax.stored.estimates_file import Estimates

_ENOUGH_PEOPLE = 100
_MOST_FOLDS_DRAWN_ON = 40


def fold_dir(workdir: epath.Path, fold: int) -> epath.Path:
    return workdir / f"fold_{fold:02d}"


def write_pooled(plan: Plan, workdir: epath.Path, finished: list[int]) -> dict[str, Any]:
    runs, records, estimates = [], [], []
    for fold in finished:
        workdirs.check_same_run(folder := fold_dir(workdir, fold), plan.identity(fold))
        metrics, stored = results.read(folder), estimates_file.read(folder)
        with files.parsing(folder / results.METRICS):
            if stored and not metrics["test_withheld"]:
                runs.append(metrics["run"])
                records.append(results.FoldRecord(**metrics["folds"][0]))
                estimates.append(stored)
    if not records:
        raise UserError(f"No fold in {workdir} has finished: other jobs are running them. Wait for those.")

    parts = []
    for place, own in enumerate(estimates):
        if (calibration := Calibration.from_json(records[place].calibration)).people < _ENOUGH_PEOPLE:
            ahead = range(place, place + min(len(estimates), _MOST_FOLDS_DRAWN_ON))
            in_turn = [estimates[other % len(estimates)] for other in ahead]
            calibration = plan.calibration(*calibration_photos(in_turn, plan.protocol.graph.person))
        records[place] = records[place].under(calibration)
        parts.append(plan.predictions(own, calibration, records[place].fold))
    predictions = Predictions.pooled(scored) if (scored := [part for part in parts if part is not None]) else None

    run = plan.description()
    for key in ("dtype", "accumulate"):  # The folds may have been trained with other values than this job has.
        values = {fold_run[key] for fold_run in runs}
        run[key] = values.pop() if len(values) == 1 else "mixed"
    pooled = results.compose(run, predictions, records, len(plan.protocol), plan.notes())
    split_file.write(workdir, [plan.dataset], plan.protocol.tested(plan.known))
    results.write(workdir, pooled, predictions, plan.dataset, faces=plan.config.runtime.report_faces)
    return pooled


def calibration_photos(folds: Sequence[Estimates], people: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows and spreads that calibrate the first fold: its own, then those of the next folds.

    No person counts twice, and no person in the first fold's test set is used.
    """
    own, *others = folds
    rows, spread = own.calibration_rows, own.calibration_spread
    for other in others:
        if len(np.unique(people[rows])) >= _ENOUGH_PEOPLE:
            break
        new = ~np.isin(people[other.calibration_rows], people[np.concatenate([rows, own.test_rows])])
        rows = np.concatenate([rows, other.calibration_rows[new]])
        spread = np.hstack([spread, other.calibration_spread[:, new]])
    return rows, spread
