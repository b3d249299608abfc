"""One run from start to finish: train, calibrate on validation data, score the test set once, and save."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from etils import epath

from faceage_jax import distribution, wording
from faceage_jax.data.protocols import Indices, Split
from faceage_jax.distributed import hosts, mesh
from faceage_jax.distribution import ModelOutput
from faceage_jax.errors import UserError
from faceage_jax.experiments.running import cross_fit, ood_check
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.experiments.setup.identity import but_for_the_seed, fingerprint
from faceage_jax.experiments.setup.plan import Plan
from faceage_jax.inference.batched import predict_rows
from faceage_jax.io import files
from faceage_jax.models.weights import Arrays, frozen_names
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.metrics import score
from faceage_jax.scoring.predictions import Predictions
from faceage_jax.stored import estimates_file, model_folder, model_info, results, split_file
from faceage_jax.stored.estimates_file import Estimates
from faceage_jax.training import checkpoints, loop
from faceage_jax.training.monitor import Callback
from faceage_jax.training.selection import CrossSelected

log = logging.getLogger(__name__)


def train(plan: Plan, named: workdirs.Named, callback: Callback | None) -> tuple[epath.Path, dict[str, Any]]:
    workdir = workdirs.choose(named, plan.config.name, plan.dataset.name, plan.identity(plan.config.fold))
    announce(plan, workdir)
    metrics = run_fold(plan, plan.config.fold, workdir, callback, report=True)
    if metrics is None:
        raise UserError(f"Another run is live in {workdir}. Wait for it, stop it, or choose another --workdir.")
    return workdir, metrics


def announce(plan: Plan, workdir: epath.Path) -> None:
    config, dataset = plan.config, plan.dataset
    data = dataset.name + " (synthetic)" * dataset.description.synthetic
    epochs = wording.count_of(config.epochs, "epoch")
    log.info("Model: %s, %s; weights start from: %s", plan.architecture, plan.architecture.scale, plan.start.label)
    log.info("Data: %s, %s, protocol %s", data, wording.count_of(len(dataset.rows), "image"), plan.protocol.name)
    for other in plan.sets.also:
        log.info("Also: %s, %s", other.name, wording.count_of(len(other.rows), "image"))
    if plan.teacher:
        log.info("Teacher: %s", plan.teacher.label)
    log.info("Recipe: %s, %s, batch %d, seed %d", config.recipe, epochs, config.batch, config.seed)
    log.info("Devices: %s, %s", mesh.describe(), plan.steps.compute.name)
    log.info("Workdir: %s", workdir)
    for note in plan.notes():
        log.warning("%s", note)


def run_fold(
    plan: Plan, fold: int, workdir: epath.Path, callback: Callback | None, report: bool
) -> dict[str, Any] | None:
    """Trains and scores one fold. Returns its metrics, or None if another process is using the workdir."""

    def record() -> dict[str, Any]:
        config = plan.config.to_dict() | {"fold": fold, "protocol": plan.protocol.name}
        return {"config": config, "split": split_file.fingerprint(plan.split(fold))}

    workdirs.claim(workdir, plan.identity(fold), record)
    with workdirs.exclusive(workdir) as free:
        if not free:
            return None
        if metrics := hosts.on_lead(lambda: _finished(workdir)):
            with files.parsing(workdir / results.METRICS):
                withheld = metrics["test_withheld"]
            if withheld and plan.config.runtime.score_test:
                return _score_finished(plan, fold, workdir, metrics, report)
            log.info("%s is finished already.", workdir)
            return metrics
        split = _own_split(plan, fold, workdir)
        counts = (len(split[part]) for part in ("train", "val", "test"))
        log.info("Fold %d: %d images to train on, %d to validate on, %d to test on", fold, *counts)
        for note in _why_uncalibrated(plan, split):
            log.warning("%s", note)
        _fill_features(plan, split)
        return _conclude(plan, fold, split, loop.fit(plan.job(split), workdir, callback), workdir, report)


def estimate_again(plan: Plan, fold: int, workdir: epath.Path) -> None:
    """Rebuilds a finished fold's estimates file from its saved model."""
    split, model = _own_split(plan, fold, workdir), hosts.together(lambda: model_folder.load(workdir))
    _fill_features(plan, split)
    estimates, *_ = _estimates(plan, split, model.arrays, CrossSelected.empty(len(split["val"])), workdir)
    hosts.on_lead(lambda: estimates_file.write(workdir, estimates))


