"""Cross-validation. Each fold has its own workdir, and the pooled results go in the folder above."""

import logging
import re
from collections.abc import Iterable
from typing import Any

from etils import epath

from faceage_jax.distributed import hosts, interrupts
from faceage_jax.errors import Preempted, UserError
from faceage_jax.experiments.running import one_run, pooling
from faceage_jax.experiments.setup import step_cost
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.experiments.setup.plan import Plan
from faceage_jax.io import files
from faceage_jax.stored import estimates_file, results
from faceage_jax.training.monitor import Callback, labelled

log = logging.getLogger(__name__)


def evaluate(
    plan: Plan, chosen: str | Iterable[int] | None, workdir: epath.Path, callback: Callback | None
) -> tuple[epath.Path, dict[str, Any]]:
    """Runs the chosen folds, then pools every finished fold in the workdir, whichever job ran it."""
    if plan.protocol.name == "all" or not plan.config.runtime.score_test:
        raise UserError("With protocol=all or runtime.score_test off there is no test score to pool. Use `train`.")
    folds, identity = _parse_folds(chosen, plan), plan.identity("every")
    one_run.announce(plan, workdir)
    step_cost.warn_of_days(plan, {fold: pooling.fold_dir(workdir, fold) for fold in folds})
    workdirs.claim(workdir, identity, lambda: {"config": plan.config.to_dict()})
    for fold in folds:
        if any(hosts.gather(interrupts.is_terminated())):
            raise Preempted(f"Stopped by SIGTERM before fold {fold}. Run the same command to continue.")
        folder = pooling.fold_dir(workdir, fold)
        if one_run.run_fold(plan, fold, folder, labelled(callback, fold=fold), report=False) is None:
            log.info("Fold %d is being run by another job.", fold)
    for fold in hosts.on_lead(lambda: _without_estimates(plan, workdir)):
        log.info("Fold %d has a missing or damaged %s. Rebuilding it from the saved model.", fold, estimates_file.NAME)
        one_run.estimate_again(plan, fold, pooling.fold_dir(workdir, fold))
    return workdir, hosts.on_lead(lambda: _pool(plan, workdir))


def _parse_folds(chosen: str | Iterable[int] | None, plan: Plan) -> list[int]:
    """Parses a choice such as `0,3` or `10-19`. None means every fold."""
    if chosen is None:
        return list(range(len(plan.protocol)))
    text = ",".join(map(str, chosen)) if isinstance(chosen, Iterable) and not isinstance(chosen, str) else str(chosen)
    folds: list[int] = []
    for item in text.split(","):
        span = re.fullmatch(r"\s*([0-9]+)(?:-([0-9]+))?\s*", item)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise UserError(f"--folds is {text!r}. List folds from 0 to {len(plan.protocol) - 1}, as in 0,3 or 0-4.")
        plan.protocol.check_fold(last := int(span[2] or span[1]))
        folds += range(int(span[1]), last + 1)
    return list(dict.fromkeys(folds))


def _finished_folds(plan: Plan, workdir: epath.Path) -> list[int]:
    return [fold for fold in range(len(plan.protocol)) if (pooling.fold_dir(workdir, fold) / results.METRICS).exists()]


def _without_estimates(plan: Plan, workdir: epath.Path) -> list[int]:
    folds = _finished_folds(plan, workdir)
    for fold in folds:
        workdirs.check_same_run(pooling.fold_dir(workdir, fold), plan.identity(fold))
    return [fold for fold in folds if estimates_file.read(pooling.fold_dir(workdir, fold)) is None]


def _pool(plan: Plan, workdir: epath.Path) -> dict[str, Any]:
    # The last job to write must have seen every finished fold. On a disk, the lock ensures that.
    # A bucket has no locks, so a job writes again if another fold has finished in the meantime.
    with files.locked(workdir / ".pool.lock"):
        while True:
            finished = _finished_folds(plan, workdir)
            pooling.write_pooled(plan, workdir, finished)
            if not files.is_bucket(workdir) or _finished_folds(plan, workdir) == finished:
                return results.read(workdir)
