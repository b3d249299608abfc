"""Opens and replaces the files of a data set.

<data_dir>/<name>/dataset.json     names the current shards; it is written last
<data_dir>/<name>/shards-<id>/     index.json, perceptual hashes, and the faces as a TFDS data set

Shards in a bucket are read from a copy in the local cache.
"""

import contextlib
import dataclasses
import fcntl
import functools
import json
import logging
import os
import re
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, TypedDict

import msgspec
from etils import epath

from faceage_jax.ages import AgeScale, group_ranges
from faceage_jax.data.dataset import Damaged, Dataset, Description, Row, folder_of
from faceage_jax.data.leakage.perceptual_hash import FACE, FACE_V1, PHOTO, SCENE
from faceage_jax.errors import UserError
from faceage_jax.io import buckets, files
from faceage_jax.runtime import parallel

FORMAT_VERSION = 2
_MANIFEST, _INDEX = "dataset.json", "index.json"
_SHARDS = "^shards-[0-9a-f]{16}$"

log = logging.getLogger(__name__)


class _Versioned(TypedDict):
    format_version: int


class Manifest(_Versioned):
    """The content of dataset.json."""

    description: Description
    fingerprint: str
    source_fingerprint: str
    shards: Annotated[str, msgspec.Meta(pattern=_SHARDS)]
    summary: dict[str, Any]
    checksums: dict[str, int]  # CRC-32 of each file of the shards.


class Hold:
    """A shared lock on shards, which keeps `prepare` from removing them while this object lives."""

    def __init__(self, shards: epath.Path) -> None:
        with contextlib.suppress(OSError):  # A bucket has no locks, and reading reports a missing index.
            index = os.open(shards / _INDEX, os.O_RDONLY)
            weakref.finalize(self, os.close, index)
            fcntl.flock(index, fcntl.LOCK_SH)


def open_dataset(name: str, root: epath.Path) -> Dataset:
    folder = folder_of(name, root)
    if not (folder / _MANIFEST).exists():
        prepared = {path.name for path in files.children(root) if (path / _MANIFEST).exists()} | {"demo"}
        raise UserError(
            f"No data set named {name!r} is prepared in {root} (there: {', '.join(sorted(prepared))}). "
            "Run `faceage prepare` first, or point --data_dir or FACEAGE_DATA_DIR at the right folder."
        )
    manifest, rows, hold = _load(folder)
    shards, hold = _cached(folder, manifest) if files.is_bucket(folder) else (folder / manifest["shards"], hold)
    # Face hashes follow from the shards. Only `prepare` sees the whole photos.
    kinds = FACE_V1, FACE, *(kind for kind in (PHOTO, SCENE) if f"{kind}.npz" in manifest["checksums"])
    return Dataset(name, manifest["description"], rows, shards, manifest["fingerprint"], hold, kinds)


def _cached(folder: epath.Path, manifest: Manifest) -> tuple[epath.Path, Hold]:
    """Copies a bucket's shards to this host. Only missing or damaged files are fetched."""
    home, shards = buckets.cache() / f"{folder.name}-{files.fingerprint(str(folder))}", manifest["shards"]

    def is_sound(name: str) -> bool:
        with contextlib.suppress(Damaged):
            _read_checked(home, manifest, name)
            return True
        return False

    def fetch(name: str) -> None:
        files.write_atomically(home / shards / name, _read_checked(folder, manifest, name))

    names = manifest["checksums"] or buckets.files_in(folder / shards)  # Version 1 has no checksums.
    with files.locked(home / ".lock"):
        if wanted := [name for name in names if buckets.is_inside(name) and not is_sound(name)]:
            log.info("Copying %s to %s", folder, home)
            list(parallel.map_in_threads(fetch, wanted))
        remove_unused_shards(home, shards)
        return home / shards, Hold(home / shards)


def read_manifest(folder: epath.Path) -> Manifest | None:
    """Returns the manifest, or None if the data set is missing or any of its files is damaged."""
    try:
        manifest, _, _hold = _load(folder)
        for _ in parallel.map_in_threads(functools.partial(_read_checked, folder, manifest), manifest["checksums"]):
            pass
    except Damaged:
        return None
    return manifest


def _load(folder: epath.Path) -> tuple[Manifest, list[Row], Hold]:
    path = folder / _MANIFEST
    with _as_damage(path):
        stored = json.loads(content := path.read_bytes())
        files.check_format(msgspec.convert(stored, _Versioned), FORMAT_VERSION, path)
        manifest = msgspec.convert({"checksums": {}} | stored, Manifest)  # Version 1 has no checksums.
        group_ranges(manifest["description"].groups + manifest["description"].scale.groups)
    hold = Hold(folder / manifest["shards"])
    if path.read_bytes() != content:  # Replaced before the hold was taken.
        return _load(folder)
    with _as_damage(folder / manifest["shards"] / _INDEX):
        index = json.loads(_read_checked(folder, manifest, _INDEX))
        rows = msgspec.convert(index, Annotated[list[Row], msgspec.Meta(min_length=1)])
    if manifest["format_version"] == 1:
        manifest["description"], rows = _from_version_1(manifest["description"], rows)
    return manifest, rows, hold


