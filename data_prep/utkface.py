"""UTKFace: the labels are in the file names, `<age>_<gender>_<race>_<time>.jpg.chip.jpg`."""

import re
from pathlib import Path

from faceage_jax import wording
from faceage_jax.data.dataset import Description, Row
from faceage_jax.data_prep.labels import parse_age
from faceage_jax.data_prep.source import BadLabel, Source, from_file_names

_EXPECTED = "files named like 25_0_1_20170116174525125.jpg.chip.jpg"
# If a field is missing, nothing shows which one, so both gender and race are unknown.
_READABLE = re.compile(r"([0-9]+)_(?:([0-9]?)_([0-9]?)|[0-9]?)_[0-9]{8}.*")
_WELL_FORMED = re.compile(r"[0-9]+_[01]_[0-4]_[0-9]{17}\.jpg(\.chip\.jpg)?", re.IGNORECASE)
_GENDERS = {"0": "male", "1": "female"}
_RACES = {"0": "white", "1": "black", "2": "asian", "3": "indian", "4": "other"}


def read(folder: Path) -> Source:
    source = from_file_names(folder, _EXPECTED, Description("utkface", "holdout"), _row)
    if malformed := [photo.row for photo in source.photos if not _WELL_FORMED.fullmatch(photo.file.name)]:
        unknown = sum("unknown" in row.groups.values() for row in malformed)
        source.notes.append(
            f"{wording.count_of(len(malformed), 'malformed name')} kept for the age, "
            f"{unknown} of them with gender or race unknown"
        )
    return source


def _row(path: Path) -> Row:
    if not (name := _READABLE.fullmatch(path.name)):
        raise BadLabel("name gives no age")
    groups = {"gender": _GENDERS.get(name[2], "unknown"), "race": _RACES.get(name[3], "unknown")}
    return Row(path.as_posix(), parse_age(name[1]), groups=groups)
