"""Writing files so that a crash leaves the old content or the new, on a disk or in a bucket."""

import contextlib
import fnmatch
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath

from faceage_jax import buckets
from faceage_jax.errors import UserError


def is_bucket(path: epath.Path) -> bool:
    return "://" in str(path)


def children(folder: epath.Path, pattern: str = "*") -> list[epath.Path]:
    """Lists the entries of a folder whose names match `pattern`, in sorted order. A missing folder has none.

    Use this in place of epath's `glob`, which reads the folder's own path as a pattern too, and of its `iterdir`,
    which hides names that end in a tilde.
    """
    try:
        names = [path.name for path in buckets.path(folder).iterdir()] if is_bucket(folder) else os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [folder / name for name in sorted(names) if fnmatch.fnmatchcase(name, pattern)]


def write_atomically(path: epath.Path, content: bytes | str) -> None:
    content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if is_bucket(path):
        buckets.path(path).write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def filling(folder: epath.Path) -> Iterator[epath.Path]:
    """For a library that needs a disk: the new `folder` itself or, for a bucket, a local one that is then uploaded."""
    if not is_bucket(folder):
        folder.mkdir(parents=True)
        yield folder
        return
    with buckets.staging() as local:
        yield local
        buckets.copy_folder(local, folder)


def write_json(path: epath.Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: epath.Path) -> Any:
    with parsing(path):
        return json.loads(path.read_bytes())


@contextlib.contextmanager
def parsing(path: epath.Path) -> Iterator[None]:
    """Around code that takes a stored file's content apart."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error!r:.200}). Restore it from a copy, or make it again.") from error


def check_format(stored: Any, newest_known: int, path: epath.Path) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} has no format version, so it is damaged or not faceage-jax's. Check the path.")
    if version > newest_known:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {newest_known}. Upgrade faceage-jax."
        )


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextlib.contextmanager
def locked(path: epath.Path, *, busy: str | None = None) -> Iterator[None]:
    """Holds a lock that dies with this process. Waits for it, or with `busy` fails with that message."""
    if is_bucket(path):  # Buckets have no locks.
        yield
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(str(path)).acquire(blocking=busy is None)
    except filelock.Timeout:
        raise UserError(busy) from None
    with held:
        yield
