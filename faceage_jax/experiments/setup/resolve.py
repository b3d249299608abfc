"""Turns a command's arguments into a plan and its workdir. A stored run is loaded, and a new one takes the defaults."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from faceage_jax.distributed import hosts
from faceage_jax.errors import UserError
from faceage_jax.experiments.setup import seeds, step_cost
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.experiments.setup.build_plan import check_config, make_plan, open_sets
from faceage_jax.experiments.setup.identity import differences, settings_of
from faceage_jax.experiments.setup.load_config import load_config, refuse_ignored_fields, resumed_config, settings_in
from faceage_jax.experiments.setup.machine import Machine
from faceage_jax.experiments.setup.plan import Plan
from faceage_jax.models.heads.prior import check_captions
from faceage_jax.runtime import xla

log = logging.getLogger(__name__)


class Request:
    """What a command asks for. Every host must call its methods in the same order."""

    def __init__(self, named: str | os.PathLike[str], overrides: Mapping[str, Any] | None, data: epath.Path) -> None:
        self._load, self._data = functools.partial(load_config, os.fspath(named), overrides), data
        self._given = settings_in(os.fspath(named), overrides)
        self.config = hosts.together(self._load)
        check_config(self.config)

    def new_run(self, machine: Machine) -> Plan:
        """Unless the user sets the batch, this takes the largest of the machine's batches that fits in memory."""
        refuse_ignored_fields(self.config, self._given)
        sizes = machine.batch_sizes(self.config, lambda: sum(len(one.rows) for one in self._sets))
        for batch in sizes:
            plan = make_plan(self._load(batch), self._data, machine=machine)
            check_captions(plan.architecture.head, plan.start.trained.arrays if plan.start.trained else {})
            if batch == sizes[-1] or step_cost.compile_step(plan, machine).fits:
                break
        return plan

    def stored_run(self, record: dict[str, Any]) -> Plan:
        return make_plan(self._resumed(record), self._data, record)

    def in_default_workdir(self, fold: int | str) -> tuple[Plan, epath.Path] | None:
        """Finds the run that the same command began, maybe on another machine or under an earlier release."""
        dataset = self._sets[0]
        for folder, record in hosts.on_lead(lambda: workdirs.default_runs(self.config.name, dataset.name)):
            stored, config = record["identity"], self._resumed(record)
            wanted = settings_of(config.to_dict()) | {"data": dataset.fingerprint, "fold": fold}
            if not differences({key: stored.get(key) for key in wanted}, wanted):
                plan = self.stored_run(record)
                if not differences(stored, plan.identity(fold)):
                    return plan, workdirs.resolved(folder)
        return None

    def _resumed(self, record: dict[str, Any]) -> ConfigDict:
        stored = record["config"]
        return resumed_config(stored, self.config if "batch" in stored["set_by_user"] else self._load(stored["batch"]))

    @functools.cached_property
    def _sets(self) -> list[Any]:
        return open_sets(self.config, self._data)


@contextlib.contextmanager
def planned(
    named: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None,
    workdir: workdirs.Named,
    data_root: epath.Path,
    every_fold: bool = False,
) -> Iterator[tuple[Plan, epath.Path]]:
    """Only host 0 looks at the workdir. If each host did, they could see different states and wait for each other."""
    request = Request(named, overrides, data_root)
    fold = "every" if every_fold else request.config.fold
    found: tuple[Plan, epath.Path] | None
    with xla.compilation_cache(request.config.runtime.compilation_cache):
        if record := hosts.on_lead(lambda: _stored_run(workdir)):
            if "scored_model" in record["identity"]:
                raise UserError(f"{workdir} holds another run: the score of a trained model. Choose another --workdir.")
            found = request.stored_run(record), workdirs.resolved(workdir or "")
        else:
            found = None if workdir else request.in_default_workdir(fold)
        if found:
            plan, folder = found
            if changes := differences(settings_of(request.config.to_dict()), settings_of(plan.config.to_dict())):
                log.info("This run keeps the settings that it began with (default -> its own): %s.", changes)
        else:
            plan = request.new_run(Machine.here())
            folder = workdirs.choose(workdir, plan.config.name, plan.dataset.name, plan.identity(fold))
        yield plan, folder


def _stored_run(named: workdirs.Named) -> dict[str, Any] | None:
    """The record of the run in the workdir. A seed that has not begun takes the record of another seed beside it."""
    if not named:
        return None
    workdir = workdirs.resolved(named)
    siblings = seeds.folders_in(home) if (home := seeds.home_of(workdir)) != workdir else []
    folder = next((folder for folder in (workdir, *siblings) if (folder / "config.json").exists()), None)
    return workdirs.read_record(folder) if folder else None
