"""Turns a user's own table, or the names of a user's folders, into labelled photos."""

import collections
import contextlib
import dataclasses
import functools
import math
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from faceage_jax import wording
from faceage_jax.data import subjects
from faceage_jax.data.dataset import Description, Row
from faceage_jax.data_prep import columns, labels
from faceage_jax.data_prep.source import BadLabel, Photo, Source
from faceage_jax.data_prep.table import Line, read_table
from faceage_jax.errors import UserError
from faceage_jax.faces import listing
from faceage_jax.faces.box import Box

_SMALLEST_BOX = 4  # Pixels.


def from_table(table: Path, given: columns.Roles | None = None, unlabelled: bool = False) -> Source:
    if table.is_dir():
        raise UserError(f"{table} is a folder. Pass the path of the table, or use `faceage prepare folders`.")
    given = given or {}
    required = {given.get(role) or role: role for role in (("path",) if unlabelled else ("path", "age"))}

    def serves_as(name: str, wanted: str) -> bool:
        role = required[wanted]
        return columns.could_be(name, role, given) or (role == "age" and columns.could_be(name, "born", given))

    remedy = "Name the columns, as in --columns=path=filename,age=years, or pass --unlabelled if there are no ages."
    lines = list(read_table(table, tuple(required), serves_as, remedy))
    return from_lines("csv", table, lines, given, unlabelled)


def from_lines(kind: str, origin: Path, lines: Sequence[Line], given: columns.Roles, unlabelled: bool) -> Source:
    """Reads the lines of `origin`, which is the table or the folder that the user named."""
    if not lines:
        raise UserError(f"{origin} lists no photo. Nothing was stored.")
    table = {name: [line.cells[name] for line in lines if not line.fault] for name in lines[0].cells}
    roles = columns.assign(origin, table, given, unlabelled)
    if "age" in roles and "age" not in given:
        _check_ages_against_dates(origin, table, roles["age"], given)
    # A column named age or subject that has no role was declined by the user.
    others = [name for name in sorted(table) if name not in (*roles.values(), "age", "subject")]
    spellings = {name: _commonest_spellings(table[name]) for name in others if any(table[name])}
    calendar = labels.Calendar(cell for role in ("born", "taken") if role in roles for cell in table[roles[role]])
    ages = labels.readable(table[roles["age"]] if "age" in roles else ())
    root, entries = origin.parent if kind == "csv" else origin, functools.cache(listing.by_name_key)

    source = Source(Description(kind, "official" if roles.keys() & {"split", "fold"} else "holdout", public=False))
    source.columns = {name: "group" if name in spellings else "unused" for name in table}
    source.columns |= {name: role for role, name in roles.items()}
    for line in lines:
        cells = {role: line.cells[name] for role, name in roles.items()}
        path = cells["path"].replace("\\", "/") if kind == "csv" else cells["path"]
        part = columns.PARTS.get(cells.get("split", "").casefold(), "")
        with source.leaving_out_if_bad(line.where, path, tested=part == "test" or "fold" in cells):
            if line.fault or not path:
                raise BadLabel(line.fault or "no path")
            age, age_to = labels.parse_label(cells["age"], ages) if "age" in cells else (None, None)
            if "born" in cells:
                age = calendar.age(cells["born"], cells["taken"], f"{line.where} of {origin}")
            if "subject" in cells and subjects.names_nobody(cells["subject"]):
                raise BadLabel(f"no subject ({cells['subject']!r} could be anyone, on either side of a split)")
            if "split" in cells and not part:
                raise BadLabel(f"split is not train, val or test ({cells['split']!r}; --columns=split= ignores it)")
            groups = {name: spellings[name][line.cells[name].casefold()] for name in spellings}
            row = Row(
                posixpath.normpath(path), age, cells.get("subject", ""), part, _fold(cells), groups, age_to=age_to
            )
            file, *rivals = listing.matching_paths(root / path, entries) or [root / path]
            if rivals:
                raise BadLabel(f"the path fits several files ({file} and {rivals[0]}; match its letter case)")
            source.photos.append(Photo(file, row, line.where, box=_box(cells)))
    _refuse_rounded_ids(origin, source.photos)
    _refuse_people_on_two_sides(origin, source.photos)
    if "fold" in roles and len({photo.row.fold for photo in source.photos}) == 1:
        raise UserError(f"{origin} has one fold, which leaves nothing to train on. Ignore it with --columns=fold=.")
    age_groups = labels.age_groups((photo.row.age, photo.row.age_to) for photo in source.photos)
    source.description = dataclasses.replace(source.description, groups=age_groups)
    return source


