"""A user's own photos: from lines of cells, out of a table or of folder names, to labelled rows."""

import collections
import contextlib
import dataclasses
import math
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from faceage_jax import wording
from faceage_jax.data import subjects
from faceage_jax.data.dataset import Description, Row
from faceage_jax.data_prep import columns, dates, labels
from faceage_jax.data_prep.source import BadLabel, Photo, Problem, Source
from faceage_jax.data_prep.table import Line
from faceage_jax.errors import UserError
from faceage_jax.faces.choose import Box
from faceage_jax.faces.listing import Finder

_SMALLEST_BOX = 4  # Pixels.


def read(kind: str, origin: Path, root: Path, lines: Sequence[Line], given: columns.Roles, unlabelled: bool) -> Source:
    """`origin` is what the user named, and paths start at `root`."""
    if not lines:
        raise UserError(f"{origin} lists no photo. Nothing was stored.")
    table = {name: [line.cells[name] for line in lines if not line.fault] for name in lines[0].cells}
    roles = columns.assign(origin, table, given, unlabelled)
    role_of = {name: role for role, name in roles.items()}
    groups = [name for name in sorted(table) if name not in role_of and _is_group(name, table[name])]
    calendar = dates.Calendar(cell for role in ("born", "taken") if role in roles for cell in table[roles[role]])
    age_labels = labels.readable(table.get(roles.get("age", ""), ()))
    finder = Finder()
    if "age" in roles and "age" not in given:
        _refuse_ages_unlike_the_dates(origin, table, roles["age"], given)

    photos, problems = [], []
    for line in lines:
        cells = {role: line.cells[name] for role, name in roles.items()}
        path = cells["path"].replace("\\", "/") if kind == "csv" else cells["path"]
        try:
            if line.fault or not path:
                raise BadLabel(line.fault or "no path")
            row = _row(
                posixpath.normpath(path), cells, {name: line.cells[name] for name in groups}, calendar, age_labels
            )
            file, *others = finder.matches(root / path) or [root / path]
            if others:
                raise BadLabel(f"the path fits several files ({file} and {others[0]}; match its letter case)")
            photos.append(Photo(file, row, line.where, box=_box(cells)))
        except BadLabel as error:
            problems.append(Problem(line.where, path, str(error)))
        except dates.AmbiguousDates as error:
            raise UserError(
                f"{origin} does not show whether day or month comes first: in {line.where}, {error}. "
                "Write the dates as 2024-03-25, or save the table as .xlsx with them as dates."
            ) from None
    _refuse_rounded_ids(origin, photos)
    _refuse_people_on_two_sides(origin, photos)
    if "fold" in roles and len({photo.row.fold for photo in photos}) == 1:
        raise UserError(f"{origin} has one fold, which leaves nothing to train on. Ignore it with --columns=fold=.")

    protocol = "official" if roles.keys() & {"split", "fold"} else "holdout"
    description = Description(kind, protocol, groups=labels.age_groups(photo.row for photo in photos), public=False)
    shown = {name: role_of.get(name, "group" if name in groups else "unused") for name in table}
    return Source(description, _with_one_spelling_per_group(photos), problems, shown)


def _is_group(name: str, cells: Sequence[str]) -> bool:
    return any(cells) and name not in ("age", "subject")  # Those were declined as roles.


def _row(
    path: str, cells: dict[str, str], groups: dict[str, str], calendar: dates.Calendar, age_labels: set[labels.Label]
) -> Row:
    age = age_to = fold = None
    if "age" in cells:
        age, age_to = labels.parse_label(cells["age"], age_labels)
    elif "born" in cells:
        age = calendar.age(cells["born"], cells["taken"])
    if "subject" in cells and subjects.names_nobody(cells["subject"]):
        raise BadLabel(f"no subject ({cells['subject']!r} could be anyone, on either side of a split)")
    part = columns.PARTS.get(cells.get("split", "").casefold(), "")
    if "split" in cells and not part:
        raise BadLabel(f"split is not train, val or test ({cells['split']!r}; --columns=split= ignores the column)")
    if "fold" in cells:
        if not (number := re.fullmatch(r"(?:fold[-_ ]?)?([0-9]{1,9})(?:[.,]0+)?", cells["fold"].casefold())):
            raise BadLabel(f"fold is not a whole number ({cells['fold']!r}; --columns=fold= ignores the column)")
        fold = int(number[1])
    return Row(path, age, cells.get("subject", ""), part, fold, groups, age_to=age_to)


