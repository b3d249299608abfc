"""split.csv: the part that each photo has in a run, in the data set's order."""

import csv
import io

import numpy as np
from etils import epath

from faceage_jax import files, spreadsheet
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.protocols import Split

NAME = "split.csv"


def write(workdir: epath.Path, dataset: Dataset, split: Split) -> None:
    spreadsheet.write(workdir / NAME, {"path": [row.path for row in dataset.rows], "part": split.parts.tolist()})


def read(workdir: epath.Path) -> Split:
    """Whatever the file holds. The caller knows the fingerprint that it must have."""
    text = (workdir / NAME).read_bytes().decode(errors="replace") if (workdir / NAME).exists() else ""
    return Split(np.array([row.get("part") for row in csv.DictReader(io.StringIO(text, newline=""))], object))


def fingerprint(split: Split) -> str:
    return files.fingerprint(split.parts.tolist())
