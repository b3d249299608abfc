"""`faceage compare` prints a comparison as a plain table, Markdown, LaTeX or JSON. It escapes the user's names.

`train` and `evaluate` print their tables with it too. A table of models and data sets has the key `datasets`.
"""

import argparse
import functools
import json
import re
from typing import Any

from faceage_jax import wording
from faceage_jax.experiments.comparing.compare import compare
from faceage_jax.experiments.comparing.finished_run import PARTS

Comparison = dict[str, Any]

_TITLES = {"mae": "MAE", "exact": "Exact (%)", "inside": "Inside the range (%)"}
_OTHERS = {"cs5": "CS(5) (%)", "one_off": "One-off (%)"}
_LATEX = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*`"}  # After a line break, [ and * would be its arguments.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"±": r"$\pm$", "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def run(args: argparse.Namespace) -> int:
    print(FORMATS[args.format](compare(args.workdirs, part=args.part)))
    return 0


def table(comparison: Comparison) -> str:
    rows = _cells(comparison)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*lines, "", *_notes(comparison), *_changes(comparison)])


def markdown(comparison: Comparison) -> str:
    def text(words: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", words)

    head, *rows = ("| " + " | ".join(map(text, row)) + " |" for row in _cells(comparison))
    rule = "|---" + "|--:" * (len(_cells(comparison)[0]) - 1) + "|"
    return "\n".join([head, rule, *rows, "", text(" ".join(_notes(comparison)))])


def latex(comparison: Comparison) -> str:
    def cell(words: str, column: int) -> str:
        return words.translate(_LATEX).replace("-", "$-$" if column else "-{}")

    head, *rows = _cells(comparison)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{' '.join(_notes(comparison)).translate(_LATEX)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(head) - 1)}}}",
        r"\hline",
        " & ".join(title.translate(_LATEX) for title in head) + r" \\",
        r"\hline",
        *(" & ".join(map(cell, row, range(len(row)))) + r" \\" for row in rows),
        r"\hline",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines)


FORMATS = {"table": table, "markdown": markdown, "latex": latex, "json": lambda result: json.dumps(result, indent=2)}


def _cells(comparison: Comparison) -> list[list[str]]:
    if "datasets" in comparison:
        return _cross_cells(comparison["datasets"])
    groups, figure = comparison["groups"], comparison["figure"]
    others = [key for key in _OTHERS if all(key in group for group in groups)]

    number, ends = functools.partial(_number, figure), functools.partial(_ends, figure)
    rows = [["Runs", "Seeds", _TITLES[figure], "SD", "95% interval", *map(_OTHERS.__getitem__, others)]]
    rows[0] += ["Difference", "95% interval"] * (len(groups) > 1)
    for group in groups:
        own = number(group["mean"]), number(group["sd"]), ends(group["interval"])
        row = [wording.one_line(group["name"]), str(len(group["runs"])), *own]
        row += [f"{100 * group[key]:.1f}" for key in others]
        difference = group["difference"] or {"mean": None, "interval": None}
        rows.append(row + [number(difference["mean"], "+"), ends(difference["interval"], "+")] * (len(groups) > 1))
    return rows


def _number(figure: str, value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{value:{sign}.2f}" if figure == "mae" else f"{100 * value:{sign}.1f}"


def _ends(figure: str, interval: list[float] | None, sign: str = "") -> str:
    return " to ".join(_number(figure, end, sign) for end in interval or ())


def _notes(comparison: Comparison) -> list[str]:
    if "datasets" in comparison:
        return _cross_notes(comparison["datasets"])
    part = PARTS[comparison["part"]]
    groups, drawn = comparison["groups"], " (synthetic faces)" * comparison["synthetic"]
    names: dict[str, list[str]] = {}  # The same photos may have been tested under several protocols.
    for group in groups:
        test = f"on {wording.one_line(group['dataset'])}{drawn}: {group['covers']}."
        names.setdefault(test, []).append(wording.one_line(group["name"]))
    notes = [part.title() + f" of {', '.join(own)}" * (len(names) > 1) + f" {test}" for test, own in names.items()]
    if part == "validation":
        notes.append("Validation scores are optimistic for an epoch or a setting that was chosen on them.")
    if unfinished := comparison.get("unfinished"):
        notes.append(f"A partial result. These trials have not finished: {wording.some_of(unfinished, 20)}.")
    if not comparison["paired"]:
        return [*notes, "There are no intervals, because a run has no validation.csv."]
    notes.append(
        f"SD is the standard deviation between seeds. Intervals allow for the choice of {part} people and seeds."
    )
    if len(groups) > 1:
        notes.append("Differences are each row minus the first, paired by photo.")
    if any(len(group["runs"]) == 1 for group in groups):
        notes.append("For a row with one seed, the interval does not include the variation between seeds.")
    return notes


def _changes(comparison: Comparison) -> list[str]:
    def listed(changes: dict[str, Any]) -> str:
        # Another backbone or head is listed first, because it says more than its fields.
        keys = sorted(changes, key=lambda key: (not key.endswith(".name"), changes[key] is None, key.count(".")))
        return wording.some_of([wording.one_line(f"{key}={changes[key]}") for key in keys], 4)

    later = comparison.get("groups", [])[1:]
    return [f"{wording.one_line(group['name'])} differs in {listed(group['differs_in'])}" for group in later]


def _cross_cells(columns: list[dict[str, Any]]) -> list[list[str]]:
    def title(column: dict[str, Any]) -> str:
        figures = dict.fromkeys(_TITLES[group["figure"]] for group in column["groups"] if "figure" in group)
        return f"{wording.one_line(column['dataset'])}: {' or '.join(figures) or 'no score'}"

    def cell(group: dict[str, Any]) -> str:
        if "skipped" in group:
            return "n/a"
        mean, sd = (_number(group["figure"], group[key]) for key in ("mean", "sd"))
        ends = _ends(group["figure"], group["interval"])
        return mean + f" ± {sd}" * bool(sd) + f" ({ends})" * bool(ends)

    rows = [["Model", "Seeds", *map(title, columns)]]
    for row in zip(*(column["groups"] for column in columns), strict=True):
        seeds = max(len(group.get("runs", ())) for group in row)
        rows.append([wording.one_line(row[0]["name"]), str(seeds), *map(cell, row)])
    return rows


def _cross_notes(columns: list[dict[str, Any]]) -> list[str]:
    notes = []
    for column in columns:
        dataset = wording.one_line(column["dataset"])
        if not column["same_photos"]:
            notes.append(
                f"The scores on {dataset} cover different photos, because a model leaves out those it has seen."
            )
        for group in column["groups"]:
            name = wording.one_line(group["name"])
            if "skipped" in group:
                notes.append(f"No score of {name} on {dataset}: {group['skipped']}")
            else:
                whose, drawn = f" of {name}" * (not column["same_photos"]), " (synthetic faces)" * group["synthetic"]
                notes.append(f"Test{whose} on {dataset}{drawn}: {group['covers']}.")
    return [
        *dict.fromkeys(notes),
        "Each cell has the mean, the standard deviation of several seeds, and a 95% interval.",
    ]