def _box(cells: dict[str, str]) -> Box | None:
    edges = [cells.get(role, "") for role in (columns.SIZED if "width" in cells else columns.CORNERS)]
    if not any(edges):
        return None
    try:
        x1, y1, x2, y2 = (float(edge.replace(",", ".")) for edge in edges)
    except ValueError:
        raise BadLabel(f"box is not four numbers ({', '.join(edges)})") from None
    if "width" in cells:
        x2, y2 = x1 + x2, y1 + y2
    if not all(_SMALLEST_BOX <= side < math.inf for side in (x2 - x1, y2 - y1)):
        raise BadLabel(f"box is too small or inside out ({', '.join(edges)}; give pixels, from the top left)")
    return x1, y1, x2, y2


def _refuse_ages_unlike_the_dates(origin: Path, table: dict[str, list[str]], age: str, given: columns.Roles) -> None:
    """A column named age may hold codes, or each person's age today."""
    born, taken = ([name for name in table if columns.could_be(name, role, given)] for role in ("born", "taken"))
    if not born or not taken:
        return
    sample = list(zip(table[age], table[born[0]], table[taken[0]], strict=True))[:: 1 + len(table[age]) // 500]
    calendar, unlike = dates.Calendar(cell for row in sample for cell in row[1:]), []
    for label, birth, capture in sample:
        with contextlib.suppress(BadLabel, dates.AmbiguousDates):
            (low, high), years = labels.parse_label(label), calendar.age(birth, capture)
            if not low - 2 < years < (high or low) + 2:
                unlike.append(f"{label} where the dates give {years:g}")
    if len(unlike) > len(sample) / 10:
        raise UserError(
            f"In {origin}, the column {age!r} disagrees with the dates: it says {unlike[0]}, for example. "
            f"Choose with --columns='age={age}' or --columns='born={born[0]},taken={taken[0]}'."
        )


def _refuse_rounded_ids(origin: Path, photos: list[Photo]) -> None:
    if rounded := next((photo for photo in photos if subjects.is_rounded(photo.row.subject)), None):
        raise UserError(
            f"A spreadsheet has rounded the subject ids in {origin} ({rounded.row.subject} in {rounded.where}), so "
            "different people now share one. Take the ids from their origin again, into a column formatted as text."
        )


def _refuse_people_on_two_sides(origin: Path, photos: list[Photo]) -> None:
    first_on_side: dict[str, dict[str, Photo]] = collections.defaultdict(dict)
    for photo in photos:
        if (row := photo.row).subject:
            first_on_side[row.person].setdefault(row.part if row.fold is None else f"fold {row.fold}", photo)
    leaks = [
        " and ".join(
            f"{photo.row.subject!r} in {side} ({photo.where or photo.row.path})"
            for side, photo in list(sides.items())[:3]
        )
        for sides in first_on_side.values()
        if len(sides) > 1
    ]
    if leaks:
        role = "split" if photos[0].row.fold is None else "fold"
        raise UserError(
            f"{origin} puts {wording.count_of(len(leaks), 'subject')} on two sides of its split, which would "
            f"flatter the score: {wording.some_of(leaks, 3)}. Keep each subject on one side, give different people "
            f"ids that differ in more than spelling, or pass --columns={role}= to have a split made."
        )


def _with_one_spelling_per_group(photos: list[Photo]) -> list[Photo]:
    """`F` and `f` are one group, under the commoner spelling."""
    counts = collections.Counter(item for photo in photos for item in photo.row.groups.items())
    spelling = {(name, value.casefold()): value for name, value in sorted(counts, key=lambda i: (counts[i], i))}

    def respelt(row: Row) -> Row:
        groups = {name: spelling[name, value.casefold()] for name, value in row.groups.items()}
        return dataclasses.replace(row, groups=groups)

    return [dataclasses.replace(photo, row=respelt(photo.row)) for photo in photos]
