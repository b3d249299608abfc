"""Lists, writes and locks files, on a disk or in a bucket. A crash leaves either the old content or the new."""

import contextlib
import fnmatch
import functools
import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath

from faceage_jax.errors import UserError
from faceage_jax.io import buckets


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


@contextlib.contextmanager
def plain_alias(folder: epath.Path) -> Iterator[epath.Path]:
    """Yields a link to a local folder, for libraries that read a path as a pattern, as Orbax and TFDS do."""
    with tempfile.TemporaryDirectory(prefix="faceage-") as scratch:
        os.symlink(os.path.abspath(folder), link := epath.Path(scratch) / "folder")
        yield link


def write_atomically(path: epath.Path, content: bytes | str, private: bool = False) -> None:
    """Replaces a file in one step. The new content is on the disk before the rename, and the new name after it.

    On a disk, only its owner can read a `private` file.
    """
    content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    if is_bucket(path):
        buckets.path(path).write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(partial, "wb", opener=functools.partial(os.open, mode=0o600 if private else 0o666)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: epath.Path, *, recursive: bool = False) -> None:
    """Waits until a local file, or a folder's list of names, is on the disk."""
    for child in children(path) if recursive else ():
        sync(child, recursive=True)
    with contextlib.ExitStack() as undo:
        if path.is_dir():  # Windows and some network file systems cannot sync a folder.
            undo.enter_context(contextlib.suppress(OSError))
        undo.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        os.fsync(descriptor)


@contextlib.contextmanager
def filling(folder: epath.Path) -> Iterator[epath.Path]:
    """Yields a local path where a library can write the new `folder`. Afterwards its files are synced or uploaded."""
    if is_bucket(folder):
        with buckets.staging() as local, plain_alias(local) as alias:
            yield alias
            buckets.copy_folder(local, folder)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        with plain_alias(folder) as alias:
            yield alias
        sync(folder, recursive=True)
        sync(folder.parent)


def write_json(path: epath.Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: epath.Path) -> Any:
    with parsing(path):
        return json.loads(path.read_bytes())


@contextlib.contextmanager
def parsing(path: epath.Path) -> Iterator[None]:
    """Reports a missing or wrong field as damage to `path`. Keep the block small, because it would hide a bug."""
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
    """Returns a short hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextlib.contextmanager
def locked(path: epath.Path, *, busy: str | None = None) -> Iterator[None]:
    """Holds a lock that ends with this process. It waits for the lock or, if `busy` is given, fails with that text."""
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
