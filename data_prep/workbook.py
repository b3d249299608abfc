"""Reads the visible sheets of a workbook as text."""

import io
import itertools
import re
import string
import zipfile
import zlib
from pathlib import Path

import python_calamine
from etils import epath

from faceage_jax.errors import UserError

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
NumberedRow = tuple[int, list[str]]

_CELL = rb"<(?:\w+:)?c(?=[\s>])(?![^>]*/>)"  # In the XML of an .xlsx file, the start of a cell that is not empty.
_ADDRESSED_CELL = re.compile(rb"(%b[^>]*?\sr=.)([A-Z]{1,3})([0-9]+)" % _CELL)
_COLUMNS = ["".join(name).encode() for n in (1, 2, 3) for name in itertools.product(string.ascii_uppercase, repeat=n)]
_LARGE_AREA = 1_000_000  # Cells.


def sheets_of(path: Path | epath.Path) -> dict[str, list[NumberedRow]]:
    try:
        content, row_numbers = _compacted(path.read_bytes())
        workbook = python_calamine.load_workbook(io.BytesIO(content))
        sheets = {
            sheet.name: workbook.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(skip_empty_area=False)
            for sheet in workbook.sheets_metadata
            if sheet.visible == python_calamine.SheetVisibleEnum.Visible
        }
    except (python_calamine.CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is not a readable workbook ({error}). Save it again, without a password.") from error
    return {
        name: list(zip(row_numbers or itertools.count(1), (list(map(_text, row)) for row in rows), strict=False))
        for name, rows in sheets.items()
    }


def _text(value: object) -> str:
    # A workbook keeps 15 digits, so a longer number shows as the rounded one that it is.
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _compacted(content: bytes) -> tuple[bytes, list[int]]:
    """Takes the empty rows and columns out of a large .xlsx file, and gives the numbers of the rows that remain.

    Calamine allocates the whole rectangle up to the last cell, so one stray cell can cost gigabytes.
    """
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return content, []
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist() if name.endswith((".xml", ".rels"))}
    sheets = [name for name in parts if name.startswith("xl/worksheets/")]
    xml = b"".join(parts[name] for name in sheets)
    rows = sorted({int(cell[3]) for cell in _ADDRESSED_CELL.finditer(xml)})
    used = {cell[2] for cell in _ADDRESSED_CELL.finditer(xml)}
    columns = [name for name in _COLUMNS if name in used]
    has_implied_addresses = re.search(rb"%b(?![^>]*\sr=)" % _CELL, xml)
    if not rows or has_implied_addresses or rows[-1] * (1 + _COLUMNS.index(columns[-1])) < _LARGE_AREA:
        return content, []
    new_row = {row: b"%d" % number for number, row in enumerate(rows, start=1)}
    new_column = dict(zip(columns, _COLUMNS, strict=False))
    for name in sheets:
        parts[name] = _ADDRESSED_CELL.sub(
            lambda cell: cell[1] + new_column[cell[2]] + new_row[int(cell[3])], parts[name]
        )
    with zipfile.ZipFile(compact := io.BytesIO(), "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    return compact.getvalue(), rows
