"""AgeDB: the labels are in the file names, `<number>_<Name>_<age>_<m or f>.jpg`."""

import re
from pathlib import Path

from faceage_jax.data.dataset import Description, Row
from faceage_jax.data_prep.labels import parse_age
from faceage_jax.data_prep.source import BadLabel, Source, from_file_names, printable

_NAME = re.compile(r"[0-9]+_(.+)_([0-9]+)_([mf])", re.IGNORECASE)


def read(folder: Path) -> Source:
    return from_file_names(folder, "files named like 0_FirstLast_35_f.jpg", Description("agedb", "holdout"), _row)


def _row(path: Path) -> Row:
    if not (name := _NAME.fullmatch(path.stem)):
        raise BadLabel("name gives no subject and age")
    return Row(path.as_posix(), parse_age(name[2]), printable(name[1]).strip(), groups={"gender": name[3].lower()})
