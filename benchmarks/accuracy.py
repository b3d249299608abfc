"""The manual's accuracy figures: seeds on FG-NET, the papers' claims on UTKFace, and five folds of FG-NET.

    python benchmarks/accuracy.py FOLDER [PATTERN...]

It runs the experiments whose names match a pattern, such as '*' or 'ca_xtree-fgnet-*', and then reports on
all that FOLDER holds. The same command resumes. Prepare `fgnet`, `fgnet_holdout` and `utkface_holdout` first.
"""

import argparse
import csv
import fnmatch
import subprocess
import sys
from collections.abc import Iterator

import numpy as np
from etils import epath

from faceage_jax import files
from faceage_jax.scoring import results
from faceage_jax.scoring.uncertainty import bootstrap_interval

MODELS = {"abc_swin": "abc_swin:size=tiny,res=112", "ca_xtree": "ca_xtree:res=112"}
SEEDS = (0, 1, 2)
# Another seed shows how large a difference chance alone makes.
CHANGES = {
    "abc_swin": {"no_branch": "model.abc_swin.branch=false", "other_seed": "seed=1"},
    "ca_xtree": {
        "no_attention": "model.resnext.attention=off",
        "softmax": "model.head=softmax",
        "other_seed": "seed=1",
    },
}


def experiments() -> Iterator[tuple[str, list[str]]]:
    for model, config in MODELS.items():
        for seed in SEEDS:
            yield f"{model}-fgnet-{seed}", ["train", f"--config={config},dataset=fgnet_holdout,epochs=15,seed={seed}"]
        on_utkface = ["train", f"--config={config},dataset=utkface_holdout,epochs=2"]
        yield f"{model}-utkface", on_utkface
        for change, setting in CHANGES[model].items():
            yield f"{model}-utkface-{change}", [*on_utkface, f"--config.{setting}"]
        yield f"{model}-kfold", ["evaluate", f"--config={config},dataset=fgnet,protocol=kfold,epochs=15"]


def paired_difference(changed: epath.Path, whole: epath.Path) -> str:
    one, other = (
        list(csv.DictReader((run / results.PREDICTIONS).read_text().splitlines())) for run in (changed, whole)
    )
    assert [row["dataset_row"] for row in one] == [row["dataset_row"] for row in other], "They scored different photos."
    errors = [[abs(float(row["predicted_age"]) - float(row["age"])) for row in rows] for rows in (one, other)]
    differences = np.subtract(errors[0], errors[1])
    low, high = bootstrap_interval(differences, np.arange(len(one))) or (np.nan, np.nan)  # UTKFace names nobody.
    return f"{differences.mean():+.2f} ({low:+.2f} to {high:+.2f})"


def report(folder: epath.Path) -> None:
    stored = {name: folder / name / results.METRICS for name, _ in experiments()}
    done = {name: files.read_json(path) for name, path in stored.items() if path.exists()}
    for name, metrics in done.items():
        test, (low, high) = metrics["test"], metrics["test"]["mae_interval"]
        validation = f"validation {metrics['validation']['mae']:.2f}, " if "validation" in metrics else ""
        print(
            f"{name}: {validation}test {test['mae']:.2f} ({low:.2f}-{high:.2f}) on {test['count']} photos, "
            f"CS(5) {test['cs5']:.1%}, coverage {test['coverage']:.1%}"
        )
    for model in MODELS:
        errors = [done[name]["test"]["mae"] for name in fnmatch.filter(done, f"{model}-fgnet-*")]
        if len(errors) > 1:
            print(
                f"{model} on FG-NET: mean {np.mean(errors):.2f}, sd {np.std(errors, ddof=1):.2f}, {len(errors)} seeds"
            )
        if (whole := f"{model}-utkface") in done:
            for name in fnmatch.filter(done, f"{whole}-*"):
                print(f"{name} minus {whole}: {paired_difference(folder / name, folder / whole)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=epath.Path)
    parser.add_argument("patterns", nargs="*")
    args = parser.parse_args()
    commands = dict(experiments())
    for pattern in args.patterns:
        if not (names := fnmatch.filter(commands, pattern)):
            parser.error(f"{pattern} matches none of {', '.join(commands)}")
        for name in names:
            command = [sys.executable, "-m", "faceage_jax", *commands[name], f"--workdir={args.folder / name}"]
            if status := subprocess.call(command, stdout=sys.stderr):
                sys.exit(status)
    report(args.folder)


if __name__ == "__main__":
    main()