def _from_version_1(description: Description, rows: list[Row]) -> tuple[Description, list[Row]]:
    """Migrates version 1, which kept age groups in the scale, and stored a group's index as the age."""
    description = dataclasses.replace(description, public=description.kind != "csv")
    if not (groups := description.scale.groups):
        return description, rows
    ranges = group_ranges(groups)[[int(row.label[0]) for row in rows]].tolist()
    rows = [dataclasses.replace(row, age=low, age_to=high) for row, (low, high) in zip(rows, ranges, strict=True)]
    return dataclasses.replace(description, scale=AgeScale(), groups=groups), rows


def _read_checked(folder: epath.Path, manifest: Manifest, name: str) -> bytes:
    path = folder / manifest["shards"] / name
    with _as_damage(path):
        content = path.read_bytes()
    if name in manifest["checksums"] and zlib.crc32(content) != manifest["checksums"][name]:
        raise Damaged(path, "it has changed since it was written")
    return content


@contextlib.contextmanager
def _as_damage(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise Damaged(path, "it is missing") from error
    except (ValueError, msgspec.ValidationError) as error:
        raise Damaged(path, f"{type(error).__name__}: {error}") from error


def publish(
    folder: epath.Path,
    description: Description,
    source_fingerprint: str,
    write: Callable[[epath.Path], tuple[list[Row], dict[str, Any]]],
) -> Manifest:
    """Makes new shards the data set. `write` fills them, and returns their rows and a summary.

    The caller holds the folder's lock. Until the last step the old data set, if any, stays whole.
    """
    path = folder / _MANIFEST
    if path.exists() and not _shard_folders(folder) and b"format_version" not in path.read_bytes():
        raise UserError(f"{path} is not a file of faceage-jax. Remove it, or choose another --name or --data_dir.")
    shards = folder / f"shards-{os.urandom(8).hex()}"
    try:
        with files.filling(shards) as local:
            rows, summary = write(local)
            with (local / _INDEX).open("w") as index:
                json.dump(rows, index, default=msgspec.to_builtins)
            checksums = {name: zlib.crc32((local / name).read_bytes()) for name in buckets.files_in(local)}
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            description=description,
            fingerprint=_inherited(folder, description, rows, checksums),
            source_fingerprint=source_fingerprint,
            shards=shards.name,
            summary=summary,
            checksums=checksums,
        )
        files.write_json(path, msgspec.to_builtins(manifest))
    except BaseException:
        with contextlib.suppress(OSError):  # The first failure is the one to report.
            if shards.exists() and not (path.exists() and shards.name.encode() in path.read_bytes()):
                shards.rmtree()
        raise
    remove_unused_shards(folder, shards.name)
    return manifest


def remove_unused_shards(folder: epath.Path, current: str) -> None:
    """Removes the old shards that no process reads. The caller holds the folder's lock."""
    for old in _shard_folders(folder):
        if old.name == current:
            continue
        if files.is_bucket(folder):
            log.info("A job may still use the old shards in %s. Remove them when no job does.", old)
            continue
        try:
            with open(old / _INDEX, "ab") as index:  # For writing, or NFS grants no exclusive lock.
                fcntl.flock(index, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(old / _INDEX)
            old.rmtree()
        except OSError:
            log.info("A run may still read %s, so it stays for now.", old)


def _shard_folders(folder: epath.Path) -> list[epath.Path]:
    return [path for path in files.children(folder) if re.match(_SHARDS, path.name)]


def _inherited(folder: epath.Path, description: Description, rows: list[Row], checksums: dict[str, int]) -> str:
    """Returns the fingerprint for new shards. It is the old one if nothing has changed, so that runs resume."""
    with contextlib.suppress(Damaged):
        old, old_rows, _ = _load(folder)
        cut_alike = old["description"].preparation == description.preparation or all(
            zlib.crc32(_read_checked(folder, old, name)) == checksum
            for name, checksum in checksums.items()
            if "array_record" in name
        )
        as_before = dataclasses.replace(description, preparation=old["description"].preparation)
        if cut_alike and _fingerprint(old["description"], old_rows) == _fingerprint(as_before, rows):
            return old["fingerprint"]
    return _fingerprint(description, rows)


def _fingerprint(description: Description, rows: Iterable[Row]) -> str:
    """Hashes the photos, labels and settings. Stored runs hold the result, so its form must not change."""
    settings = dataclasses.asdict(description)
    del settings["groups"], settings["public"]  # They follow from the kind and the labels.
    settings["alignment"] = description.alignment.geometry  # `preparation` covers the rest.
    labels = [
        files.fingerprint(
            ["", row.age, row.person, row.part, row.fold, row.groups, row.digest, row.face_found]
            + ([] if row.age_to is None else [row.age_to])
        )
        for row in rows
    ]
    return files.fingerprint([settings, files.fingerprint(labels)])
