"""Prints the results of `faceage predict` as a table, JSON lines or CSV, one input file at a time."""

import csv
import dataclasses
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
_CHECK_COLUMNS = {"age_check": "result", "age_check_reason": "reason", "challenge_age": "challenge_age"}


class Outcome(NamedTuple):
    """The result for one photo or video."""

    path: str
    answers: Sequence[Face] | Sequence[Track] = ()
    skipped: Sequence[Skipped] = ()
    error: str | None = None
    video: bool = False

    @property
    def age_check(self) -> dict[str, Any]:
        """Returns the fields of the file's age check, or none if no check was asked for."""
        check = getattr(self.answers, "age_check", None)
        return {} if check is None else dataclasses.asdict(check)


Writer = Callable[[Outcome], None]


def field_names(model: ModelInfo, at_least: Sequence[int]) -> list[str]:
    """Returns the fields in which this model gives an age."""
    in_years = ["age", "low", "high", "calibrated", *(f"p_at_least_{age}" for age in dict.fromkeys(at_least))]
    return in_years * (not model.scale.groups) + ["group"] * bool(model.groups)


def json_record(outcome: Outcome, names: list[str]) -> dict[str, Any]:
    check = {"age_check": outcome.age_check} if outcome.age_check else {}
    if outcome.error:
        return {"path": outcome.path, "error": outcome.error} | check
    if outcome.video:
        key, own = "tracks", [*_TIMES, "frames", "box", *names, "doubt"]
    else:
        embedding = any(isinstance(face, Face) and face.embedding is not None for face in outcome.answers)
        key, own = "faces", ["box", *names, "doubt", "face_found", "score", "landmarks", *["embedding"] * embedding]
    skipped = [_fields(one, ["box", "reason", *_TIMES * outcome.video]) for one in outcome.skipped]
    answers = [_fields(answer, own) for answer in outcome.answers]
    return {"path": outcome.path, key: answers, "skipped": skipped} | check


def jsonl(names: list[str], checked: bool) -> Writer:
    return lambda outcome: print(json.dumps(json_record(outcome, names)))


def comma_separated(names: list[str], checked: bool) -> Writer:
    """Writes a row for each face. A file without a face gets a row too, so that no file goes missing unnoticed."""
    more = ["doubt", "face_found", "score", *_TIMES, "frames"]
    check = _CHECK_COLUMNS if checked else {}
    rows = csv.DictWriter(sys.stdout, ["path", "face", *_BOX, *names, "error", "skipped", *more, *check])
    rows.writeheader()

    def cells(one: Any) -> dict[str, Any]:
        return dict(zip(_BOX, one.box, strict=True)) | _fields(one, names + more)

    def write(outcome: Outcome) -> None:
        found = [cells(face) | {"face": number} for number, face in enumerate(outcome.answers, start=1)]
        found += [cells(skipped) | {"skipped": skipped.reason} for skipped in outcome.skipped]
        shared = {column: outcome.age_check[field] for column, field in check.items()}
        shared["path"] = spreadsheet.as_text(outcome.path)
        rows.writerows(row | shared for row in found or [{"error": outcome.error}])

    return write


def table(names: list[str], checked: bool) -> Writer:
    names = [name for name in names if name != "calibrated"]  # The warning and the note column give this.
    widths, dashes = [max(len(name), 6) for name in names], ["-"] * len(names)

    def line(cells: list[str], box: str, note: str, check: str, path: str) -> None:
        words = [box.ljust(19), note.ljust(24), *[check.ljust(52)] * checked]
        print(*map(str.rjust, cells, widths), *words, path, sep="  ")

    def write(outcome: Outcome) -> None:
        def row(cells: list[str], face: Any, note: str) -> None:
            when = f" at {face.first_second:.1f}-{face.last_second:.1f} s" if outcome.video else ""
            line(cells, ",".join(map(str, face.box)), note, check, path + when)

        path = wording.one_line(outcome.path, 4096 if not outcome.error else 160)
        check = "{result}: {reason} ({challenge_age})".format(**outcome.age_check) if checked else ""
        for face in outcome.answers:
            values = _fields(face, names).items()
            cells = [value if name == "group" else f"{value:.{3 if name[0] == 'p' else 1}f}" for name, value in values]
            row(cells, face, face.doubt or "")
        for skipped in outcome.skipped:
            row(dashes, skipped, skipped.reason)
        if not (outcome.answers or outcome.skipped):
            line(dashes, "unreadable" if outcome.error else "no face", "", check, path)

    line(names, "x,y,width,height", "note", "age_check", "path")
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
