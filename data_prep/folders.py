"""Reads a user's own photos from a folder for each age or range. Each level of folders is a column."""

import itertools
import re
from collections.abc import Callable
from pathlib import Path

from faceage_jax import wording
from faceage_jax.data_prep import columns, labels, own_photos
from faceage_jax.data_prep.source import Source, files_under, printable
from faceage_jax.data_prep.table import Line
from faceage_jax.errors import UserError
from faceage_jax.faces.listing import is_photo, note_on_other_files

_EXPECTED = "a folder for each age or range, such as 34/ or 25-34/"


def read(folder: Path, given: columns.Roles | None = None, unlabelled: bool = False) -> Source:
    found = files_under(folder)
    paths = [file.relative_to(folder) for file in found if is_photo(file)]
    if not paths:
        raise UserError(f"{folder} is not a folder of photos. Name a folder with {_EXPECTED}.")
    depths = itertools.zip_longest(*(map(printable, path.parent.parts) for path in paths), fillvalue="")
    levels = {f"folder{depth}": names for depth, names in enumerate(depths, start=1)}
    given = {"path": "path", **(given or {})}

    def levels_of(holds: Callable[[str], bool]) -> list[str]:
        """Returns the levels that have no role yet, and in which `holds` is true of most folder names."""
        free = {level: set(names) - {""} for level, names in levels.items() if level not in given.values()}
        return [level for level, names in free.items() if 2 * sum(map(holds, names)) >= len(names)]

    if "split" not in given and (splits := levels_of(lambda name: name.casefold() in columns.PARTS)):
        given["split"] = splits[0]
    if "age" not in given and not unlabelled:
        ages = levels_of(_is_label)
        if not ages:
            raise UserError(f"{folder} does not hold {_EXPECTED}. Sort the photos by age, or pass --unlabelled.")
        if len(ages) > 1:
            raise UserError(
                f"In {folder}, the levels {' and '.join(ages)} could each be the age. "
                f"Choose one, as in --columns=age={ages[-1]},subject={ages[0]}."
            )
        if _may_be_numbering(names := sorted(filter(_is_label, set(levels[ages[0]])))):
            raise UserError(
                f"In {folder}, the folders {wording.some_of(names)} may be numbered people or classes. If they are "
                f"ages in years, pass --columns=age={ages[0]}. If not, rename them to ages or ranges, such as 25-34."
            )
        given["age"] = ages[0]
    if given.get("age") in levels:
        levels[given["age"]] = tuple(map(_without_underscores, levels[given["age"]]))
    rows = zip(map(Path.as_posix, paths), *levels.values(), strict=True)
    lines = [Line("", dict(zip(("path", *levels), cells, strict=True)), "") for cells in rows]
    source = own_photos.from_lines("folders", folder, lines, given, unlabelled)
    source.notes.extend(filter(None, [note_on_other_files(found)]))
    del source.columns["path"]
    return source


def _may_be_numbering(names: list[str]) -> bool:
    """Tells whether names look like serial numbers: all below 10, padded as in `001`, or counting from 0 or 100."""
    if not all(name.isdecimal() for name in names):
        return False
    numbers = sorted(map(int, names))
    counted = numbers[0] in (0, 1, 100, 101) and len(numbers) > 0.9 * (numbers[-1] - numbers[0] + 1)
    return counted or numbers[-1] < 10 or any(re.fullmatch("0[0-9]{2,}", name) for name in names)


def _without_underscores(name: str) -> str:
    """Turns `25_34` into `25-34`, and `under_13` into `under 13`."""
    return re.sub("(?<=[0-9])_(?=[0-9])", "-", name).replace("_", " ")


def _is_label(name: str) -> bool:
    return bool(labels.readable([_without_underscores(name)]))
