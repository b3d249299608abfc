"""Turns a fold's trained weights into results. It calibrates on validation data, scores the test set, and saves."""

import dataclasses
import logging
from typing import Any

import numpy as np
from etils import epath

from faceage_jax import distribution
from faceage_jax.data.leakage.graph import person_folds
from faceage_jax.data.protocols import Indices, Split
from faceage_jax.distributed import hosts
from faceage_jax.distribution import ModelOutput
from faceage_jax.experiments.running import ood_check
from faceage_jax.experiments.setup.identity import fingerprint, without_seed
from faceage_jax.experiments.setup.plan import Plan
from faceage_jax.inference.batched import predict_rows
from faceage_jax.io import files
from faceage_jax.models.weights import Arrays
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.metrics import score
from faceage_jax.scoring.predictions import Predictions
from faceage_jax.stored import estimates_file, model_folder, results
from faceage_jax.stored.estimates_file import Estimates
from faceage_jax.training import loop
from faceage_jax.training.selection import CrossSelected

_CROSS_FIT = "cross_fit"  # The folder for the checkpoints of the cross-fitted models.
_VALIDATION_SCORES = ("count", "people", "mae", "exact", "inside", "cs5", "one_off")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class FoldResults:
    """Writes the results of one fold into its workdir. Every host calls each method."""

    plan: Plan
    fold: int
    split: Split
    workdir: epath.Path
    report: bool = False  # Whether to write report.html.

    def write(self, fitted: loop.Fitted) -> dict[str, Any]:
        """Saves the trained model and its results, and returns the metrics."""
        plan, dataset = self.plan, self.plan.dataset
        arrays = (plan.start.arrays if plan.frozen else {}) | fitted.weights.merged()
        estimates, val, validation = self._estimate(arrays, fitted.selected)
        calibration = plan.calibration(estimates.calibration_rows, estimates.calibration_spread)
        predictions = plan.predictions(estimates, calibration, self.fold)
        run = plan.description() | {"settings": fingerprint(without_seed(plan.identity(self.fold)))}
        metrics = self._compose(run, predictions, self._record(fitted.progress).under(calibration))
        if len(val):
            table = Predictions.of(dataset, val, validation.estimate, Calibration(), plan.architecture.scale, self.fold)
            scores = {key: value for key, value in score(table).items() if key in _VALIDATION_SCORES}
            metrics["validation"] = scores | {"fingerprint": table.fingerprint}
            hosts.on_lead(lambda: table.write(self.workdir / results.VALIDATION))
        metrics |= {"resumed_from_step": fitted.resumed_from_step, "speed": fitted.speed}

        def save() -> dict[str, Any]:
            model = model_folder.SavedModel(
                architecture=plan.architecture,
                arrays=arrays,
                alignment=plan.pipeline.alignment,
                calibration=calibration,
                groups=dataset.description.groups,
                base=plan.start.base,
                ood=ood_check.record(dataset, val, validation.embedding, plan.protocol.graph.person),
            )
            model_folder.save(self.workdir / "model", model, plan.sets.added_to(plan.seen, self.split), metrics)
            estimates_file.write(self.workdir, estimates)
            stored = self._save(metrics, predictions)
            (self.workdir / _CROSS_FIT).rmtree(missing_ok=True)
            return stored

        return hosts.on_lead(save)

    def add_test_score(self, old: dict[str, Any]) -> dict[str, Any]:
        """Scores a run that finished without a test score. It uses the saved model, and leaves it unchanged."""
        plan, test, model = self.plan, self.split["test"], hosts.together(lambda: model_folder.load(self.workdir))
        estimate, predictions = plan.predict(model.arrays, test).estimate, None
        if len(test):
            predictions = Predictions.of(plan.dataset, test, estimate, model.calibration, model.scale, self.fold)
        with files.parsing(self.workdir / results.METRICS):
            stored_run, record = old["run"], results.FoldRecord(**old["folds"][0])
        metrics = old | self._compose(plan.description() | stored_run, predictions, record.under(model.calibration))

        def save() -> dict[str, Any]:
            if stored := estimates_file.read(self.workdir):
                estimates_file.write(self.workdir, Estimates(test, *estimate, *stored[3:]))
            return self._save(metrics, predictions)

        return hosts.on_lead(save)

    def rebuild_estimates(self) -> None:
        """Writes a finished fold's estimates file again, from its saved model."""
        model = hosts.together(lambda: model_folder.load(self.workdir))
        estimates, *_ = self._estimate(model.arrays, CrossSelected.empty(len(self.split["val"])))
        hosts.on_lead(lambda: estimates_file.write(self.workdir, estimates))

    def why_uncalibrated(self) -> list[str]:
        """Returns a note if the fold has no photos to calibrate on, unless the user chose that."""
        plan = self.plan
        if not plan.dataset.is_labelled:
            return ["No photo has an age to validate on. For calibrated intervals, run `faceage calibrate`."]
        if len(self._calibration_rows()) or not plan.known.trained.any() or plan.config.validation_share == 0:
            return []
        return [
            f"The model in init{' or teacher' * bool(plan.teacher)} trained on everyone who could have validated. For "
            "calibrated intervals, add photos of new people, or give that model's own run a validation_share."
        ]

    def _calibration_rows(self) -> Indices:
        """Returns the validation rows or, for cross-fitting, the training rows that no source model trained on."""
        if self.plan.cross_fits:
            return np.intersect1d(self.split["train"], np.flatnonzero(~self.plan.known.trained))
        return self.split["val"]

    def _estimate(self, arrays: Arrays, selected: CrossSelected) -> tuple[Estimates, Indices, ModelOutput]:
        """Returns the content of the estimates file, and the validation rows with their estimates."""
        plan, val, scale = self.plan, self._calibration_rows(), self.plan.architecture.scale
        if plan.cross_fits:
            val, validation = self._cross_fit(val)
            spread = distribution.spread(validation.estimate, scale)
            if plan.architecture.train_blocks != 0:  # Each cross-fitted model has features of its own.
                validation = validation._replace(embedding=plan.predict(arrays, val).embedding)
        else:
            validation = plan.predict(arrays, val)
            spread = selected.or_else(distribution.spread(validation.estimate, scale))
        test = self.split["test"] if plan.config.runtime.score_test else self.split["test"][:0]
        tested, new = plan.predict(arrays, test).estimate, ~plan.known.trained[val]
        return Estimates(test, *tested, val[new], np.array(spread)[:, new]), val, validation

    def _cross_fit(self, rows: Indices) -> tuple[Indices, ModelOutput]:
        """Estimates each fold of the people in `rows` with a model that is trained without them."""
        plan = self.plan
        part = person_folds(plan.protocol.graph.person[rows], plan.config.cross_fit)
        held_out = [rows[part == number] for number in range(plan.config.cross_fit)]
        held_out = [own for own in held_out if 0 < len(own) < len(self.split["train"])]
        outputs = [predict_rows(plan.architecture, {}, plan.pipeline, rows[:0])]
        for number, own in enumerate(held_out):
            log.info("Cross-fitting model %d of %d, which leaves out %d images.", number + 1, len(held_out), len(own))
            job = plan.job(plan.sets.without(self.split, own))
            fitted = loop.fit(job, self.workdir / _CROSS_FIT / str(number), None)
            outputs.append(plan.predict(fitted.weights.merged(), own))
        return np.concatenate([rows[:0], *held_out]), ModelOutput.joined(outputs)

    def _record(self, progress: loop.Progress) -> results.FoldRecord:
        (dataset, own), *_ = self.plan.sets.each(self.split)
        return results.FoldRecord.of(
            self.fold,
            dataset,
            own,
            also=self.plan.sets.counts(self.split),
            leaked_share=self.plan.protocol.leaked_share(own),
            constant_guess=float(np.median(dataset.labels[own["train"]].mean(1))) if dataset.is_labelled else None,
            best_epoch=int(progress.best["epoch"]),
            history=progress.history,
        )

    def _compose(self, run: dict, predictions: Predictions | None, record: results.FoldRecord) -> dict[str, Any]:
        plan, notes = self.plan, self.plan.notes() + self.why_uncalibrated()
        metrics = results.compose(run, predictions, [record], len(plan.protocol), notes)
        return metrics | {"test_withheld": not plan.config.runtime.score_test}

    def _save(self, metrics: dict[str, Any], predictions: Predictions | None) -> dict[str, Any]:
        faces = self.plan.config.runtime.report_faces
        results.write(self.workdir, metrics, predictions, self.plan.dataset, report=self.report, faces=faces)
        return results.read(self.workdir)
