"""Runs a grid of settings, and compares the trials on validation data. It never scores the test part."""

import itertools
import logging
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from etils import epath

from faceage_jax import wording
from faceage_jax.ages import OLDEST, AgeScale
from faceage_jax.distributed import hosts, interrupts
from faceage_jax.errors import Diverged, Preempted, UserError
from faceage_jax.experiments.comparing.compare import compare
from faceage_jax.experiments.running import one_run
from faceage_jax.experiments.setup import load_config
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.experiments.setup.plan import steps_of
from faceage_jax.experiments.setup.resolve import Request
from faceage_jax.io import files
from faceage_jax.io.buckets import PathLike
from faceage_jax.stored import results
from faceage_jax.training.monitor import Callback, labelled

Grid = Mapping[str, str | Iterable[Any]]  # Each field's values, as a list or as "A,B,C".
Trials = dict[epath.Path, Request]

_MOST_TRIALS = 1000
_WITHHELD = {"runtime.score_test": False}
_SPLIT_FIELDS = ("dataset", "protocol", "fold", "validation_share", "cross_fit")
_IDLE_FIELDS = re.compile(r"name|note|runtime\.(?!dtype|accumulate).*")
_COMMA = re.compile(r",(?![^(\[]*[)\]])")  # Outside brackets, because a value may be a tuple.

log = logging.getLogger(__name__)


def trials_of(
    config: str, overrides: Mapping[str, Any] | None, grid: Grid, data: epath.Path, named: PathLike | None
) -> tuple[epath.Path, Trials]:
    """Returns the sweep's workdir, and each trial by its own workdir. A mistake in any trial's config is found now."""
    source, given = config.partition(":")[0], load_config.settings_in(config, overrides)
    axes = {field: _values(field, values) for field, values in grid.items()}
    if seeds := axes.pop("seed", None) or list(map(str, load_config.seed_range(config, overrides))):
        axes["seed"] = seeds
    if (count := math.prod(map(len, axes.values()))) > _MOST_TRIALS:
        raise UserError(f"The sweep has {count:,} trials, and the limit is {_MOST_TRIALS:,}. Give fewer values.")
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    first = Request(source, given | points[0], data).config
    if "runtime.score_test" in given and first.runtime.score_test:
        raise UserError("A sweep never scores the test part. Leave out runtime.score_test.")
    fixed = {key: str(given[key]) for key in given.keys() - axes.keys() if not key.startswith("runtime.")}
    identity = fixed | {"config": source, "sweep": sorted(axes)}  # Without the values, so that more can be added.
    home = workdirs.of_several(workdirs.choose(named, f"sweep-{first.name}", first.dataset, identity))

    trials, configs = {}, set()
    for point in points:
        request = Request(source, given | point | _WITHHELD, data)
        load_config.refuse_ignored_fields(request.config, given | point)
        steps_of(request.config, AgeScale(0, OLDEST))  # This checks the names of the parts and the optimizer.
        seed = point.pop("seed", None)
        folder = home / "__".join(f"{field}={workdirs.plain_name(point[field])}" for field in sorted(point))
        trials[workdirs.of_seed(folder, request.config.seed) if seed else folder] = request
        runtime = request.config.runtime.dtype, request.config.runtime.accumulate  # The rest changes no result.
        configs.add(files.fingerprint(request.config.to_dict() | {"runtime": runtime}))
    if min(len(trials), len(configs)) < count:
        raise UserError("Two values in --sweep give the same run or the same folder name. Name each value once.")
    return home, trials


def run(trials: Trials, chosen: Collection[int], callback: Callback | None) -> dict[str, Any]:
    """Runs the chosen trials, then compares all that are finished, whichever job ran them."""
    folders, divergence = list(trials), None
    begun = hosts.on_lead(lambda: [number for number, own in enumerate(folders) if workdirs.holds_run(own)])
    for number in sorted(set(begun) - set(chosen)):  # They join the table, and may be from another command.
        _check_trial(trials[folders[number]], folders[number])
    for number in chosen:
        if any(hosts.gather(interrupts.terminated.is_set())):
            raise Preempted(f"Stopped by SIGTERM before trial {number}. Run the same command to continue.")
        log.info("Trial %d of 0-%d", number, len(trials) - 1)
        try:
            _run_trial(trials[folders[number]], folders[number], number, callback)
        except one_run.InUse:
            log.info("Trial %d is being run by another job.", number)
        except Diverged as error:  # A grid of learning rates is expected to go too far.
            log.warning("Trial %d is left out. %s", number, divergence := error)
    done = hosts.on_lead(lambda: [(folder / results.METRICS).exists() for folder in folders])
    if not any(done):
        raise divergence or UserError("No trial has finished: other jobs are running them. Wait for those.")
    comparison = hosts.on_lead(lambda: compare(itertools.compress(folders, done), part="val"))
    return comparison | {"unfinished": [number for number, finished in enumerate(done) if not finished]}


def _check_trial(request: Request, named: epath.Path) -> None:
    with request.planned(named) as (plan, folder):
        hosts.on_lead(lambda: workdirs.check_same_run(folder, plan.identity(plan.config.fold)))


def _run_trial(request: Request, named: epath.Path, number: int, callback: Callback | None) -> None:
    with request.planned(named) as (plan, folder):
        if not (plan.cross_fits or len(plan.split(plan.config.fold)["val"])):
            raise UserError("A sweep compares on validation photos, and this run has none. Set validation_share.")
        one_run.train(plan, folder, labelled(callback or plan.callback, trial=number))


def _values(field: str, given: str | Iterable[Any]) -> list[str]:
    if field in _SPLIT_FIELDS:
        raise UserError(f"{field} changes the validation photos, so trials could not be compared. Give it one value.")
    if _IDLE_FIELDS.fullmatch(field):
        raise UserError(f"{wording.one_line(field)} does not change the result. Leave it out of --sweep.")
    values = _COMMA.split(given) if isinstance(given, str) else given
    if not isinstance(values, Iterable) or not (texts := [str(value).strip() for value in values]):
        raise UserError(f"The sweep has no list of values for {field}. Give one, as in epochs=10,20.")
    return texts
