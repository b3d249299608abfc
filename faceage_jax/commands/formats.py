"""`faceage predict`'s three output formats, each written a photo at a time."""

import csv
import json
import sys
from collections.abc import Callable
from typing import Any

from faceage_jax import spreadsheet
from faceage_jax.inference.estimator import Face, Result
from faceage_jax.stored.model_folder import SavedModel

Writer = Callable[[Result], None]


def field_names(model: SavedModel, at_least: int | None) -> list[str]:
    in_years = ["age", "low", "high", "calibrated", *([] if at_least is None else [f"p_at_least_{at_least}"])]
    return in_years * (not model.architecture.scale.groups) + ["group"] * bool(model.groups)


def jsonl(names: list[str]) -> Writer:
    def write(result: Result) -> None:
        faces = [{"box": face.box, **_fields(face, names)} for face in result.faces]
        print(json.dumps({"path": result.path, **({"error": result.error} if result.error else {"faces": faces})}))

    return write


def comma_separated(names: list[str]) -> Writer:
    """A row for each face. A photo without one still gets a row, so that none goes missing unnoticed."""
    box = ("x", "y", "width", "height")
    rows = csv.DictWriter(sys.stdout, ["path", "face", *box, *names, "error"])
    rows.writeheader()

    def write(result: Result) -> None:
        path = spreadsheet.as_text(result.path or "")
        for number, face in enumerate(result.faces, start=1):
            rows.writerow(
                {"path": path, "face": number, **dict(zip(box, face.box, strict=True)), **_fields(face, names)}
            )
        if not result.faces:
            rows.writerow({"path": path, "error": result.error})

    return write


def table(names: list[str]) -> Writer:
    names = [name for name in names if name != "calibrated"]  # Said once, on standard error.
    widths = [max(len(name), 6) for name in names]

    def line(cells: list[str], box: str, path: str) -> None:
        print(*(cell.rjust(width) for cell, width in zip(cells, widths, strict=True)), box.ljust(19), path, sep="  ")

    def write(result: Result) -> None:
        path = printable(result.path or "")
        for face in result.faces:
            values = _fields(face, names).items()
            cells = [value if name == "group" else f"{value:.{3 if name[0] == 'p' else 1}f}" for name, value in values]
            line(cells, ",".join(map(str, face.box)), path)
        if not result.faces:
            line(["-"] * len(names), "unreadable" if result.error else "no face", path)

    line(names, "x,y,width,height", "path")
    return write


FORMATS = {"table": table, "jsonl": jsonl, "csv": comma_separated}


def printable(path: str) -> str:
    """A file name can hold line breaks and terminal escapes."""
    return path if path.isprintable() else ascii(path)


def _fields(face: Face, names: list[str]) -> dict[str, Any]:
    values = {name: getattr(face, "p_at_least" if name.startswith("p_at_least") else name) for name in names}
    return {name: round(value, 4) if isinstance(value, float) else value for name, value in values.items()}
