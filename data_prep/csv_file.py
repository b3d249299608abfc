"""A user's own photos, listed in a CSV with `path` and `age`."""

import collections
import dataclasses
import posixpath
from pathlib import Path

from faceage_jax import wording
from faceage_jax.data.dataset import Description, Row
from faceage_jax.data_prep.source import BadLabel, Photo, Problem, Source, parse_age
from faceage_jax.data_prep.table import Line, read_table
from faceage_jax.errors import UserError

_OWN_COLUMNS = ("path", "age", "subject", "split")
# What spreadsheets, R and pandas write for a missing value. "Na" and "Nan" are names.
_NOBODY = frozenset(
    {"", "-", "?", "NA", "N/A", "n/a", "#N/A", "nan", "NaN", "null", "NULL", "None", "unknown", "Unknown"}
)
_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read(table: Path) -> Source:
    lines = list(read_table(table, ("path", "age")))
    filled = {name for line in lines for name, cell in line.cells.items() if cell}
    if all(line.cells.get("subject", "") in _NOBODY for line in lines):
        filled.discard("subject")
    source = Source(Description("csv", "official" if "split" in filled else "holdout"), centred=False)
    for line in lines:
        path = line.cells["path"].replace("\\", "/")
        try:
            row = _row(line, path, filled)
        except BadLabel as error:
            source.problems.append(Problem(line.where, path, str(error)))
        else:
            source.photos.append(Photo(table.parent / path, row, line.where))
    _refuse_people_on_two_sides(table, source.photos)
    source.photos = _with_one_spelling_per_group(source.photos)
    return source


def _row(line: Line, path: str, filled: set[str]) -> Row:
    cells = line.cells
    if line.fault:
        raise BadLabel(line.fault)
    if not path:
        raise BadLabel("no path")
    age = parse_age(cells["age"])
    if "subject" in filled and cells["subject"] in _NOBODY:
        raise BadLabel("no subject (it could be anyone, on either side of a split)")
    if "split" in filled and cells["split"].casefold() not in _PARTS:
        raise BadLabel(f"split is not train, val or test ({cells['split']!r})")
    return Row(
        posixpath.normpath(path),
        age,
        subject=cells["subject"] if "subject" in filled else "",
        part=_PARTS.get(cells.get("split", "").casefold(), ""),
        groups={name: cells[name] for name in sorted(filled) if name not in _OWN_COLUMNS},
    )


def _refuse_people_on_two_sides(table: Path, photos: list[Photo]) -> None:
    first_in_part: dict[str, dict[str, Photo]] = collections.defaultdict(dict)
    for photo in photos:
        if photo.row.subject:
            first_in_part[photo.row.person].setdefault(photo.row.part, photo)
    leaks = [
        " and ".join(f"{photo.row.subject!r} in {part} ({photo.where})" for part, photo in parts.items())
        for parts in first_in_part.values()
        if len(parts) > 1
    ]
    if leaks:
        raise UserError(
            f"{table} puts {wording.count_of(len(leaks), 'subject')} on two sides of its split, which would "
            f"flatter the score: {wording.some_of(leaks, 3)}. Keep each subject on one side, or remove the "
            "split column to have a split made."
        )


def _with_one_spelling_per_group(photos: list[Photo]) -> list[Photo]:
    """`F` and `f` are one group, under the commoner spelling."""
    counts = collections.Counter(item for photo in photos for item in photo.row.groups.items())
    spelling = {(name, value.casefold()): value for name, value in sorted(counts, key=lambda i: (counts[i], i))}

    def respelt(row: Row) -> Row:
        groups = {name: spelling[name, value.casefold()] for name, value in row.groups.items()}
        return dataclasses.replace(row, groups=groups)

    return [dataclasses.replace(photo, row=respelt(photo.row)) for photo in photos]
