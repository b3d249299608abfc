"""From a command's arguments to a plan and its workdir: a new run takes today's defaults, a stored one its own."""

import contextlib
import dataclasses
import functools
import glob
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from faceage_jax import xla
from faceage_jax.errors import UserError
from faceage_jax.experiments import machine
from faceage_jax.experiments import workdir as workdirs
from faceage_jax.experiments.identity import differences
from faceage_jax.experiments.load_config import load_config
from faceage_jax.experiments.plan import Plan
from faceage_jax.experiments.planning import make_plan, open_sets, steps_of

log = logging.getLogger(__name__)


@contextlib.contextmanager
def planned(
    named: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None,
    workdir: workdirs.Named,
    data_root: epath.Path,
    every_fold: bool = False,
) -> Iterator[tuple[Plan, epath.Path]]:
    load = functools.partial(load_config, os.fspath(named), overrides)
    today = load()
    fold = "every" if every_fold else today.fold

    def resumed(stored: dict[str, Any]) -> Plan:
        config = load(kept=stored["kept"])
        if changes := differences(today.to_dict(), config.to_dict()):
            log.info("This run keeps the settings that it began under (default -> its own): %s.", changes)
        return make_plan(config, data_root, stored)

    with xla.compilation_cache(today.runtime.compilation_cache):
        if stored := workdirs.stored_run(workdir):
            plan = resumed(stored)
        else:
            batch = machine.batch(today, lambda: sum(len(one.rows) for one in open_sets(today, data_root)))
            plan = make_plan(today if batch == today.batch else load(kept={"machine_batch": batch}), data_root)
        folder = workdirs.choose(workdir, today.name, plan.dataset.name, plan.identity(fold))
        if not workdir and not folder.exists() and (begun := _begun_under_other_defaults(plan, fold, folder, load)):
            plan, folder = resumed(workdirs.read_record(begun)), begun
        yield plan, folder


def _begun_under_other_defaults(
    plan: Plan, fold: int | str, own: epath.Path, load: Callable[..., ConfigDict]
) -> epath.Path | None:
    """The default workdir that the same command took on another machine, or under an earlier release."""
    for path in sorted(own.parent.glob(f"{glob.escape(own.name[:-8])}{'[0-9a-f]' * 8}/config.json")):
        with contextlib.suppress(UserError):  # Not a run that this release can read.
            stored = workdirs.read_record(path.parent)
            config = load(kept=stored["kept"])
            then = dataclasses.replace(plan, config=config, steps=steps_of(config, plan.architecture.scale))
            if not differences(stored["identity"], then.identity(fold)):
                return path.parent
    return None
