"""Reads a table of labels, as people and spreadsheets save it."""

import csv
import io
import itertools
import operator
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import bs4
from etils import epath

from faceage_jax import wording
from faceage_jax.data_prep import workbook
from faceage_jax.data_prep.workbook import NumberedRow
from faceage_jax.errors import UserError

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50  # Rows; those above the header are a title.
_PADDING = "\0\u200b\ufeff\u200e\u200f\u2060\u00a0 \t\r\n"


class Line(NamedTuple):
    where: str
    cells: dict[str, str]  # By lower-case column name.
    fault: str  # Why its cells cannot be matched to the columns, if they can't.


class _Candidate(NamedTuple):
    """A row that may be the header."""

    number: int
    names: list[str]
    rows: Iterable[NumberedRow]  # The rows below it. They are parsed only if this is the header.
    sheet: str = ""


def read_table(
    path: Path | epath.Path,
    required: tuple[str, ...],
    serves_as: Callable[[str, str], bool] = operator.eq,
    remedy: str = "Give the columns those names.",
) -> Iterator[Line]:
    """Yields the rows below the header, which is the first row with a name that `serves_as` each of `required`."""
    try:
        candidates = list(_in_workbook(path) if path.suffix.lower() in workbook.SUFFIXES else _in_text(path))
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror or error}). Pass the path of the table.") from error

    def found(candidate: _Candidate) -> int:
        return sum(any(serves_as(name, wanted) for name in candidate.names) for wanted in required)

    headers = [candidate for candidate in candidates if found(candidate) == len(required)]
    if not headers:
        nearest = max(candidates, key=lambda row: (found(row), len(row.names)), default=None)
        seen = f"row {nearest.number} has {repr(nearest.names)[1:-1][:200]}" if nearest else "it is empty"
        raise UserError(f"{path} has no header row with the columns {', '.join(required)}; {seen}. {remedy}")
    if len(sheets := sorted({header.sheet for header in headers})) > 1:
        raise UserError(f"{path} has labels on the sheets {wording.some_of(sheets)}. Merge them, or hide all but one.")
    return _lines(path, min(headers, key=lambda row: (row.number, -len(row.names))))


def _lines(path: Path | epath.Path, header: _Candidate) -> Iterator[Line]:
    names = header.names
    if repeated := sorted({name for name in names if name and names.count(name) > 1}):
        raise UserError(f"{path} has more than one column named {repeated[0]!r}. Rename or remove one.")
    width = len(names) if header.sheet else None  # In a workbook no cell can slip, so those beside the table are notes.
    rows = [
        (number, cells)
        for number, raw in header.rows
        if any(raw) and any(cells := list(map(_trimmed, raw[:width]))) and _names(cells) != names
    ]
    # A row of another length has a cell too many or too few somewhere, and nothing shows where.
    usual = statistics.mode([len(cells) for _, cells in rows] or [0])
    for number, cells in rows:
        named = {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name}
        fits = len(cells) in (len(names), usual) and not any(cells[len(names) :])
        fault = "" if fits else f"cells don't match the columns ({len(cells)} for {len(names)})"
        yield Line(f"row {number}", named, fault)


def _in_text(path: Path | epath.Path) -> Iterator[_Candidate]:
    text = bs4.UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup
    lines = io.StringIO(text, newline=None).readlines()
    for number, line in enumerate(lines[:_HEADER_WITHIN], start=1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
            if names := _names(cells):
                yield _Candidate(number, names, _split(path, lines, number, separator, len(names)))


def _split(path: Path | epath.Path, lines: list[str], number: int, separator: str, width: int) -> Iterator[NumberedRow]:
    try:
        for cells in csv.reader(lines[number:], delimiter=separator, skipinitialspace=True, strict=True):
            # A note may run over lines, but two stray quotes would swallow the rows between them.
            if any("\n" in cell and cell.count(separator) >= width - 1 for cell in cells):
                raise csv.Error("a quoted cell holds whole rows")
            number += 1
            yield number, cells
    except csv.Error as error:
        raise UserError(f"{path} has a stray quote in row {number + 1} ({error}). Correct that row.") from error


def _in_workbook(path: Path | epath.Path) -> Iterator[_Candidate]:
    for sheet, rows in workbook.sheets_of(path).items():
        for below, (number, cells) in enumerate(rows[:_HEADER_WITHIN], start=1):
            if names := _names(cells):
                yield _Candidate(number, names, itertools.islice(rows, below, None), sheet)


def _trimmed(cell: str) -> str:
    return cell.strip().strip(_PADDING)


def _names(cells: list[str]) -> list[str]:
    names = [_trimmed(cell).casefold() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
