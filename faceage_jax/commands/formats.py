"""`faceage predict`'s three output formats, each written a photo or a video at a time."""

import csv
import dataclasses
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from faceage_jax import spreadsheet, wording
from faceage_jax.inference.answers import Age, Face, Skipped, Track
from faceage_jax.stored.model_info import ModelInfo

_BOX, _OF_A_TRACK = ("x", "y", "width", "height"), ("first_second", "last_second", "frames")


@dataclasses.dataclass(frozen=True)
class Outcome:
    path: str
    answers: Sequence[Face] | Sequence[Track] = ()
    skipped: Sequence[Skipped] = ()
    error: str | None = None
    video: bool = False


Writer = Callable[[Outcome], None]


def field_names(model: ModelInfo, at_least: Sequence[int]) -> list[str]:
    in_years = ["age", "low", "high", "calibrated", *(f"p_at_least_{age}" for age in dict.fromkeys(at_least))]
    return in_years * (not model.scale.groups) + ["group"] * bool(model.groups)


def jsonl(names: list[str]) -> Writer:
    def write(outcome: Outcome) -> None:
        if outcome.video:
            found = {"tracks": [_fields(track, [*_OF_A_TRACK, "box", *names, "doubt"]) for track in outcome.answers]}
        else:
            own = ["box", *names, "doubt", "face_found", "score", "landmarks"]
            found = {
                "faces": [_fields(face, own + ["embedding"] * _has(face, "embedding")) for face in outcome.answers]
            }
        found["skipped"] = [
            _fields(one, ["box", "reason", *_OF_A_TRACK[:2] * outcome.video]) for one in outcome.skipped
        ]
        print(json.dumps({"path": outcome.path, **({"error": outcome.error} if outcome.error else found)}))

    return write


def comma_separated(names: list[str]) -> Writer:
    """A row for each face. A photo without one still gets a row, so that none goes missing unnoticed."""
    more = ["doubt", "face_found", "score", *_OF_A_TRACK]
    rows = csv.DictWriter(sys.stdout, ["path", "face", *_BOX, *names, "error", "skipped", *more])
    rows.writeheader()

    def write(outcome: Outcome) -> None:
        def row(one: Any, **own: object) -> None:
            rows.writerow(path | dict(zip(_BOX, one.box, strict=True)) | _fields(one, names + more) | own)

        path: dict[str, Any] = {"path": spreadsheet.as_text(outcome.path)}
        for number, face in enumerate(outcome.answers, start=1):
            row(face, face=number)
        for skipped in outcome.skipped:
            row(skipped, skipped=skipped.reason)
        if not (outcome.answers or outcome.skipped):
            rows.writerow(path | {"error": outcome.error})

    return write


def table(names: list[str]) -> Writer:
    names = [name for name in names if name != "calibrated"]  # Said once of the model, and of a face in its note.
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


def _has(face: Age, name: str) -> bool:
    return getattr(face, name, None) is not None


def _fields(face: Any, names: Sequence[str]) -> dict[str, Any]:
    chances = {f"p_at_least_{age}": chance for age, chance in (getattr(face, "p_at_least", None) or {}).items()}
    values = {name: chances.get(name, getattr(face, name, None)) for name in names}
    return {
        name: np.round(np.float64(value), 1 if name == "landmarks" else 4).tolist()
        if isinstance(value, float | np.ndarray)
        else value
        for name, value in values.items()
    }
