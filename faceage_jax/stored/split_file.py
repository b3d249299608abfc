"""split.csv says which part of a run's split each photo is in, in the order of the data sets."""

import csv
import io
from collections.abc import Sequence

import numpy as np
from etils import epath

from faceage_jax.data.dataset import Dataset
from faceage_jax.data.protocols import Split
from faceage_jax.io import files, spreadsheet

NAME = "split.csv"


def write(workdir: epath.Path, datasets: Sequence[Dataset], split: Split) -> None:
    columns = {"path": [row.path for dataset in datasets for row in dataset.rows], "part": split.parts.tolist()}
    if len(datasets) > 1:
        columns["dataset"] = [dataset.name for dataset in datasets for _ in dataset.rows]
    spreadsheet.write(workdir / NAME, columns)


def read(workdir: epath.Path) -> Split:
    """Reads the file without checking it. The caller compares its fingerprint with the stored one."""
    text = (workdir / NAME).read_bytes().decode(errors="replace") if (workdir / NAME).exists() else ""
    return Split(np.array([row.get("part") for row in csv.DictReader(io.StringIO(text, newline=""))], object))


def fingerprint(split: Split) -> str:
    return files.fingerprint(split.parts.tolist())
