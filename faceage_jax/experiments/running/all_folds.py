"""Runs a cross-validation. Each fold has its own workdir, and the pooled results go in the folder above.

A fold with few validation people also calibrates its pooled intervals on those of other folds.
"""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from etils import epath

from faceage_jax.distributed import hosts, interrupts
from faceage_jax.errors import Preempted, UserError
from faceage_jax.experiments.running import one_run
from faceage_jax.experiments.running.fold_results import FoldResults
from faceage_jax.experiments.setup import dry_run
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.experiments.setup.load_config import numbers_in
from faceage_jax.experiments.setup.plan import Plan
from faceage_jax.io import files
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.predictions import Predictions
from faceage_jax.stored import estimates_file, results, split_file
from faceage_jax.stored.estimates_file import Estimates
from faceage_jax.training.monitor import Callback, labelled, send_scores

_ENOUGH_PEOPLE = 100
_MOST_FOLDS_DRAWN_ON = 40

log = logging.getLogger(__name__)


def evaluate(
    plan: Plan, chosen: str | Iterable[int] | None, workdir: epath.Path, callback: Callback | None
) -> dict[str, Any]:
    """Runs the chosen folds, then pools every finished fold in the workdir, whichever job ran it."""
    if plan.protocol.name == "all" or not plan.config.runtime.score_test:
        raise UserError("With protocol=all or runtime.score_test off there is no test score to pool. Use `train`.")
    folds = {fold: fold_dir(workdir, fold) for fold in numbers_in(chosen, len(plan.protocol), "fold")}
    one_run.announce(plan, workdir)
    dry_run.warn_of_days(plan, folds)
    workdirs.claim(workdir, plan.identity("every"), lambda: {"config": plan.stored_config()})
    callback = callback or plan.callback
    for fold, folder in folds.items():
        if any(hosts.gather(interrupts.terminated.is_set())):
            raise Preempted(f"Stopped by SIGTERM before fold {fold}. Run the same command to continue.")
        if one_run.run_fold(plan, fold, folder, labelled(callback, fold=fold), report=False) is None:
            log.info("Fold %d is being run by another job.", fold)
    damaged = hosts.on_lead(lambda: [fold for fold, own in _finished_folds(plan, workdir).items() if not own])
    for fold in damaged:
        log.info("Fold %d has a missing or damaged %s. Rebuilding it from the saved model.", fold, estimates_file.NAME)
        folder = fold_dir(workdir, fold)
        FoldResults(plan, fold, one_run.own_split(plan, fold, folder), folder).rebuild_estimates()
    pooled = hosts.on_lead(lambda: _pool(plan, workdir))
    send_scores(callback, pooled, pooled=pooled.get("test", {}) | {"folds": len(pooled["folds"])})
    return pooled


def _finished_folds(plan: Plan, workdir: epath.Path) -> dict[int, Estimates | None]:
    """Reads the estimates of each finished fold, after checking that it belongs to this run."""
    folds = [fold for fold in range(len(plan.protocol)) if (fold_dir(workdir, fold) / results.METRICS).exists()]
    for fold in folds:
        workdirs.check_same_run(fold_dir(workdir, fold), plan.identity(fold))
    return {fold: estimates_file.read(fold_dir(workdir, fold)) for fold in folds}


def _pool(plan: Plan, workdir: epath.Path) -> dict[str, Any]:
    # The last job to write must have seen every finished fold. On a disk, the lock ensures that.
    # A bucket has no locks, so a job writes again if another fold has finished in the meantime.
    with files.locked(workdir / ".pool.lock"):
        while True:
            finished = _finished_folds(plan, workdir)
            _write_pooled(plan, workdir, finished)
            if not files.is_bucket(workdir) or _finished_folds(plan, workdir).keys() == finished.keys():
                return results.read(workdir)


def fold_dir(workdir: epath.Path, fold: int) -> epath.Path:
    return workdir / f"fold_{fold:02d}"


def _write_pooled(plan: Plan, workdir: epath.Path, finished: dict[int, Estimates | None]) -> None:
    runs, records, estimates = [], [], []
    for fold, stored in finished.items():
        metrics = results.read(folder := fold_dir(workdir, fold))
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
