"""A user's own photos, in a folder for each age or range. Each level of folders is read as a table's column."""

import dataclasses
import itertools
import re
from collections.abc import Callable
from pathlib import Path

from faceage_jax import wording
from faceage_jax.data_prep import columns, labels, own_photos
from faceage_jax.data_prep.source import BadLabel, Source, files_under, printable
from faceage_jax.data_prep.table import Line
from faceage_jax.errors import UserError
from faceage_jax.faces.listing import is_photo, passed_over

_EXPECTED = "a folder for each age or range, such as 34/ or 25-34/"


def read(folder: Path, given: columns.Roles | None = None, unlabelled: bool = False) -> Source:
    found = files_under(folder, _EXPECTED)
    paths = [file.relative_to(folder) for file in found if is_photo(file)]
    if not paths:
        raise UserError(f"{folder} holds no photo. Name a folder with {_EXPECTED}.")
    depths = itertools.zip_longest(*(map(printable, path.parent.parts) for path in paths), fillvalue="")
    levels = {f"folder{depth}": names for depth, names in enumerate(depths, start=1)}
    given = {"path": "path", **(given or {})}

    def levels_of(holds: Callable[[str], bool]) -> list[str]:
        """Those without a role, where it holds for most of the folders."""
        free = {level: set(names) - {""} for level, names in levels.items() if level not in given.values()}
        return [level for level, names in free.items() if 2 * sum(map(holds, names)) >= len(names)]

    if "split" not in given and (splits := levels_of(lambda name: name.casefold() in columns.PARTS)):
        given["split"] = splits[0]
    if "age" not in given and not unlabelled:
        ages = levels_of(_is_label)
        if not ages:
            raise UserError(f"{folder} does not hold {_EXPECTED}. Sort the photos so, or pass --unlabelled.")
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
    lines = [
        Line("", {"path": path.as_posix(), **{level: names[index] for level, names in levels.items()}}, "")
        for index, path in enumerate(paths)
    ]
    source = own_photos.read("folders", folder, folder, lines, given, unlabelled)
    source.notes.extend(filter(None, [passed_over(found)]))
    return dataclasses.replace(source, columns={level: source.columns[level] for level in levels})


def _may_be_numbering(names: list[str]) -> bool:
    """Whether folders look counted: all small, padded as in `001`, or nearly without a gap from 0, 1 or 101."""
    if not all(name.isdecimal() for name in names):
        return False
    numbers = sorted(map(int, names))
    counted = numbers[0] in (0, 1, 100, 101) and len(numbers) > 0.9 * (numbers[-1] - numbers[0] + 1)
    return counted or numbers[-1] < 10 or any(re.fullmatch("0[0-9]{2,}", name) for name in names)


def _without_underscores(name: str) -> str:
    """`25_34` and `under_13`."""
    return re.sub("(?<=[0-9])_(?=[0-9])", "-", name).replace("_", " ")


def _is_label(name: str) -> bool:
    try:
        labels.parse_label(_without_underscores(name))
    except BadLabel:
        return False
    return True
