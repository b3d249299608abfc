"""A prepared data set: a row of labels for each face, and where it lives.

<data_dir>/<name>/dataset.json     names the current shards; written last, so never half a data set
<data_dir>/<name>/shards-<id>/     index.json, and the faces as a TFDS data set
"""

import dataclasses
import functools
import json
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from etils import epath
from jaxtyping import Float

from faceage_jax import files
from faceage_jax.ages import AgeScale, Ranges
from faceage_jax.errors import UserError
from faceage_jax.faces.align import Alignment

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    path: str  # As the source names it, with forward slashes.
    age: float | None  # Years, or where a range starts. None is a photo without a label.
    subject: str = ""
    part: str = ""  # "train", "val" or "test" where the source gives a split.
    fold: int | None = None  # Where the source gives folds.
    groups: dict[str, str] = dataclasses.field(default_factory=dict)
    digest: str = ""  # Of the source file's bytes.
    face_found: bool = True
    age_to: float | None = None  # Where a range ends, inclusive.

    @property
    def label(self) -> tuple[float, float]:
        low = math.nan if self.age is None else self.age
        return low, low if self.age_to is None else self.age_to

    @property
    def person(self) -> str:
        """Who this is. Without a subject, each distinct photo counts as someone else."""
        return subject_key(self.subject) if self.subject else self.digest


def subject_key(subject: str) -> str:
    """One key for the ways a spreadsheet spells one person: `Ann` and `ann`, `007`, `7` and `7.0`."""
    key = " ".join(unicodedata.normalize("NFKC", subject).casefold().split())
    number = re.fullmatch(r"0*([0-9]+)(\.0)?", key)
    return number[1] if number else key


@dataclasses.dataclass(frozen=True)
class Description:
    """What holds for a whole data set."""

    kind: str
    protocol: str  # The one it is usually scored under.
    scale: AgeScale = dataclasses.field(default_factory=AgeScale)
    alignment: Alignment = dataclasses.field(default_factory=Alignment)
    synthetic: bool = False
    preparation: str = ""  # A fingerprint of the code, detector and landmarks that cut the faces.
    groups: tuple[str, ...] = ()  # Where every label is one of a few ranges that don't overlap: those, youngest first.


@dataclasses.dataclass(frozen=True)
class Dataset:
    name: str
    description: Description
    rows: Sequence[Row]  # Row i labels face i of the shards.
    shards: epath.Path
    fingerprint: str  # Of photos, labels and alignment; not of names or paths.

    @functools.cached_property
    def ages(self) -> Float[np.ndarray, " rows"]:
        return np.array([row.age for row in self.rows], np.float32)

    @functools.cached_property
    def labels(self) -> Ranges:
        return np.array([row.label for row in self.rows], np.float32)

    def count_people(self, indices: Iterable[int]) -> int:
        return len({self.rows[index].person for index in indices})


def data_root(named: str | None = None) -> epath.Path:
    return epath.Path(os.path.expanduser(named or os.environ.get("FACEAGE_DATA_DIR") or "~/faceage_data"))


def folder_of(name: str, root: epath.Path) -> epath.Path:
    if not name or name.startswith(".") or re.search(r"[/\\,]", name):
        raise UserError(
            f"{name!r} cannot name a data set: a name has no slash, comma or leading dot. "
            "`faceage prepare KIND SOURCE --name=NAME` makes a data set, and `dataset=NAME` uses it."
        )
    return root / name


def read_manifest(folder: epath.Path) -> dict[str, Any] | None:
    path = folder / "dataset.json"
    if not path.exists():
        return None
    manifest = files.read_json(path)
    files.check_format(manifest, FORMAT_VERSION, path)
    return manifest if (folder / manifest["shards"] / "index.json").exists() else None


def open_dataset(name: str, root: epath.Path) -> Dataset:
    folder = folder_of(name, root)
    manifest = read_manifest(folder)
    if manifest is None:
        prepared = {path.parent.name for path in root.glob("*/dataset.json")} - {name} | {"demo"}
        raise UserError(
            f"No data set named {name!r} is prepared in {root} (there: {', '.join(sorted(prepared))}). "
            "Run `faceage prepare` first, or point --data_dir or FACEAGE_DATA_DIR at the right folder."
        )
    stored = manifest["description"]
    parsed = {"scale": AgeScale.from_json(stored["scale"]), "alignment": Alignment.from_json(stored["alignment"])}
    description = Description(**stored | parsed | {"groups": tuple(stored.get("groups", ()))})
    shards = folder / manifest["shards"]
    rows = [Row(**row) for row in files.read_json(shards / "index.json")]
    return Dataset(name, description, rows, shards, manifest["fingerprint"])


def publish(
    folder: epath.Path,
    description: Description,
    source_fingerprint: str,
    write: Callable[[epath.Path], tuple[list[Row], dict[str, Any]]],
) -> dict[str, Any]:
    """Has `write` fill new shards and return their rows and a summary, then makes them the data set.

    The caller holds the folder's lock. Until the last step the old data set, if any, stays whole.
    """
    replaced = (read_manifest(folder) or {}).get("shards")
    shards = folder / f"shards-{os.urandom(8).hex()}"
    try:
        shards.mkdir(parents=True)
        rows, summary = write(shards)
        with (shards / "index.json").open("w") as index:
            json.dump(rows, index, default=dataclasses.asdict)
        settings = dataclasses.asdict(description)
        labels = fingerprint_rows(rows, lambda row: dataclasses.replace(row, path="", subject=row.person))
        manifest = {
            "format_version": FORMAT_VERSION,
            "description": settings,
            "fingerprint": files.fingerprint([settings, labels]),
            "source_fingerprint": source_fingerprint,
            "shards": shards.name,
            "summary": summary,
        }
        files.write_json(folder / "dataset.json", manifest)
        return manifest
    finally:
        current = (read_manifest(folder) or {}).get("shards")
        for old in folder.glob("shards-*"):
            # Without a lock, as in a bucket, other shards may be another job's work in progress.
            ours = old.name in (shards.name, replaced) or not files.is_bucket(folder)
            if ours and old.name != current and re.fullmatch(r"shards-[0-9a-f]{16}", old.name):
                old.rmtree()


def fingerprint_rows(rows: Iterable[Row], view: Callable[[Row], Row] = lambda row: row) -> str:
    return files.fingerprint([files.fingerprint(dataclasses.astuple(view(row))) for row in rows])