def _finished(workdir: epath.Path) -> dict[str, Any] | None:
    """Returns the metrics of a finished run, and refuses to train over a model that cannot be resumed."""
    if (workdir / results.METRICS).exists():
        return results.read(workdir)
    if (workdir / "model" / model_info.RECORD).exists() and not checkpoints.saved_in(workdir / "checkpoints"):
        raise UserError(
            f"{workdir} holds a model, but neither metrics.json nor a checkpoint, so training would start again and "
            f"replace it. Score it with `faceage evaluate --model={workdir}`, or choose another --workdir."
        )
    return None


def _score_finished(plan: Plan, fold: int, workdir: epath.Path, old: dict[str, Any], report: bool) -> dict[str, Any]:
    """Adds the test score to a run that finished without one. It uses the saved model, and leaves it unchanged."""
    split, model = _own_split(plan, fold, workdir), hosts.together(lambda: model_folder.load(workdir))
    if plan.frozen:
        plan.frozen.fill(split["test"])
    test = _predictor(plan, model.arrays)(split["test"]).estimate
    predictions = None
    if len(split["test"]):
        predictions = Predictions.of(plan.dataset, split["test"], test, model.calibration, model.scale, fold)
    with files.parsing(workdir / results.METRICS):
        run, record = plan.description() | old["run"], results.FoldRecord(**old["folds"][0])
    new = results.compose(run, predictions, [record.under(model.calibration)], len(plan.protocol), _notes(plan, split))
    metrics = old | new | {"test_withheld": False}

    def save() -> None:
        if stored := estimates_file.read(workdir):
            estimates_file.write(workdir, Estimates(split["test"], *test, *stored[3:]))
        results.write(
            workdir, metrics, predictions, plan.dataset, report=report, faces=plan.config.runtime.report_faces
        )

    hosts.on_lead(save)
    return hosts.on_lead(lambda: results.read(workdir))


def _own_split(plan: Plan, fold: int, workdir: epath.Path) -> Split:
    """Returns the split that the run started with, even if this release would split the data differently."""

    def find() -> Split:
        wanted = workdirs.read_record(workdir).get("split")
        if split_file.fingerprint(split := split_file.read(workdir)) == wanted:
            return split
        if wanted not in (None, split_file.fingerprint(split := plan.split(fold))):
            raise UserError(f"{workdir / split_file.NAME} is missing or changed. Restore it from a copy.")
        if hosts.is_lead() and not (workdir / split_file.NAME).exists():
            split_file.write(workdir, list(plan.sets), split)
        return split

    return hosts.together(find)


def _why_uncalibrated(plan: Plan, split: Split) -> list[str]:
    if not plan.dataset.is_labelled:
        return ["No photo has an age to validate on. For calibrated intervals, run `faceage calibrate`."]
    new = np.intersect1d(split["train"], np.flatnonzero(~plan.known.trained)) if plan.cross_fits else split["val"]
    if len(new) or not plan.known.trained.any() or plan.config.validation_share == 0:
        return []
    return [
        f"The model in init{' or teacher' * bool(plan.teacher)} trained on everyone who could have validated. For "
        "calibrated intervals, add photos of new people, or give that model's own run a validation_share."
    ]


def _notes(plan: Plan, split: Split) -> list[str]:
    return plan.notes() + _why_uncalibrated(plan, split)


