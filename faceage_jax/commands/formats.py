"""Prints the results of `faceage predict` as a table, JSON lines or CSV, one input file at a time."""

import csv
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from faceage_jax import wording
from faceage_jax.inference.answers import Face, Skipped, Track
from faceage_jax.io import spreadsheet
from faceage_jax.stored.model_info import ModelInfo

_BOX, _TIMES = ("x", "y", "width", "height"), ("first_second", "last_second")


class Outcome(NamedTuple):
    """The result for one photo or video."""

    path: str
    answers: Sequence[Face] | Sequence[Track] = ()
    skipped: Sequence[Skipped] = ()
    error: str | None = None
    video: bool = False


Writer = Callable[[Outcome], None]


def field_names(model: ModelInfo, at_least: Sequence[int]) -> list[str]:
    """Returns the fields in which this model gives an age."""
    in_years = ["age", "low", "high", "calibrated", *(f"p_at_least_{age}" for age in dict.fromkeys(at_least))]
    return in_years * (not model.scale.groups) + ["group"] * bool(model.groups)


def json_record(outcome: Outcome, names: list[str]) -> dict[str, Any]:
    if outcome.error:
        return {"path": outcome.path, "error": outcome.error}
    if outcome.video:
        key, own = "tracks", [*_TIMES, "frames", "box", *names, "doubt"]
    else:
        embedding = any(isinstance(face, Face) and face.embedding is not None for face in outcome.answers)
        key, own = "faces", ["box", *names, "doubt", "face_found", "score", "landmarks", *["embedding"] * embedding]
    skipped = [_fields(one, ["box", "reason", *_TIMES * outcome.video]) for one in outcome.skipped]
    return {"path": outcome.path, key: [_fields(answer, own) for answer in outcome.answers], "skipped": skipped}


def jsonl(names: list[str]) -> Writer:
    return lambda outcome: print(json.dumps(json_record(outcome, names)))


def comma_separated(names: list[str]) -> Writer:
    """Writes a row for each face. A file without a face gets a row too, so that no file goes missing unnoticed."""
    more = ["doubt", "face_found", "score", *_TIMES, "frames"]
    rows = csv.DictWriter(sys.stdout, ["path", "face", *_BOX, *names, "error", "skipped", *more])
    rows.writeheader()

    def cells(one: Any) -> dict[str, Any]:
        return dict(zip(_BOX, one.box, strict=True)) | _fields(one, names + more)

    def write(outcome: Outcome) -> None:
        found = [cells(face) | {"face": number} for number, face in enumerate(outcome.answers, start=1)]
        found += [cells(skipped) | {"skipped": skipped.reason} for skipped in outcome.skipped]
        rows.writerows(row | {"path": spreadsheet.as_text(outcome.path)} for row in found or [{"error": outcome.error}])

    return write


def table(names: list[str]) -> Writer:
    names = [name for name in names if name != "calibrated"]  # The warning and the note column give this.
    widths, dashes = [max(len(name), 6) for name in names], ["-"] * len(names)

    def line(cells: list[str], box: str, note: str, path: str) -> None:
        print(*map(str.rjust, cells, widths), box.ljust(19), note.ljust(24), path, sep="  ")

    def write(outcome: Outcome) -> None:
        def row(cells: list[str], face: Any, note: str) -> None:
            when = f" at {face.first_second:.1f}-{face.last_second:.1f} s" if outcome.video else ""
            line(cells, ",".join(map(str, face.box)), note, path + when)

        path = wording.one_line(outcome.path, 4096 if not outcome.error else 160)
        for face in outcome.answers:
            values = _fields(face, names).items()
            cells = [value if name == "group" else f"{value:.{3 if name[0] == 'p' else 1}f}" for name, value in values]
            row(cells, face, face.doubt or "")
        for skipped in outcome.skipped:
            row(dashes, skipped, skipped.reason)
        if not (outcome.answers or outcome.skipped):
            line(dashes, "unreadable" if outcome.error else "no face", "", path)

    line(names, "x,y,width,height", "note", "path")
    return write


FORMATS = {"table": table, "jsonl": jsonl, "csv": comma_separated}


def _fields(face: Any, names: Sequence[str]) -> dict[str, Any]:
    """Returns the named fields of a face, rounded. A field that the face lacks is None."""
    probabilities = {f"p_at_least_{age}": p for age, p in (getattr(face, "p_at_least", None) or {}).items()}
    values = {name: probabilities.get(name, getattr(face, name, None)) for name in names}
    for name, value in values.items():
        if isinstance(value, float | np.ndarray):
            values[name] = np.round(np.float64(value), 1 if name == "landmarks" else 4).tolist()
    return values
