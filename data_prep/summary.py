"""Reports what `prepare` keeps and leaves out: in warnings as it goes, and in a summary at the end."""

import collections
import logging
from collections.abc import Mapping
from typing import Any

from faceage_jax import wording
from faceage_jax.data.dataset import Row
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data_prep.source import Problem, Source, printable
from faceage_jax.errors import UserError

_SHOWN_OF_A_KIND = 5
_LONGEST_LINE = 400

log = logging.getLogger(__name__)


class Problems:
    """Collects the photos that are left out, and refuses a source with too many of them."""

    def __init__(self, total: int, max_bad_percent: float) -> None:
        self.found: list[Problem] = []
        self._faults: collections.Counter[str] = collections.Counter()
        self._total, self._max_bad_percent = total, max_bad_percent

    def add(self, problem: Problem) -> None:
        self.found.append(problem)
        if problem.expected:
            return
        kind = _short_reason(problem)
        self._faults[kind] += 1
        if self._faults[kind] <= _SHOWN_OF_A_KIND:
            line = ": ".join(filter(None, (problem.where, problem.path, problem.reason)))
            log.warning("Left out %s", printable(line)[:_LONGEST_LINE])
        elif self._faults[kind] == _SHOWN_OF_A_KIND + 1:
            log.warning("More photos are left out as %r. They are counted, but not listed here.", kind)

    def refuse_if_too_many(self) -> None:
        bad = self._faults.total()
        wanted = self._total - len(self.found) + bad
        if not wanted:
            raise UserError("The source lists no photo with a label. Nothing was stored.")
        if bad == wanted or 100 * bad > self._max_bad_percent * wanted:
            first = next(problem for problem in self.found if not problem.expected)
            raise UserError(
                f"{bad:,} of {wanted:,} photos are unusable ({_list_counts(self._faults)}); the limit is "
                f"{self._max_bad_percent:g}%. Nothing was stored. Fix them, starting with "
                f"{printable(first.where or first.path)}, or raise --max_bad_percent to continue without them."
            )


def _short_reason(problem: Problem) -> str:
    return problem.reason.partition(" (")[0]


def _list_counts(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{name}: {count:,}" for name, count in counts.items())


def summarise(rows: list[Row], graph: PhotoGraph, problems: list[Problem], source: Source) -> dict[str, Any]:
    labels_by_picture = collections.defaultdict(list)
    for row, picture in zip(rows, graph.picture.tolist(), strict=True):
        labels_by_picture[picture].append((row.age, row.age_to))
    copies = [labels for labels in labels_by_picture.values() if len(labels) > 1]
    parts = collections.Counter(row.part if row.fold is None else f"fold {row.fold}" for row in rows)
    return {
        "kept": len(rows),
        "dropped": dict(collections.Counter(map(_short_reason, problems)).most_common()),
        "left_out": [[p.where, p.path, p.reason] for p in problems if not p.expected],
        "left_out_of_test": [problem.path for problem in problems if problem.tested],
        "no_face": [row.path for row in rows if not row.face_found],
        "duplicate_groups": len(copies),
        "duplicate_files": sum(map(len, copies)),
        "duplicate_groups_disagreeing": sum(len(set(labels)) > 1 for labels in copies),
        "people": len({row.person for row in rows if row.subject}) or None,
        "ages": ", ".join(source.description.groups) or _ages(rows),
        "parts": {part: parts[part] for part in sorted(parts) if part},
        "columns": source.columns,
        "notes": source.notes,
    }


def _ages(rows: list[Row]) -> str:
    if rows[0].age is None:
        return "none (unlabelled)"
    lows, highs = zip(*(row.label for row in rows), strict=True)
    ranges = sum(row.age_to is not None for row in rows)
    detail = f"{ranges:,} of them as ranges" if ranges else f"mean {sum(lows) / len(lows):.1f}"
    return f"{min(lows):g} to {max(highs):g}, {detail}"


def describe(summary: dict[str, Any]) -> str:
    dropped, no_face = summary["dropped"], summary["no_face"]
    untested = summary.get("left_out_of_test", [])  # An earlier release did not store it.
    missing = f"{len(untested):,} of the dropped photos, so scores will not count them: {wording.some_of(untested, 10)}"
    duplicates = "0"
    if summary["duplicate_groups"]:
        duplicates = (
            f"{wording.count_of(summary['duplicate_groups'], 'group')} of identical files or near-copies "
            f"({summary['duplicate_files']:,} files; {summary['duplicate_groups_disagreeing']:,} of the groups "
            "disagree on the age), never put on two sides of a split"
        )
    lines = [
        *(("column", f"{name}: {role}") for name, role in summary["columns"].items()),
        ("kept", f"{summary['kept']:,}"),
        ("dropped", f"{sum(dropped.values()):,}" + (f" ({_list_counts(dropped)})" if dropped else "")),
        ("in test part", untested and missing),
        ("no face found", no_face and f"{len(no_face):,}, kept centre-cropped: {wording.some_of(no_face, 3)}"),
        ("duplicates", duplicates),
        ("people", f"{summary['people']:,}" if summary["people"] else "unknown, so splits are by photo"),
        ("ages", summary["ages"]),
        ("split", _list_counts(summary["parts"]) or "none given"),
        *(("note", note) for note in summary["notes"]),
    ]
    return printable("\n".join(f"  {name:<14} {value}" for name, value in lines if value))
