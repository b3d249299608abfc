"""Writes CSV files whose text is escaped, so that a spreadsheet does not run it as a formula."""

import csv
import io
from typing import Any

from etils import epath

from faceage_jax.io import files

_RISKY = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


def as_text(cell: str) -> str:
    return f"'{cell}" if cell.startswith(_RISKY) else cell


def from_text(cell: str) -> str:
    return cell.removeprefix("'")


def write(path: epath.Path, columns: dict[str, list[Any]], private: bool = False) -> None:
    text = io.StringIO()
    rows = (columns, *zip(*columns.values(), strict=True))
    csv.writer(text).writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    files.write_atomically(path, text.getvalue(), private)
