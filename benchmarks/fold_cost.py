"""Seconds that each fold of an evaluation takes beyond its training steps.

    python benchmarks/fold_cost.py CONFIG... [--folds=6]

That is all else: weights, validation, checkpoints, scoring and saving. The first fold compiles, and is left out.
"""

import argparse
import itertools
import os
import tempfile
import time

from faceage_jax.runtime import allocator, xla

allocator.keep_freed_memory()

from timing import median_and_range

import faceage_jax
from faceage_jax.experiments.running import all_folds
from faceage_jax.experiments.setup import workdir
from faceage_jax.io import files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="+", metavar="CONFIG")
    parser.add_argument("--folds", type=int, default=6)
    args = parser.parse_args()
    xla.dispatch_in_turn()
    for config in args.configs:
        with tempfile.TemporaryDirectory() as named:
            faceage_jax.evaluate(config, workdir=named, folds=range(args.folds))
            finished = time.time()
            results = [all_folds.fold_dir(workdir.resolved(named), fold) / "metrics.json" for fold in range(args.folds)]
            ends, folds = [os.stat(path).st_mtime for path in results], [files.read_json(path) for path in results]
        whole = [end - start for start, end in itertools.pairwise(ends)]
        steps = [
            fold["folds"][0]["history"][-1]["step"] * fold["run"]["batch"] / fold["speed"]["images_per_second"]
            for fold in folds[1:]
        ]
        beyond = [total - own for total, own in zip(whole, steps, strict=True)]
        validation = [fold["speed"]["validation_seconds"] for fold in folds[1:]]
        print(
            f"{config}: {median_and_range(steps, 2)} s of steps and {median_and_range(beyond, 2)} s beyond them, "
            f"of which validation {median_and_range(validation, 2)}; pooling {finished - ends[-1]:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
