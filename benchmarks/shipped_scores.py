"""Prints a model's errors, intervals and doubts on the test parts of prepared data sets, as Markdown.

    python benchmarks/shipped_scores.py aaf aaf_teens wiki fgnet fairface_test [--model=builtin] [--photos=DIR]...

The arguments are those of age_check.py. Labels that are ranges are scored for each group.
"""

import numpy as np
from age_check import arguments, decided

from faceage_jax.runtime import xla
from faceage_jax.scoring.predictions import Predictions
from faceage_jax.scoring.uncertainty import mae_interval
from faceage_jax.stored import model_folder


def show_years(name: str, own: Predictions) -> None:
    errors, ages, trusted = own.errors, own.labels[:, 0], own["trusted"]
    low, high = mae_interval(np.abs(errors), own.person_numbers()) or (np.nan, np.nan)
    covered = (own["low"] <= ages) & (ages <= own["high"])
    print(
        f"| {name}, {len(own):,} | {np.abs(errors).mean():.2f} ({low:.2f}-{high:.2f}) | {errors.mean():+.1f} "
        f"| {1 - trusted.mean():.0%} | {covered[trusted].mean():.1%} | {(own['high'] - own['low']).mean():.1f} |"
    )


def show_ranges(name: str, own: Predictions) -> None:
    groups = {name: np.full(len(own), True)}
    groups |= {value: column == value for column in own.groups.values() for value in np.unique(column)}
    print("\n| Photos | Estimate inside the labelled range |\n|---|---|")
    for title, rows in groups.items():
        print(f"| {title}, {rows.sum()} | {(own.errors[rows] == 0).mean():.0%} |")


def main() -> None:
    args = arguments(__doc__)
    model = model_folder.load(args.model)
    print("| Photos | MAE | Bias | Doubted or skipped | Coverage of the others | Mean width |\n" + "|---" * 6 + "|")
    for name in args.datasets:
        own = decided(model, name, args)
        (show_years if own.has_exact_age.all() else show_ranges)(name, own)
        if name.startswith("fgnet"):  # The odd-numbered people chose the settings.
            show_years("its even-numbered people", own.where(own["subject"].astype(int) % 2 == 0))


if __name__ == "__main__":
    with xla.compilation_cache():
        main()
