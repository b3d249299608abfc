"""One run from start to finish: train, calibrate on validation data, score the test set once, and save."""

import logging
from typing import Any

import numpy as np
from etils import epath

from faceage_jax import files, wording
from faceage_jax.evaluation import results
from faceage_jax.evaluation.metrics import score
from faceage_jax.evaluation.predictions import Predictions
from faceage_jax.inference import model_folder
from faceage_jax.inference.calibration import Calibration
from faceage_jax.training import hosts, loop, mesh
from faceage_jax.training import workdir as workdirs
from faceage_jax.training.plan import Plan
from faceage_jax.training.step import compiled
from faceage_jax.training.sweep import sweep

log = logging.getLogger(__name__)


def announce(plan: Plan, workdir: epath.Path) -> None:
    config, dataset = plan.config, plan.dataset
    synthetic = " (synthetic)" if dataset.description.synthetic else ""
    log.info("Model: %s, %s; weights start from: %s", plan.architecture, plan.architecture.scale, plan.origin.label)
    log.info(
        "Data: %s%s, %s, protocol %s",
        dataset.name,
        synthetic,
        wording.count_of(len(dataset.rows), "image"),
        plan.protocol.name,
    )
    log.info(
        "Recipe: %s, %s, batch %d, seed %d",
        config.recipe,
        wording.count_of(config.epochs, "epoch"),
        config.batch,
        config.seed,
    )
    log.info("Devices: %s, %s", mesh.describe(), plan.steps.compute.dtype)
    log.info("Workdir: %s", workdir)
    for note in plan.notes():
        log.warning("%s", note)


def train(plan: Plan, workdir: epath.Path, *, report: bool = True) -> dict[str, Any] | None:
    """The run's metrics, or None if another live process holds the workdir."""
    split = plan.split
    resolved = plan.config.to_dict() | {"fold": plan.fold, "protocol": plan.protocol.name}
    workdirs.claim(workdir, plan.identity(), resolved)
    with workdirs.exclusive(workdir) as free:
        if not free:
            return None
        if metrics := hosts.on_lead(lambda: _finished(plan, workdir)):
            log.info("%s is finished already.", workdir)
            return metrics
        log.info(
            "Fold %d: %d images to train on, %d to validate on, %d to test on",
            *(plan.fold, len(split.train), len(split.val), len(split.test)),
        )
        return _conclude(plan, loop.fit(plan, workdir), workdir, report)


def _finished(plan: Plan, workdir: epath.Path) -> dict[str, Any] | None:
    if not (workdir / results.METRICS).exists():
        return None
    metrics = files.read_json(workdir / results.METRICS)
    return None if metrics["test_withheld"] and plan.config.runtime.score_test else metrics


def _conclude(plan: Plan, fitted: loop.Fitted, workdir: epath.Path, report: bool) -> dict[str, Any]:
    dataset, split, scale = plan.dataset, plan.split, plan.architecture.scale
    weights, estimate = mesh.replicate(fitted.weights), compiled(plan.steps).estimate
    known = plan.known

    validation = sweep(estimate, weights, plan.pipeline, split.val)
    new = ~known[split.val]  # Errors on people whom the source model knows would narrow the intervals.
    calibration = Calibration.fit(
        validation.age[new],
        validation.probabilities[new],
        dataset.ages[split.val[new]],
        dataset.count_people(split.val[new]),
        scale,
    )
    on_validation = score(Predictions.of(dataset, split.val, validation, calibration, scale, plan.fold))

    withheld = not plan.config.runtime.score_test
    scored = split.test[:0] if withheld else split.test[~known[split.test]]
    predictions = None
    if len(scored):
        test = sweep(estimate, weights, plan.pipeline, scored)
        predictions = Predictions.of(dataset, scored, test, calibration, scale, plan.fold)

    fold = results.FoldRecord(
        fold=plan.fold,
        train=len(split.train),
        val=len(split.val),
        copies_dropped=split.copies_dropped,
        overlap_dropped=split.overlap_dropped,
        leaked_share=split.leaked_share,
        seen_photos=int(known[split.test].sum()),
        seen_people=dataset.count_people(split.test[known[split.test]]),
        calibration_people=calibration.people,
        constant_guess=float(np.median(dataset.ages[split.train])),
        best_epoch=int(fitted.progress.best["epoch"]),
        history=fitted.progress.history,
    )
    metrics = results.compose(plan.description(), predictions, [fold], len(plan.protocol), plan.notes()) | {
        "validation": {key: on_validation[key] for key in ("count", "people", "mae", "exact") if key in on_validation},
        "test_withheld": withheld,
        "resumed_from_step": fitted.resumed_from_step,
        "speed": fitted.speed,
    }

    def save() -> None:
        seen = plan.origin.seen.plus(dataset, np.concatenate([split.train, split.val]))
        model_folder.save(
            workdir / "model",
            plan.architecture,
            fitted.weights,
            plan.pipeline.alignment,
            calibration,
            seen.to_json(),
            metrics,
        )
        results.write(workdir, metrics, predictions, dataset, report=report, faces=plan.config.runtime.report_faces)

    hosts.on_lead(save)
    return metrics