def _fill_features(plan: Plan, split: Split) -> None:
    if plan.frozen:
        plan.frozen.fill(split["train"], plan.pipeline.views)
        plan.frozen.fill(np.concatenate([split["val"], _scored(plan, split)]))


def _scored(plan: Plan, split: Split) -> Indices:
    return split["test"] if plan.config.runtime.score_test else split["test"][:0]


def _predictor(plan: Plan, arrays: Arrays) -> Callable[[Indices], ModelOutput]:
    trained = mesh.replicate({name: arrays[name] for name in arrays.keys() - frozen_names(plan.architecture)})
    return functools.partial(predict_rows, plan.architecture, trained, plan.pipeline)


def _estimates(
    plan: Plan, split: Split, arrays: Arrays, selected: CrossSelected, workdir: epath.Path
) -> tuple[Estimates, Indices, ModelOutput]:
    """Returns the content of the estimates file, and the validation rows with their estimates."""
    architecture, test, predict = plan.architecture, _scored(plan, split), _predictor(plan, arrays)
    val, validation = (
        cross_fit.held_out(plan, split, workdir) if plan.cross_fits else (split["val"], predict(split["val"]))
    )
    spread = distribution.spread(validation.estimate, architecture.scale)
    if plan.cross_fits and architecture.train_blocks != 0:  # Each part's model has features of its own.
        validation = validation._replace(embedding=predict(val).embedding)
    new, spreads = ~plan.known.trained[val], np.array(spread if plan.cross_fits else selected.or_else(spread))
    return Estimates(test, *predict(test).estimate, val[new], spreads[:, new]), val, validation


def _conclude(
    plan: Plan, fold: int, split: Split, fitted: loop.Fitted, workdir: epath.Path, report: bool
) -> dict[str, Any]:
    dataset, scale, notes = plan.dataset, plan.architecture.scale, _notes(plan, split)
    estimates, val, validation = _estimates(plan, split, fitted.weights.merged(), fitted.selected, workdir)
    calibration = plan.calibration(estimates.calibration_rows, estimates.calibration_spread)
    predictions = plan.predictions(estimates, calibration, fold)
    (_, own), *_ = plan.sets.each(split)
    record = results.FoldRecord.of(
        fold,
        dataset,
        own,
        also=plan.sets.counts(split),
        leaked_share=plan.protocol.leaked_share(own),
        constant_guess=float(np.median(dataset.labels[own["train"]].mean(1))) if dataset.is_labelled else None,
        best_epoch=int(fitted.progress.best["epoch"]),
        history=fitted.progress.history,
    )
    run = plan.description() | {"settings": fingerprint(but_for_the_seed(plan.identity(fold)))}
    metrics = results.compose(run, predictions, [record.under(calibration)], len(plan.protocol), notes)
    if len(val):
        scores = score(Predictions.of(dataset, val, validation.estimate, Calibration(), scale, fold))
        metrics["validation"] = {
            key: scores[key] for key in ("count", "people", "mae", "exact", "inside") if key in scores
        }
    metrics |= {
        "test_withheld": not plan.config.runtime.score_test,
        "resumed_from_step": fitted.resumed_from_step,
        "speed": fitted.speed,
    }

    def save() -> None:
        arrays = (plan.start.arrays if plan.frozen else {}) | fitted.weights.merged()
        model = model_folder.SavedModel(
            architecture=plan.architecture,
            arrays=arrays,
            alignment=plan.pipeline.alignment,
            calibration=calibration,
            groups=dataset.description.groups,
            base=plan.start.base,
            ood=ood_check.record(dataset, val, validation.embedding, plan.protocol.graph.person),
        )
        model_folder.save(workdir / "model", model, plan.sets.added_to(plan.seen, split), metrics)
        estimates_file.write(workdir, estimates)
        results.write(workdir, metrics, predictions, dataset, report=report, faces=plan.config.runtime.report_faces)
        (workdir / cross_fit.FOLDER).rmtree(missing_ok=True)

    hosts.on_lead(save)
    return hosts.on_lead(lambda: results.read(workdir))
