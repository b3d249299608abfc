"""A workdir belongs to one run, and to one live process at a time."""

import contextlib
import glob
import importlib.metadata
import uuid
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from faceage_jax import files
from faceage_jax.errors import UserError
from faceage_jax.training import hosts
from faceage_jax.training.identity import differences, with_later_fields

FORMAT_VERSION = 1
_PACKAGES = ("faceage-jax", "jax", "flax", "optax", "orbax-checkpoint", "grain", "numpy")
_RESULTS = ("checkpoints", "model", "metrics.json", "predictions.csv", "report.html")


def stored_config(named: str | None) -> dict[str, Any] | None:
    """Of the run that the workdir holds, if it holds one."""
    path = _resolved(named) / "config.json" if named else None
    stored = files.read_json(path) if path and path.exists() else {}
    return stored["config"] if "identity" in stored and stored.get("format_version") == FORMAT_VERSION else None


def choose(named: str | None, config_name: str, dataset_name: str, identity: dict[str, Any]) -> epath.Path:
    if named:
        return _resolved(named)
    path = _resolved(f"runs/{config_name}-{dataset_name}-{files.fingerprint(identity)[:8]}")
    # An earlier release hashed fewer fields, so its folder for this run ends in other digits.
    for other in [] if path.exists() else sorted(path.parent.glob(glob.escape(path.name[:-8]) + "[0-9a-f]" * 8)):
        with contextlib.suppress(UserError, OSError):
            check_same_run(other, identity)
            return other
    return path


def claim(workdir: epath.Path, identity: dict[str, Any], config: dict[str, Any]) -> None:
    """Makes `workdir` this run's, or refuses without touching what is in it. Every host calls it."""
    first, *others = hosts.gather(identity)
    for host, other in enumerate(others, start=1):
        if changes := differences(first, other):
            raise UserError(f"Hosts 0 and {host} differ in their data or config: {changes}. Give all the same.")
    hosts.on_lead(lambda: _claim(workdir, identity, config))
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
    stored = files.read_json(workdir / "config.json")
    if "identity" not in stored:
        raise UserError(f"{workdir} holds a config.json that is not a run's. Choose another --workdir.")
    files.check_format(stored, FORMAT_VERSION, workdir / "config.json")
    if changes := differences(with_later_fields(stored["identity"]), identity):
        raise UserError(
            f"{workdir} holds another run (there -> here): {changes}. Nothing was changed. "
            "Choose another --workdir, or repeat that run's config and data."
        )


def _claim(workdir: epath.Path, identity: dict[str, Any], config: dict[str, Any]) -> None:
    path = workdir / "config.json"
    if not path.exists():
        with files.locked(workdir / ".claim.lock"):
            if not path.exists():
                if found := [name for name in _RESULTS if (workdir / name).exists()]:
                    raise UserError(f"{workdir} holds {found[0]} but no config.json. Choose another --workdir.")
                versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
                record = {"config": config, "dataset_fingerprint": identity["data"], "versions": versions}
                files.write_json(path, {"format_version": FORMAT_VERSION, **record, "identity": identity})
    check_same_run(workdir, identity)


def _resolved(named: str) -> epath.Path:
    path = epath.Path(named)
    return path if files.is_bucket(path) else path.expanduser().resolve()  # Orbax wants it absolute.


def _check_shared(workdir: epath.Path) -> None:
    probe = workdir / f".probe-{hosts.gather(uuid.uuid4().hex)[0]}"
    hosts.on_lead(lambda: files.write_atomically(probe, ""))
    blind = [str(host) for host, sees in enumerate(hosts.gather(probe.exists())) if not sees]
    hosts.on_lead(probe.unlink)
    if blind:
        raise UserError(
            f"Host {', '.join(blind)} does not see host 0's workdir. Give every host the same --workdir, "
            "on a shared disk or in a bucket."
        )
