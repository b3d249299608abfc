"""Compares finished runs. Runs that differ only in the seed form a group, and the first group is the baseline."""

import functools
import os
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from etils import epath

from faceage_jax import wording
from faceage_jax.data.leakage.graph import together
from faceage_jax.errors import UserError
from faceage_jax.experiments.comparing.finished_run import FinishedRun
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.io import buckets, files
from faceage_jax.io.buckets import PathLike
from faceage_jax.runtime.library_call import library_call
from faceage_jax.scoring.metrics import confidence_interval
from faceage_jax.scoring.uncertainty import People, difference_interval

_SEED_SUFFIX = re.compile(r"[-_.]?(seed[-_=]?)?[0-9]+$")


class DifferentTestSets(UserError):
    """Two runs were not scored on the same photos."""


@library_call()
def compare(named: PathLike | Iterable[PathLike]) -> dict[str, Any]:
    """Returns what `faceage compare --format=json` prints, for workdirs of `train` or `evaluate`."""
    given = [named] if isinstance(named, str | os.PathLike) else named
    folders = {workdirs.resolved(folder): folder for name in given for folder in _runs_in(buckets.path(name))}
    if not folders:
        raise UserError("Name at least one workdir to compare.")
    first, *others = runs = list(map(FinishedRun.read, folders.values()))
    for run in others:
        _check_comparable(first, run)
    by_settings: dict[str, list[FinishedRun]] = {}
    for run in runs:
        by_settings.setdefault(files.fingerprint(run.settings), []).append(run)
    groups = [_in_seed_order(group) for group in by_settings.values()]
    # One run's table may have subject ids that another's lacks.
    people = functools.reduce(together, (run.people for run in runs), np.arange(len(first.people)))
    return {
        "figure": first.figure,
        **{key: first.about[key] for key in ("dataset", "synthetic", "covers")},
        "groups": [
            {"name": name, **_described(group, groups[0], people)}
            for name, group in zip(_names(groups), groups, strict=True)
        ],
    }


def _runs_in(folder: epath.Path) -> list[epath.Path]:
    found = [folder] * workdirs.holds_run(folder) + workdirs.seeds_in(folder)
    if not found:
        state = "holds no run" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {state}. Name the workdirs of `train` or `evaluate`.")
    return found


def _check_comparable(first: FinishedRun, other: FinishedRun) -> None:
    if not first.tested_as(other) or first.figure != other.figure:
        one, another = (f"{run.workdir} ({run.about['dataset']}: {run.about['covers']})" for run in (first, other))
        raise DifferentTestSets(
            f"{one} and {another} have different test sets, so their scores cannot be compared. Use the same data set, "
            "protocol and fold. Models in init and teacher must also have seen the same test photos, if any."
        )


def _in_seed_order(group: list[FinishedRun]) -> list[FinishedRun]:
    for seed in {run.seed for run in group}:
        if len(same := [run.workdir for run in group if run.seed == seed]) > 1:
            raise UserError(f"{wording.some_of(same)} hold the same run, with seed {seed}. Name only one of them.")
    return sorted(group, key=lambda run: run.seed)


def _names(groups: list[list[FinishedRun]]) -> list[str]:
    """Names each group by what its folder names share, or by a whole path if those names are not distinct."""

    def shared(group: list[FinishedRun]) -> str:
        homes = {workdirs.home_of(workdirs.resolved(run.workdir)).name for run in group}
        stems = homes if len(homes) == 1 else {_SEED_SUFFIX.sub("", home) for home in homes}
        return stems.pop() if len(stems) == 1 else min(homes)

    short = list(map(shared, groups))
    return short if all(short) and len(set(short)) == len(short) else [str(group[0].workdir) for group in groups]


def _described(group: list[FinishedRun], baseline: list[FinishedRun], people: People) -> dict[str, Any]:
    scores, theirs = (np.stack([run.scores for run in runs]) for runs in (group, baseline))
    own, base = group[0].settings, baseline[0].settings
    tests = [run.test for run in group]
    difference = {"mean": float(scores.mean() - theirs.mean()), "interval": difference_interval(scores, theirs, people)}
    return {
        **{key: group[0].about[key] for key in ("model", "dataset", "covers")},
        "runs": [{"workdir": str(run.workdir), "seed": run.seed, "score": float(run.scores.mean())} for run in group],
        "mean": float(scores.mean()),
        "sd": float(scores.mean(1).std(ddof=1)) if len(group) > 1 else None,
        "interval": confidence_interval(group[0].figure, scores, people),
        **{key: float(np.mean([test[key] for test in tests])) for key in ("cs5", "one_off") if key in tests[0]},
        "difference": None if group is baseline else difference,
        "differs_in": {key: own.get(key) for key in sorted(own | base) if own.get(key) != base.get(key)},
    }
