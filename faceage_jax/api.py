"""Training, evaluating and calibrating from Python. The commands of the same names are shells over these."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from etils import epath

from faceage_jax.data.dataset import data_root
from faceage_jax.errors import UserError
from faceage_jax.experiments.comparing.compare import DifferentTestSets, compare
from faceage_jax.experiments.running import all_folds, one_run, recalibrate, score_model
from faceage_jax.experiments.setup import dry_run, resolve, seeds, step_cost
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.experiments.setup.machine import Machine
from faceage_jax.io import files
from faceage_jax.runtime import xla
from faceage_jax.runtime.library_call import library_call
from faceage_jax.training.monitor import Callback, labelled

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Run:
    workdir: Path | epath.Path  # The second in a bucket.
    metrics: dict[str, Any] = dataclasses.field(repr=False)  # What metrics.json holds.
    # For `seed=0-2`, each seed's run. `metrics` is then what `compare` makes of them, if they have test scores.
    seeds: tuple["Run", ...] = ()


def train(
    config: PathLike,
    *,
    workdir: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    data_dir: PathLike | None = None,
    callback: Callback | None = None,
) -> Run:
    """Trains one model and scores it, or resumes doing so.

    `config` is as for the command, such as "abc_swin:dataset=mine". `overrides` sets any field by its dotted name.
    `callback(step, scalars)` gets what TensorBoard gets.
    """
    if several := seeds.asked_for(config, overrides):
        return _each_seed(functools.partial(train, config, data_dir=data_dir), several, workdir, overrides, callback)
    with library_call(), resolve.planned(config, overrides, workdir, data_root(data_dir)) as (plan, folder):
        step_cost.warn_of_days(plan, {plan.config.fold: folder})
        return _run(*one_run.train(plan, folder, callback))


def evaluate(
    config: PathLike | None = None,
    *,
    workdir: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    data_dir: PathLike | None = None,
    callback: Callback | None = None,
    folds: str | Iterable[int] | None = None,
    model: PathLike | None = None,
    dataset: str | None = None,
    unrelated_ids: bool = False,
) -> Run:
    """Trains and pools the `folds` of a `config` (all by default), or scores a `model` (`builtin`) on a `dataset`."""
    if model is None and (config or not dataset):
        if config is None or dataset or unrelated_ids:
            raise UserError(
                "Give a config, or a data set to score a model on. A config names its own data set, as in "
                "abc_swin:dataset=NAME, and has its own field unrelated_ids."
            )
        if several := seeds.asked_for(config, overrides):
            folds = folds if folds is None or isinstance(folds, str | int) else list(folds)  # It may be an iterator.
            one = functools.partial(evaluate, config, data_dir=data_dir, folds=folds)
            return _each_seed(one, several, workdir, overrides, callback)
        with library_call(), resolve.planned(config, overrides, workdir, data_root(data_dir), True) as (plan, folder):
            return _run(*all_folds.evaluate(plan, folds, folder, callback))
    if not dataset or config or overrides or folds is not None:
        raise UserError("Scoring a model needs --dataset=NAME, and takes no config and no folds.")
    with library_call(), xla.compilation_cache():
        return _run(*score_model.score(model or "builtin", dataset, data_root(data_dir), workdir, unrelated_ids))


def plan(
    config: PathLike,
    *,
    device: str | None = None,
    devices: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    data_dir: PathLike | None = None,
) -> dict[str, Any]:
    """Says what `train` would need on this machine, or on so many GPUs such as "h100". It trains nothing."""
    if devices is not None and not device:
        raise UserError("--devices needs --device, such as --device=h100. Without both, the plan is for this machine.")
    if several := seeds.asked_for(config, overrides):
        overrides = {**(overrides or {}), "seed": several[0]}
    with library_call():
        machine = Machine.of_gpus(device, 1 if devices is None else devices) if device else Machine.here()
        request = resolve.Request(config, overrides, data_root(data_dir))
        with xla.compilation_cache("" if device else request.config.runtime.compilation_cache):
            return dry_run.summary(request.new_run(machine), machine)


def calibrate(
    model: PathLike, dataset: str, *, out: PathLike, data_dir: PathLike | None = None, unrelated_ids: bool = False
) -> Run:
    """Writes `model` to the new folder `out`, with its bias and intervals fitted to a prepared `dataset`."""
    with library_call(), xla.compilation_cache():
        return _run(*recalibrate.calibrate(model, dataset, data_root(data_dir), workdirs.resolved(out), unrelated_ids))


def _each_seed(
    run: Callable[..., Run],
    several: range,
    workdir: PathLike | None,
    overrides: Mapping[str, Any] | None,
    callback: Callback | None,
) -> Run:
    with library_call():
        runs = tuple(
            run(
                workdir=seeds.folder_for(workdir, seed),
                overrides={**(overrides or {}), "seed": seed},
                callback=labelled(callback, seed=seed),
            )
            for seed in several
        )
    summary = {}
    with contextlib.suppress(DifferentTestSets):  # Jobs that share the folds may leave each seed with other ones.
        summary = compare([own.workdir for own in runs]) if all("test" in own.metrics for own in runs) else {}
    return Run(runs[0].workdir.parent, summary, runs)


def _run(workdir: epath.Path, metrics: dict[str, Any]) -> Run:
    return Run(workdir if files.is_bucket(workdir) else Path(workdir), metrics)
