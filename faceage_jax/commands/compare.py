"""`faceage compare` prints a comparison as a plain table, Markdown, LaTeX or JSON. It escapes the user's names."""

import argparse
import json
import re
from typing import Any

from faceage_jax import wording
from faceage_jax.experiments.comparing.compare import compare

Comparison = dict[str, Any]

_TITLES = {"mae": "MAE", "exact": "Exact (%)", "inside": "Inside the range (%)"}
_OTHERS = {"cs5": "CS(5) (%)", "one_off": "One-off (%)"}
_LATEX = str.maketrans(
    {character: "\\" + character for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*`"}  # After a line break, [ and * would be its arguments.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def run(args: argparse.Namespace) -> int:
    print(FORMATS[args.format](compare(args.workdirs)))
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
    groups, figure = comparison["groups"], comparison["figure"]
    others = [key for key in _OTHERS if all(key in group for group in groups)]

    def number(value: float | None, sign: str = "") -> str:
        return "" if value is None else f"{value:{sign}.2f}" if figure == "mae" else f"{100 * value:{sign}.1f}"

    def ends(interval: list[float] | None, sign: str = "") -> str:
        return " to ".join(number(end, sign) for end in interval or ())

    rows = [["Runs", "Seeds", _TITLES[figure], "SD", "95% interval", *map(_OTHERS.__getitem__, others)]]
    rows[0] += ["Difference", "95% interval"] * (len(groups) > 1)
    for group in groups:
        own = number(group["mean"]), number(group["sd"]), ends(group["interval"])
        row = [wording.one_line(group["name"]), str(len(group["runs"])), *own]
        row += [f"{100 * group[key]:.1f}" for key in others]
        difference = group["difference"] or {"mean": None, "interval": None}
        rows.append(row + [number(difference["mean"], "+"), ends(difference["interval"], "+")] * (len(groups) > 1))
    return rows


def _notes(comparison: Comparison) -> list[str]:
    groups, drawn = comparison["groups"], " (synthetic faces)" * comparison["synthetic"]
    names: dict[str, list[str]] = {}  # The same photos may have been tested under several protocols.
    for group in groups:
        test = f"on {wording.one_line(group['dataset'])}{drawn}: {group['covers']}."
        names.setdefault(test, []).append(wording.one_line(group["name"]))
    notes = [f"Test of {', '.join(own)} {test}" if len(names) > 1 else f"Test {test}" for test, own in names.items()]
    notes.append("SD is the standard deviation between seeds. Intervals allow for the choice of test people and seeds.")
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

    later = comparison["groups"][1:]
    return [f"{wording.one_line(group['name'])} differs in {listed(group['differs_in'])}" for group in later]
