"""Turns a command's arguments into a plan and its workdir. A stored run is loaded, and a new one takes the defaults."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from faceage_jax.configs import common
from faceage_jax.data.dataset import Dataset
from faceage_jax.distributed import hosts
from faceage_jax.errors import UserError
from faceage_jax.experiments.setup import dry_run
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.experiments.setup.identity import differences, flatten, settings_of, without_seed
from faceage_jax.experiments.setup.load_config import load_config, refuse_ignored_fields, resumed_config, settings_in
from faceage_jax.experiments.setup.machine import Machine
from faceage_jax.experiments.setup.plan import Plan, make_plan, open_sets
from faceage_jax.io.buckets import PathLike
from faceage_jax.models.heads.prior import check_prior
from faceage_jax.runtime import xla
from faceage_jax.stored import run_migrations

log = logging.getLogger(__name__)


class Request:
    """Holds the config that a command asks for. Every host must call its methods in the same order."""

    def __init__(self, named: PathLike, overrides: Mapping[str, Any] | None, data: epath.Path) -> None:
        self._load, self._data = functools.partial(load_config, os.fspath(named), overrides), data
        self._given = settings_in(os.fspath(named), overrides)
        self.config = hosts.together(self._load)

    @contextlib.contextmanager
    def planned(self, workdir: PathLike | None, every_fold: bool = False) -> Iterator[tuple[Plan, epath.Path]]:
        """Yields the plan of a stored or a new run, and its workdir.

        Only host 0 looks at the workdir. If each host did, they could see different states and wait for each other.
        """
        fold = "every" if every_fold else self.config.fold
        with xla.compilation_cache(self.config.runtime.compilation_cache):
            if found := self._in_workdir(workdir) if workdir else self._in_default_workdir(fold):
                if changes := differences(settings_of(self.config.to_dict()), settings_of(found[0].config.to_dict())):
                    log.info("This run keeps the settings that it began with (default -> its own): %s.", changes)
                yield found
            else:
                plan = self.new_run(Machine.here())
                yield plan, workdirs.choose(workdir, plan.config.name, plan.dataset.name, plan.identity(fold))

    def new_run(self, machine: Machine) -> Plan:
        """Plans a new run. Unless the user sets the batch, it takes the largest one that fits in memory."""
        refuse_ignored_fields(self.config, self._given)
        sizes = machine.batch_sizes(self.config, lambda: sum(len(one.rows) for one in self._sets))
        for batch in sizes:
            plan = make_plan(hosts.together(functools.partial(self._load, batch)), self._data, machine=machine)
            check_prior(plan.architecture.head, plan.start.trained.arrays if plan.start.trained else {})
            if batch == sizes[-1] or dry_run.compile_step(plan, machine).fits:
                break
        return plan

    def _in_workdir(self, named: PathLike) -> tuple[Plan, epath.Path] | None:
        """Loads the run that is stored in a workdir, if there is one."""
        if not (record := hosts.on_lead(lambda: workdirs.stored_record(named))):
            return None
        if "scored_model" in record["identity"]:
            raise UserError(f"{named} holds another run: the score of a trained model. Choose another --workdir.")
        if workdirs.home_of(folder := workdirs.resolved(named)) == folder:
            return make_plan(self._resumed(record), self._data, record), folder
        # The record may be another seed's, which counts only if nothing but the seed differs.
        plan = self._if_same_run(record, without_seed)
        return (plan, folder) if plan else None

    def _in_default_workdir(self, fold: int | str) -> tuple[Plan, epath.Path] | None:
        """Finds the run that the same command began, maybe on another machine or under an earlier release."""
        name = self._sets[0].name
        for folder, record in hosts.on_lead(lambda: workdirs.default_runs(self.config.name, name)):
            if record["identity"]["fold"] == fold and (plan := self._if_same_run(record, flatten)):
                return plan, workdirs.resolved(folder)
        return None

    def _if_same_run(self, record: dict[str, Any], compared: Callable[[Any], dict[str, Any]]) -> Plan | None:
        """Loads a stored run, if it agrees with this request in the `compared` part of their identities."""
        config, stored = self._resumed(record), compared(record["identity"])
        omits_init = "init" in {*record["config"]["set_by_user"]} - {*self.config.set_by_user}
        if omits_init and run_migrations.model_of(record, "init", config.init) != config.init:
            return None  # The default is today's model of that name, and not the retired one.
        # Settings and data come first, because a plan is slow to make, and another run's may not be valid.
        wanted = compared(settings_of(config.to_dict()) | {"data": self._sets[0].fingerprint})
        if differences({key: stored.get(key) for key in wanted}, wanted):
            return None
        plan = make_plan(config, self._data, record)
        return None if differences(stored, compared(plan.identity(stored["fold"]))) else plan

    def _resumed(self, record: dict[str, Any]) -> ConfigDict:
        def load() -> ConfigDict:
            stored = record["config"]
            requested = self.config if "batch" in stored["set_by_user"] else self._load(stored["batch"])
            config = resumed_config(stored, requested)
            source = common.model_in(run_migrations.model_of(record, "init", config.init))
            # The stored defaults followed from the stored `init`, and may not fit other weights.
            same = source.digest == record["identity"]["init"] if source else config.size == requested.size
            return config if same else requested

        return hosts.together(load)

    @functools.cached_property
    def _sets(self) -> list[Dataset]:
        return open_sets(self.config, self._data)
