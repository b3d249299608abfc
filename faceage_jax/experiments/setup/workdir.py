"""Finds, reads and claims workdirs. A workdir belongs to one run, and to one live process at a time.

A command with several seeds gives each of them a workdir of its own, `seed_N`, inside the one that the user names.
A sweep does the same for its trials, as `FIELD=VALUE`.
"""

import contextlib
import importlib.metadata
import os
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
from etils import epath

from faceage_jax.distributed import hosts
from faceage_jax.errors import UserError
from faceage_jax.experiments.setup.identity import differences, fingerprint, with_new_fields
from faceage_jax.io import buckets, files
from faceage_jax.io.buckets import PathLike
from faceage_jax.stored import run_migrations

FORMAT_VERSION = 5
_PACKAGES = ("faceage-jax", "jax", "flax", "optax", "orbax-checkpoint", "grain", "numpy")
_RESULTS = (
    *("checkpoints", "model", "cross_fit", "charts", "estimates.safetensors"),
    *("metrics.json", "report.html", "predictions.csv", "validation.csv", "split.csv"),
)
_SEED_FOLDER = re.compile("seed_[0-9]+")


def resolved(named: PathLike) -> epath.Path:
    path = buckets.path(named)
    return path if files.is_bucket(path) else path.resolve()  # Orbax needs an absolute path.


def choose(named: PathLike | None, config_name: str, dataset_name: str, identity: dict[str, Any]) -> epath.Path:
    return resolved(named or f"runs/{config_name}-{dataset_name}-{fingerprint(identity)[:8]}")


def of_several(named: PathLike) -> epath.Path:
    """Returns a folder that is to hold the workdirs of several runs."""
    if holds_run(resolved(named)):
        raise UserError(f"{named} holds a single run. For several, choose another --workdir.")
    return resolved(named)


def of_seed(named: PathLike, seed: int) -> epath.Path:
    return of_several(named) / f"seed_{seed}"


def plain_name(text: str) -> str:
    """Turns a value or a path into the name of one folder."""
    return re.sub(r"[^\w.+=-]", "-", text)


def runs_in(folder: epath.Path) -> list[epath.Path]:
    """Lists the runs that a user means by a folder: its own, its seeds, or the trials of a sweep."""
    homes = folder, *files.children(folder, "*=*")
    return [run for home in homes for run in [home] * holds_run(home) + seeds_in(home)]


def seeds_in(folder: epath.Path) -> list[epath.Path]:
    return [path for path in files.children(folder) if _SEED_FOLDER.fullmatch(path.name) and holds_run(path)]


def home_of(workdir: epath.Path) -> epath.Path:
    """Returns the folder that the user named, which for one of several seeds is the parent."""
    return workdir.parent if _SEED_FOLDER.fullmatch(workdir.name) else workdir


def holds_run(workdir: epath.Path) -> bool:
    return (workdir / "config.json").exists()


def read_record(workdir: epath.Path) -> dict[str, Any]:
    stored = files.read_json(path := workdir / "config.json")
    if not isinstance(stored, dict) or "identity" not in stored:
        raise UserError(f"{workdir} holds a config.json that is not a run's. Choose another --workdir.")
    files.check_format(stored, FORMAT_VERSION, path)
    with files.parsing(path):
        record = run_migrations.run_record(stored)
        is_score = "scored_model" in record["identity"]
    return record if is_score else with_new_fields(record)


def stored_record(named: PathLike) -> dict[str, Any] | None:
    """Reads the record of the run in a workdir. A seed that has not begun takes the record of another seed."""
    workdir = resolved(named)
    siblings = seeds_in(home) if (home := home_of(workdir)) != workdir else []
    return next(map(read_record, filter(holds_run, (workdir, *siblings))), None)


def default_runs(config_name: str, dataset_name: str) -> list[tuple[str, dict[str, Any]]]:
    """Lists the default workdirs of a config and a data set, each with its record."""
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
            raise UserError(f"Hosts 0 and {host} differ in their data or config: {changes}. Give all hosts the same.")
    hosts.on_lead(lambda: None if holds_run(workdir) else _write_record(workdir, identity, record()))
    hosts.on_lead(lambda: check_same_run(workdir, identity))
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
        remedy = "Repeat that run's config and data, or choose another --workdir."
        # A cross-fitted run leaves nobody to validate on, and is quick to repeat.
        if changes.startswith("epochs:") and (workdir / "model").exists() and not identity.get("cross_fit"):
            remedy += f" In a new workdir, init={workdir} continues this finished run for more epochs."
        raise UserError(f"{workdir} holds another run (stored -> requested): {changes}. Nothing was changed. {remedy}")


def _write_record(workdir: epath.Path, identity: dict[str, Any], record: dict[str, Any]) -> None:
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    own = record | {"dataset_fingerprint": identity["data"], "versions": versions, "identity": identity}
    with files.locked(workdir / ".claim.lock"):
        if holds_run(workdir):  # Another job was faster.
            return
        if found := [name for name in _RESULTS if (workdir / name).exists()]:
            raise UserError(f"{workdir} holds {found[0]} but no config.json. Choose another --workdir.")
        if seeds_in(workdir):
            raise UserError(f"{workdir} holds several seeds. Give a range, as in seed=0-2, or another --workdir.")
        if trials := runs_in(workdir):
            raise UserError(f"{workdir} holds a sweep. Name a trial's workdir, such as {trials[0]}, or a new one.")
        files.write_json(workdir / "config.json", {"format_version": FORMAT_VERSION, **own})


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
