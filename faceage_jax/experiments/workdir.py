"""A workdir belongs to one run, and to one live process at a time."""

import contextlib
import importlib.metadata
import os
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
from etils import epath

from faceage_jax import buckets, files
from faceage_jax.distributed import hosts
from faceage_jax.errors import UserError
from faceage_jax.experiments.identity import differences
from faceage_jax.stored import migrations

FORMAT_VERSION = 4
_PACKAGES = ("faceage-jax", "jax", "flax", "optax", "orbax-checkpoint", "grain", "numpy")
_RESULTS = ("checkpoints", "model", "metrics.json", "predictions.csv", "report.html", "split.csv", "cross_fit")

Named = str | os.PathLike[str] | None


def read_record(workdir: epath.Path) -> dict[str, Any]:
    stored = files.read_json(path := workdir / "config.json")
    if not isinstance(stored, dict) or "identity" not in stored:
        raise UserError(f"{workdir} holds a config.json that is not a run's. Choose another --workdir.")
    files.check_format(stored, FORMAT_VERSION, path)
    with files.parsing(path):
        return migrations.run_record(stored)


def stored_run(named: Named) -> dict[str, Any]:
    """The record of the run that the workdir holds. Empty if it holds none."""
    return read_record(resolved(named)) if named and (resolved(named) / "config.json").exists() else {}


def choose(named: Named, config_name: str, dataset_name: str, identity: dict[str, Any]) -> epath.Path:
    return resolved(named or f"runs/{config_name}-{dataset_name}-{files.fingerprint(identity)[:8]}")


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
                if any(workdir.glob("seed_*/config.json")):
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
