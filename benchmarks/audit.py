"""Moves 5% of a data set's labels, and counts how many of those `faceage audit` puts in its first tenth.

    python benchmarks/audit.py DATASET [--model=builtin] [--draws=5] [--without_test]

A label moves to any whole age in the set's range that is at least 25 years away. A harder case is exactly 25.
"""

import argparse

import numpy as np

from faceage_jax.data.dataset import data_root
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.storage import open_dataset
from faceage_jax.experiments.running.label_audit import choose_rows
from faceage_jax.inference.batched import RowPredictor
from faceage_jax.runtime import allocator, xla
from faceage_jax.scoring import suspicion
from faceage_jax.stored import model_folder

MOVES = {"25 years or more": np.inf, "exactly 25 years": 25}


def moved(labels: np.ndarray, most: float, chance: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns the new labels, and the rows that were changed."""
    rows, changed = chance.choice(len(labels), round(0.05 * len(labels)), replace=False), labels.copy()
    ages = np.arange(labels.min().round(), labels.max().round() + 1)
    for row in rows:
        distances = np.abs(ages - labels[row].mean().round())
        changed[row] = chance.choice(ages[(distances >= 25) & (distances <= most)])
    return changed, rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--model", default="builtin")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--without_test", action="store_true", help="Leave out the test part, which is never fitted.")
    args = parser.parse_args()
    dataset = open_dataset(args.dataset, data_root())
    rows, tested, fitted = choose_rows(dataset, graph := PhotoGraph.of_dataset(dataset))
    if args.without_test:
        rows, fitted = rows[~tested], fitted[~tested]
    features, labels = RowPredictor(model_folder.load(args.model), dataset)(rows).embedding, dataset.labels[rows]
    for name, most in MOVES.items():
        found, errors = [], []
        for draw in range(args.draws):
            changed, wrong = moved(labels, most, np.random.default_rng(draw))
            ages, scores = suspicion.out_of_fold(features, changed, graph.person[rows], fitted)
            found.append(np.isin(wrong, np.argsort(-scores)[: len(rows) // 10]).mean())
            errors.append(np.abs(ages - labels.mean(1)).mean())
        print(
            f"{len(wrong)} of {len(rows)} labels moved by {name}: {np.mean(found):.1%} are in the first tenth "
            f"({min(found):.1%}-{max(found):.1%}). The MAE from the original labels is {np.mean(errors):.2f}."
        )


if __name__ == "__main__":
    allocator.keep_freed_memory()
    xla.dispatch_in_turn()
    with xla.compilation_cache():
        main()
