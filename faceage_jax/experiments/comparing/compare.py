"""Compares finished runs. Runs that differ only in the seed form a group, and the first group is the baseline."""

import functools
import logging
import os
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from etils import epath

from faceage_jax import wording
from faceage_jax.data.leakage.graph import together
from faceage_jax.errors import UserError
from faceage_jax.experiments.comparing.finished_run import PARTS, FinishedRun, metrics_of
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.io import buckets, files
from faceage_jax.io.buckets import PathLike
from faceage_jax.runtime.library_call import library_call
from faceage_jax.scoring.metrics import confidence_interval
from faceage_jax.scoring.uncertainty import People, difference_interval
from faceage_jax.stored import results

_SEED_SUFFIX = re.compile(r"[-_.]?(seed[-_=]?)?[0-9]+$")

log = logging.getLogger(__name__)


class DifferentTestSets(UserError):
    """Two runs were not scored on the same photos."""


@library_call()
def compare(named: PathLike | Iterable[PathLike], *, part: str | None = None) -> dict[str, Any]:
    """Returns what `faceage compare --format=json` prints, for workdirs of `train` or `evaluate`.

    `part` is "test" or "val". The default is "test" if every run has a test score.
    """
    if part not in (None, *PARTS):
        raise UserError(f"part is {part!r}. Choose {' or '.join(PARTS)}.")
    given = [named] if isinstance(named, str | os.PathLike) else named
    folders = {workdirs.resolved(folder): folder for name in given for folder in _runs_in(buckets.path(name))}
    if not folders:
        raise UserError("Name at least one workdir to compare.")
    part = part or ("test" if all("test" in metrics_of(folder) for folder in folders.values()) else "val")
    first, *others = runs = [FinishedRun.read(folder, part) for folder in folders.values()]
    for run in others:
        _check_comparable(first, run, PARTS[part])
    by_settings: dict[str, list[FinishedRun]] = {}
    for run in runs:
        by_settings.setdefault(files.fingerprint(run.settings), []).append(run)
    groups = [_in_seed_order(group) for group in by_settings.values()]
    # One run's table may have subject ids that another's lacks.
    known = [run.people for run in runs if run.people is not None]
    people = functools.reduce(together, known, np.arange(len(known[0]))) if len(known) == len(runs) else None
    names = names_of([[run.workdir for run in group] for group in groups])
    return {
        "part": part,
        "paired": people is not None,
        "figure": first.figure,
        **{key: first.about[key] for key in ("dataset", "synthetic", "covers")},
        "groups": [
            {"name": name, **_described(group, groups[0], people)} for name, group in zip(names, groups, strict=True)
        ],
    }


def _runs_in(folder: epath.Path) -> list[epath.Path]:
    if not (found := workdirs.runs_in(folder)):
        state = "holds no run" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {state}. Name the workdirs of `train` or `evaluate`.")
    # A sweep's trial may have diverged, and then it never finishes.
    left_out = [run for run in found if workdirs.home_of(run) != folder and not (run / results.METRICS).exists()]
    if 0 < len(left_out) < len(found):
        log.warning("Left out, because they have not finished: %s", wording.some_of(left_out))
        return [run for run in found if run not in left_out]
    return found


def _check_comparable(first: FinishedRun, other: FinishedRun, part: str) -> None:
    if not first.scored_as(other) or first.figure != other.figure:
        one, another = (f"{run.workdir} ({run.about['dataset']}: {run.about['covers']})" for run in (first, other))
        raise DifferentTestSets(
            f"{one} and {another} have different {part} sets, so their scores cannot be compared. Use the same data "
            f"set and split. Models in init and teacher must also have seen the same {part} photos, if any."
        )


def _in_seed_order(group: list[FinishedRun]) -> list[FinishedRun]:
    for seed in {run.seed for run in group}:
        if len(same := [run.workdir for run in group if run.seed == seed]) > 1:
            raise UserError(f"{wording.some_of(same)} hold the same run, with seed {seed}. Name only one of them.")
    return sorted(group, key=lambda run: run.seed)


def names_of(groups: list[list[epath.Path]]) -> list[str]:
    """Names each group by what its folder names share, or by a whole path if those names are not distinct."""

    def shared(group: list[epath.Path]) -> str:
        homes = {workdirs.home_of(workdirs.resolved(folder)).name for folder in group}
        stems = homes if len(homes) == 1 else {_SEED_SUFFIX.sub("", home) for home in homes}
        return stems.pop() if len(stems) == 1 else min(homes)

    short = list(map(shared, groups))
    return short if all(short) and len(set(short)) == len(short) else [str(group[0]) for group in groups]


def _described(group: list[FinishedRun], baseline: list[FinishedRun], people: People | None) -> dict[str, Any]:
    means, their_means = (np.array([run.scores.mean() for run in runs]) for runs in (group, baseline))
    own, base, stated = group[0].settings, baseline[0].settings, [run.stated for run in group]
    others = [key for key in ("cs5", "one_off") if all(key in scores for scores in stated)]
    interval = paired = None
    if people is not None:
        scores, theirs = (np.stack([run.scores for run in runs]) for runs in (group, baseline))
        interval = confidence_interval(group[0].figure, scores, people)
        paired = difference_interval(scores, theirs, people)
    difference = {"mean": float(means.mean() - their_means.mean()), "interval": paired}
    return {
        **{key: group[0].about[key] for key in ("model", "dataset", "covers")},
        "runs": [{"workdir": str(run.workdir), "seed": run.seed, "score": float(run.scores.mean())} for run in group],
        "mean": float(means.mean()),
        "sd": float(means.std(ddof=1)) if len(group) > 1 else None,
        "interval": interval,
        **{key: float(np.mean([scores[key] for scores in stated])) for key in others},
        "difference": None if group is baseline else difference,
        "differs_in": {key: own.get(key) for key in sorted(own | base) if own.get(key) != base.get(key)},
    }
