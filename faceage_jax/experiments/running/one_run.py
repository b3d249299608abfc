"""Runs one fold in its workdir. It starts or resumes the training, unless the fold is finished already."""

import logging
from typing import Any

from etils import epath

from faceage_jax import wording
from faceage_jax.data.protocols import Split
from faceage_jax.distributed import hosts
from faceage_jax.errors import UserError
from faceage_jax.experiments.running.fold_results import FoldResults
from faceage_jax.experiments.setup import dry_run
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.experiments.setup.machine import Machine
from faceage_jax.experiments.setup.plan import Plan
from faceage_jax.io import files
from faceage_jax.stored import model_info, results, split_file
from faceage_jax.training import checkpoints, loop
from faceage_jax.training.monitor import Callback, send_scores

log = logging.getLogger(__name__)


class InUse(UserError):
    """Another process is training in the workdir."""


def train(plan: Plan, workdir: epath.Path, callback: Callback | None) -> dict[str, Any]:
    announce(plan, workdir)
    dry_run.warn_of_days(plan, {plan.config.fold: workdir})
    if metrics := run_fold(plan, plan.config.fold, workdir, callback or plan.callback, report=True):
        return metrics
    raise InUse(f"Another run is live in {workdir}. Wait for it, stop it, or choose another --workdir.")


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
    log.info("Devices: %s, %s", Machine.here(), plan.steps.compute.name)
    log.info("Workdir: %s", workdir)
    for note in plan.notes():
        log.warning("%s", note)


def run_fold(
    plan: Plan, fold: int, workdir: epath.Path, callback: Callback | None, report: bool
) -> dict[str, Any] | None:
    """Trains and scores one fold. Returns its metrics, or None if another process is using the workdir."""

    def record() -> dict[str, Any]:
        config = plan.stored_config() | {"fold": fold, "protocol": plan.protocol.name}
        return {"config": config, "split": split_file.fingerprint(plan.split(fold))}

    def sent(metrics: dict[str, Any]) -> dict[str, Any]:
        send_scores(callback, metrics, **{name: metrics.get(name, {}) for name in ("validation", "test", "speed")})
        return metrics

    workdirs.claim(workdir, plan.identity(fold), record)
    with workdirs.exclusive(workdir) as free:
        if not free:
            return None
        if metrics := hosts.on_lead(lambda: _finished(workdir)):
            with files.parsing(workdir / results.METRICS):
                withheld = metrics["test_withheld"]
            if withheld and plan.config.runtime.score_test:
                outcome = FoldResults(plan, fold, own_split(plan, fold, workdir), workdir, report)
                return sent(outcome.add_test_score(metrics))
            log.info("%s is finished already.", workdir)
            return metrics
        split = own_split(plan, fold, workdir)
        counts = (len(split[part]) for part in ("train", "val", "test"))
        log.info("Fold %d: %d images to train on, %d to validate on, %d to test on", fold, *counts)
        outcome = FoldResults(plan, fold, split, workdir, report)
        for note in outcome.why_uncalibrated():
            log.warning("%s", note)
        return sent(outcome.write(loop.fit(plan.job(split), workdir, callback)))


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


def own_split(plan: Plan, fold: int, workdir: epath.Path) -> Split:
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