def _commonest_spellings(cells: Sequence[str]) -> dict[str, str]:
    """Maps each value, in lower case, to its commonest spelling, so that `F` and `f` are one group."""
    counts = collections.Counter(cells)
    return {cell.casefold(): cell for cell in sorted(counts, key=lambda cell: (counts[cell], cell))}


def _fold(cells: dict[str, str]) -> int | None:
    fold = re.fullmatch(r"(?:fold[-_ ]?)?([0-9]{1,9})(?:[.,]0+)?", cells.get("fold", "").casefold())
    if "fold" in cells and not fold:
        raise BadLabel(f"fold is not a whole number ({cells['fold']!r}; --columns=fold= ignores the column)")
    return int(fold[1]) if fold else None


def _box(cells: dict[str, str]) -> Box | None:
    edges = [cells.get(role, "") for role in (columns.SIZED if "width" in cells else columns.CORNERS)]
    if not any(edges):
        return None
    try:
        numbers = [float(edge.replace(",", ".")) for edge in edges]
    except ValueError:
        raise BadLabel(f"box is not four numbers ({', '.join(edges)})") from None
    box = Box.from_xywh(*numbers) if "width" in cells else Box(*numbers)
    if not all(_SMALLEST_BOX <= side < math.inf for side in (box.width, box.height)):
        raise BadLabel(f"box is too small or inside out ({', '.join(edges)}; give pixels, from the top left)")
    return box


def _check_ages_against_dates(origin: Path, table: dict[str, list[str]], age: str, given: columns.Roles) -> None:
    """Checks a sample of the ages against the dates. The column may hold codes, or each person's age today."""
    born, taken = ([name for name in table if columns.could_be(name, role, given)] for role in ("born", "taken"))
    if not born or not taken:
        return
    sample = list(zip(table[age], table[born[0]], table[taken[0]], strict=True))[:: 1 + len(table[age]) // 500]
    calendar, outliers = labels.Calendar(cell for row in sample for cell in row[1:]), []
    for label, birth, capture in sample:
        with contextlib.suppress(BadLabel, UserError):
            (low, high), years = labels.parse_label(label), calendar.age(birth, capture)
            if not low - 2 < years < (high or low) + 2:
                outliers.append(f"{label} where the dates give {years:g}")
    if len(outliers) > len(sample) / 10:
        raise UserError(
            f"In {origin}, the column {age!r} disagrees with the dates: it says {outliers[0]}, for example. "
            f"Choose with --columns='age={age}' or --columns='born={born[0]},taken={taken[0]}'."
        )


def _refuse_rounded_ids(origin: Path, photos: list[Photo]) -> None:
    if rounded := next((photo for photo in photos if subjects.is_rounded(photo.row.subject)), None):
        raise UserError(
            f"A spreadsheet has rounded the subject ids in {origin} ({rounded.row.subject} in {rounded.where}), so "
            "different people now share one. Copy the original ids again, into a column formatted as text."
        )


def _refuse_people_on_two_sides(origin: Path, photos: list[Photo]) -> None:
    examples: dict[str, dict[str, str]] = collections.defaultdict(dict)  # By person, then by side.
    for photo in photos:
        if (row := photo.row).subject:
            side = row.part if row.fold is None else f"fold {row.fold}"
            examples[row.person].setdefault(side, f"{row.subject!r} in {side} ({photo.where or row.path})")
    if leaks := [" and ".join(list(sides.values())[:3]) for sides in examples.values() if len(sides) > 1]:
        role = "split" if photos[0].row.fold is None else "fold"
        raise UserError(
            f"{origin} puts {wording.count_of(len(leaks), 'subject')} on two sides of its split, which would "
            f"inflate the score: {wording.some_of(leaks, 3)}. Keep each subject on one side, give different people "
            f"ids that differ in more than spelling, or pass --columns={role}= to have a split made."
        )
