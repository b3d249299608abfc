"""The summary that `prepare` stores and prints."""

import collections
from collections.abc import Mapping
from typing import Any

from faceage_jax import wording
from faceage_jax.data.dataset import Row
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data_prep.source import Problem, Source, printable


def short_reason(problem: Problem) -> str:
    return problem.reason.partition(" (")[0]


def list_counts(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{name}: {count:,}" for name, count in counts.items())


def summarise(rows: list[Row], graph: PhotoGraph, problems: list[Problem], source: Source) -> dict[str, Any]:
    by_picture = collections.defaultdict(list)
    for index, picture in enumerate(graph.picture.tolist()):
        by_picture[picture].append(index)
    copies = [group for group in by_picture.values() if len(group) > 1]
    labels = [(row.age, row.age_to) for row in rows]
    parts = collections.Counter(row.part if row.fold is None else f"fold {row.fold}" for row in rows)
    return {
        "kept": len(rows),
        "dropped": dict(collections.Counter(map(short_reason, problems)).most_common()),
        "left_out": [[p.where, p.path, p.reason] for p in problems if not p.expected],
        "no_face": [row.path for row in rows if not row.face_found],
        "duplicate_groups": len(copies),
        "duplicate_files": sum(map(len, copies)),
        "duplicate_groups_disagreeing": sum(len({labels[index] for index in group}) > 1 for group in copies),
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
        ("dropped", f"{sum(dropped.values()):,}" + (f" ({list_counts(dropped)})" if dropped else "")),
        ("no face found", no_face and f"{len(no_face):,}, kept centre-cropped: {wording.some_of(no_face, 3)}"),
        ("duplicates", duplicates),
        ("people", f"{summary['people']:,}" if summary["people"] else "unknown, so splits are by photo"),
        ("ages", summary["ages"]),
        ("split", list_counts(summary["parts"]) or "none given"),
        *(("note", note) for note in summary["notes"]),
    ]
    return printable("\n".join(f"  {name:<14} {value}" for name, value in lines if value))
