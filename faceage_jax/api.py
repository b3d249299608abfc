"""Defines the public functions, such as `train` and `evaluate`. The commands of the same names call them."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from etils import epath

from faceage_jax.data.dataset import data_root
from faceage_jax.distributed import hosts
from faceage_jax.errors import UserError
from faceage_jax.experiments import cross_dataset
from faceage_jax.experiments import sweep as sweeps
from faceage_jax.experiments.comparing.compare import DifferentTestSets, compare
from faceage_jax.experiments.running import all_folds, label_audit, one_run, recalibrate, score_model
from faceage_jax.experiments.setup import dry_run, resolve
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.experiments.setup.load_config import numbers_in, seed_range
from faceage_jax.experiments.setup.machine import Machine
from faceage_jax.io import files
from faceage_jax.io.buckets import PathLike
from faceage_jax.runtime import xla
from faceage_jax.runtime.library_call import library_call
from faceage_jax.stored import results
from faceage_jax.training.monitor import Callback, labelled

Overrides = Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Run:
    """The result of `train`, `evaluate` or `calibrate`."""

    workdir: Path | epath.Path  # It is an `epath.Path` in a bucket.
    metrics: dict[str, Any] = dataclasses.field(repr=False)  # The content of metrics.json.
    # For `seed=0-2`, each seed's run. `metrics` is then the result of `compare`, if the runs have scores.
    seeds: tuple["Run", ...] = ()
    # A sweep's finished trials, or the scores of several models or data sets. `metrics` is then their table.
    runs: tuple["Run", ...] = ()


@library_call()
def train(
    config: PathLike,
    *,
    workdir: PathLike | None = None,
    overrides: Overrides = None,
    data_dir: PathLike | None = None,
    callback: Callback | None = None,
    sweep: sweeps.Grid | None = None,
    trials: str | Iterable[int] | None = None,
) -> Run:
    """Trains one model and scores it, or resumes doing so.

    `config` is as for the command, such as "abc_swin:dataset=mine". `overrides` sets any field by its dotted name.
    `callback(step, scalars)` receives the values that are written for TensorBoard, and then the final scores.
    `sweep` maps fields to their values. Each combination is a trial, and the chosen `trials` (all by default) are run.
    """
    if sweep:
        home, grid = sweeps.trials_of(os.fspath(config), overrides, sweep, data_root(data_dir), workdir)
        table = sweeps.run(grid, numbers_in(trials, len(grid), "trial"), callback)
        finished = [folder for number, folder in enumerate(grid) if number not in table["unfinished"]]
        return _run(home, table, [(folder, results.read(folder)) for folder in finished])
    if trials is not None:
        raise UserError("--trials chooses among the runs of a sweep. Add --sweep=FIELD=A,B,C, or leave it out.")

    def one_seed(workdir: PathLike | None, overrides: Overrides, callback: Callback | None) -> Run:
        with resolve.Request(config, overrides, data_root(data_dir)).planned(workdir) as (plan, folder):
            return _run(folder, one_run.train(plan, folder, callback))

    return _each_seed(one_seed, config, workdir, overrides, callback)


@library_call()
def evaluate(
    config: PathLike | None = None,
    *,
    workdir: PathLike | None = None,
    overrides: Overrides = None,
    data_dir: PathLike | None = None,
    callback: Callback | None = None,
    folds: str | Iterable[int] | None = None,
    model: PathLike | Iterable[PathLike] | None = None,
    dataset: str | Iterable[str] | None = None,
    unrelated_ids: bool = False,
) -> Run:
    """Trains and pools the `folds` of a `config` (all by default), or scores a `model` (`builtin`) on a `dataset`.

    With a list or `A+B` for either, or a folder of seeds, it scores each model on each data set, and returns a table.
    """
    if model is not None or (dataset and not config):
        if not dataset or config or overrides or folds is not None:
            raise UserError("Scoring a model needs --dataset=NAME, and takes no config and no folds.")
        model = "builtin" if model is None or model == "" else model
        with xla.compilation_cache():
            return _score(model, dataset, data_root(data_dir), workdir, unrelated_ids)
    if config is None or dataset or unrelated_ids:
        raise UserError(
            "Give a config, or a data set to score a model on. A config names its own data set, as in "
            "abc_swin:dataset=NAME, and has its own field unrelated_ids."
        )
    chosen = list(folds) if isinstance(folds, Iterator) else folds  # Each seed reads it.

    def one_seed(workdir: PathLike | None, overrides: Overrides, callback: Callback | None) -> Run:
        request = resolve.Request(config, overrides, data_root(data_dir))
        with request.planned(workdir, every_fold=True) as (plan, folder):
            return _run(folder, all_folds.evaluate(plan, chosen, folder, callback))

    return _each_seed(one_seed, config, workdir, overrides, callback)


@library_call()
def plan(
    config: PathLike,
    *,
    device: str | None = None,
    devices: int | None = None,
    overrides: Overrides = None,
    data_dir: PathLike | None = None,
) -> dict[str, Any]:
    """Finds what `train` would need on this machine, or on a number of GPUs such as "h100". It trains nothing."""
    if devices is not None and not device:
        raise UserError("--devices needs --device, such as --device=h100. Without both, the plan is for this machine.")
    if seeds := seed_range(os.fspath(config), overrides):
        overrides = {**(overrides or {}), "seed": seeds[0]}
    machine = Machine.of_gpus(device, 1 if devices is None else devices) if device else Machine.here()
    request = resolve.Request(config, overrides, data_root(data_dir))
    with xla.compilation_cache("" if device else request.config.runtime.compilation_cache):
        return dry_run.summary(request.new_run(machine), machine)


@library_call()
def calibrate(
    model: PathLike, dataset: str, *, out: PathLike, data_dir: PathLike | None = None, unrelated_ids: bool = False
) -> Run:
    """Writes `model` to the new folder `out`, with its bias and intervals fitted to a prepared `dataset`."""
    with xla.compilation_cache():
        return _run(*recalibrate.calibrate(model, dataset, data_root(data_dir), workdirs.resolved(out), unrelated_ids))


@library_call()
def audit(
    dataset: str,
    *,
    model: PathLike = "builtin",
    workdir: PathLike | None = None,
    data_dir: PathLike | None = None,
    faces: int = 200,
) -> label_audit.Audit:
    """Ranks the labels of a prepared `dataset`, the most doubtful first. It uses the features of `model`."""
    with xla.compilation_cache():
        return label_audit.audit(dataset, data_root(data_dir), model, workdir, faces)


def _each_seed(
    run: Callable[..., Run], config: PathLike, workdir: PathLike | None, overrides: Overrides, callback: Callback | None
) -> Run:
    """Calls `run` once, or once for each seed of a range."""
    if not (seeds := seed_range(os.fspath(config), overrides)):
        return run(workdir, overrides, callback)
    runs, summary = [], {}
    for seed in seeds:
        folder = workdirs.of_seed(workdir, seed) if workdir else None
        runs.append(run(folder, {**(overrides or {}), "seed": seed}, labelled(callback, seed=seed)))
    with contextlib.suppress(DifferentTestSets):  # Jobs that share the folds may leave each seed with other ones.
        if any(all(part in own.metrics for own in runs) for part in ("test", "validation")):
            summary = compare([own.workdir for own in runs])
    return Run(runs[0].workdir.parent, summary, tuple(runs))


def _score(
    model: PathLike | Iterable[PathLike],
    dataset: str | Iterable[str],
    root: epath.Path,
    workdir: PathLike | None,
    unrelated_ids: bool,
) -> Run:
    """Returns one score if the arguments name just one model and one data set, and a table otherwise."""
    models = hosts.together(lambda: cross_dataset.models_in(model))
    datasets = hosts.on_lead(lambda: cross_dataset.datasets_in(dataset, root))
    if isinstance(model, str | os.PathLike) and models == [os.fspath(model)] and datasets == [dataset]:
        return _run(*score_model.score(model, datasets[0], root, workdir, unrelated_ids))
    return _run(*cross_dataset.score(models, datasets, root, workdir, unrelated_ids))


def _run(workdir: epath.Path, metrics: dict[str, Any], runs: Iterable[tuple[epath.Path, dict[str, Any]]] = ()) -> Run:
    return Run(workdir if files.is_bucket(workdir) else Path(workdir), metrics, runs=tuple(_run(*own) for own in runs))
