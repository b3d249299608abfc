"""Checks the arguments of `faceage prepare` and `faceage_jax.prepare`, and runs the reader."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etils import epath

from faceage_jax.data import dataset, demo
from faceage_jax.data_prep import folders, own_photos, public_sets
from faceage_jax.data_prep.columns import checked
from faceage_jax.data_prep.source import printable
from faceage_jax.data_prep.store import store
from faceage_jax.errors import UserError
from faceage_jax.faces.align import Alignment
from faceage_jax.runtime.library_call import library_call

AnyPath = str | os.PathLike[str]

OWN_READERS = {"csv": own_photos.from_table, "folders": folders.read}


@dataclasses.dataclass(frozen=True)
class Prepared:
    name: str  # What `dataset=` takes.
    folder: epath.Path
    summary: dict[str, Any] = dataclasses.field(repr=False)


@library_call()
def prepare(
    kind: str,
    source: AnyPath,
    *,
    name: str | None = None,
    data_dir: AnyPath | None = None,
    align: str = "auto",
    detector: AnyPath | None = None,
    max_bad_percent: float = 5,
    columns: Mapping[str, str | None] | None = None,
    unlabelled: bool = False,
) -> Prepared:
    """Aligns the faces of `source` and stores them as a data set, unless it is already up to date.

    `columns` maps roles to column names. A name of None means that no column has that role.
    """
    kinds, given = [*OWN_READERS, *public_sets.READERS], checked(columns)
    if kind not in kinds:
        raise UserError(f"There is no kind {kind!r}. Choose from {', '.join(kinds)}.")
    if kind in public_sets.READERS and (given or unlabelled):
        raise UserError(f"{kind} has its own labels. --columns and --unlabelled are for the kinds csv and folders.")
    if given.get("path") == "" or (unlabelled and any(map(given.get, ("age", "born", "taken")))):
        raise UserError("--columns must keep a path column, and cannot name an age column with --unlabelled.")
    if align not in ("auto", "none"):
        raise UserError(f"align is {align!r}. Choose auto or none.")
    if not 0 <= max_bad_percent <= 100:
        raise UserError(f"max_bad_percent is {max_bad_percent!r}. Give a number from 0 to 100.")
    path, root = Path(os.path.expanduser(source)), dataset.data_root(data_dir)
    detector_path = None if detector is None else os.path.expanduser(detector)

    name = name or {"csv": path.stem, "folders": os.path.basename(os.path.abspath(path))}.get(kind, kind)
    if name == demo.NAME:
        raise UserError("The name demo is reserved for the synthetic data set. Choose another with --name.")
    folder = dataset.folder_of(name, root)
    if printable(str(folder)) != str(folder):
        raise UserError(
            f"{printable(str(folder))} is not a UTF-8 path, which shards need. Pass another --name or --data_dir."
        )
    listed = OWN_READERS[kind](path, given, unlabelled) if kind in OWN_READERS else public_sets.read(kind, path)
    alignment = Alignment(align, hide_neighbours=align == "auto")
    return Prepared(name, folder, store(listed, folder, alignment, detector_path, max_bad_percent))
