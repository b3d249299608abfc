"""A workdir belongs to one run, and to one live process at a time."""

import contextlib
import importlib.metadata
import os
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
from etils import epath
from flax.traverse_util import unflatten_dict

from faceage_jax.distributed import hosts
from faceage_jax.errors import UserError
from faceage_jax.experiments.setup.identity import (
    CONTENTS,
    differences,
    fingerprint,
    flatten,
    neutral_defaults,
    settings_of,
)
from faceage_jax.io import buckets, files
from faceage_jax.stored import run_migrations

FORMAT_VERSION = 5
_PACKAGES = ("faceage-jax", "jax", "flax", "optax", "orbax-checkpoint", "grain", "numpy")
_RESULTS = ("checkpoints", "model", "metrics.json", "predictions.csv", "report.html", "split.csv", "cross_fit")

Named = str | os.PathLike[str] | None


def read_record(workdir: epath.Path) -> dict[str, Any]:
    stored = files.read_json(path := workdir / "config.json")
    if not isinstance(stored, dict) or "identity" not in stored:
        raise UserError(f"{workdir} holds a config.json that is not a run's. Choose another --workdir.")
    files.check_format(stored, FORMAT_VERSION, path)
    with files.parsing(path):
        record = run_migrations.run_record(stored)
        if "scored_model" in record["identity"]:
            return record
        # The settings come from the config, so that fields which were added since compare as their defaults.
        config = unflatten_dict(neutral_defaults() | flatten(record["config"]), ".")
        contents = {key: record["identity"].get(key) for key in CONTENTS}
        return record | {"config": config, "identity": settings_of(config) | contents}


def choose(named: Named, config_name: str, dataset_name: str, identity: dict[str, Any]) -> epath.Path:
    return resolved(named or f"runs/{config_name}-{dataset_name}-{fingerprint(identity)[:8]}")


def default_runs(config_name: str, dataset_name: str) -> list[tuple[str, dict[str, Any]]]:
    """The default workdirs of a config and a data set, each with its record."""
    runs = []
    for folder in files.children(resolved("runs")):
        if re.fullmatch(re.escape(f"{config_name}-{dataset_name}-") + "[0-9a-f]{8}", folder.name):
            with contextlib.suppress(UserError, FileNotFoundError):  # It is not a run that this release can read.
                runs.append((os.fspath(folder), read_record(folder)))
    return [run for run in runs if "scored_model" not in run[1]["identity"]]


def claim(workdir: epath.Path, identity: dict[str, Any], record: Callable[[], dict[str, Any]]) -> None:
    """Makes `workdir` this run's, or refuses without touching what is in it. Every host calls it."""
    first, *others = hosts.gather(identity)
    for host, other in enumerate(others, start=1):
        if changes := differences(first, other):
            raise UserError(f"Hosts 0 and {host} differ in their data or config: {changes}. Give all the same.")
    hosts.on_lead(lambda: _claim(workdir, identity, record))
    if jax.process_count() > 1:
        _check_shared(workdir)


@contextlib.contextmanager
def exclusive(workdir: epath.Path) -> Iterator[bool]:
    """Holds the workdir's lock, and yields False instead if a live run has it."""
    with contextlib.ExitStack() as held:

        def acquire() -> bool:
            try:
                held.enter_context(files.locked(workdir / ".lock", busy="busy"))
            except UserError:
                return False
            return True

        yield hosts.on_lead(acquire)


def check_same_run(workdir: epath.Path, identity: dict[str, Any]) -> None:
    if changes := differences(read_record(workdir)["identity"], identity):
        # A cross-fitted run leaves nobody to validate on, and is quick to repeat.
        longer = changes.startswith("epochs:") and (workdir / "model").exists() and not identity.get("cross_fit")
        raise UserError(
            f"{workdir} holds another run (there -> here): {changes}. Nothing was changed. "
            "Repeat that run's config and data, or choose another --workdir."
            + f" There, init={workdir} goes on from this finished run for more epochs."
            * longer
        )


def _claim(workdir: epath.Path, identity: dict[str, Any], record: Callable[[], dict[str, Any]]) -> None:
    path = workdir / "config.json"
    if not path.exists():
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
        own = record() | {"dataset_fingerprint": identity["data"], "versions": versions}
        with files.locked(workdir / ".claim.lock"):
            if not path.exists():
                if found := [name for name in _RESULTS if (workdir / name).exists()]:
                    raise UserError(f"{workdir} holds {found[0]} but no config.json. Choose another --workdir.")
                if any((seed / "config.json").exists() for seed in files.children(workdir, "seed_*")):
                    raise UserError(
                        f"{workdir} holds several seeds. Give a range, as in seed=0-2, or another --workdir."
                    )
                files.write_json(path, {"format_version": FORMAT_VERSION, **own, "identity": identity})
    check_same_run(workdir, identity)


def resolved(named: str | os.PathLike[str]) -> epath.Path:
    path = buckets.path(named)
    return path if files.is_bucket(path) else path.resolve()  # Orbax wants it absolute.


def _check_shared(workdir: epath.Path) -> None:
    probe = workdir / f".probe-{hosts.gather(uuid.uuid4().hex)[0]}"
    hosts.on_lead(lambda: files.write_atomically(probe, ""))
    blind = [str(host) for host, sees in enumerate(hosts.gather(hosts.together(probe.exists))) if not sees]
    hosts.on_lead(probe.unlink)
    if blind:
        raise UserError(
            f"Host {', '.join(blind)} does not see host 0's workdir. Give every host the same --workdir, "
            "on a shared disk or in a bucket."
        )
