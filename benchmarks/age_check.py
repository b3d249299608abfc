"""Prints the error rates of `predict --age_check=18` on the test parts of prepared data sets, as Markdown.

    python benchmarks/age_check.py aaf+aaf_teens wiki [--model=builtin] [--false_accepts=0.01] [--photos=DIR]...

Each original photo goes through the detector and every check of `predict`. Only the network's output is that of the
prepared face, so that cached features are used. Sets that are joined by `+` are pooled. `aaf:4` takes every fourth row.
"""

import argparse
import collections
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from faceage_jax import AgeEstimator
from faceage_jax.data.dataset import data_root
from faceage_jax.data.storage import open_dataset
from faceage_jax.distribution import ModelOutput
from faceage_jax.experiments.running.score_model import split_for
from faceage_jax.inference.batched import RowPredictor
from faceage_jax.runtime import xla
from faceage_jax.scoring.calibration import ADULT
from faceage_jax.scoring.challenge import FALSE_ACCEPTS
from faceage_jax.scoring.correction import Correction
from faceage_jax.scoring.metrics import age_check_evidence
from faceage_jax.scoring.predictions import Predictions
from faceage_jax.stored import model_folder

CLEARLY_ADULT = 30
RATES = {"false_accepts": "Ages 16-17 passed", "minors_accepted": "Minors passed", "adults_rejected": "Adults referred"}


class Replay:
    """A backend that answers with the output that it was last given. With several faces, no output matters."""

    output: ModelOutput

    def predict(self, faces: np.ndarray) -> ModelOutput:
        return self.output.at([0] * len(faces))


def decided(model: model_folder.SavedModel, named: str, args: argparse.Namespace) -> Predictions:
    """Returns the test predictions, with the columns `passed`, `reason` and `trusted` (no doubt or skip)."""
    name, _, stride = named.partition(":")
    dataset = open_dataset(name, data_root(args.data_dir))
    rows, checks, trusted = split_for(model, dataset)[0]["test"], [], []
    rows = rows[rows % int(stride or 1) == 0]
    output = RowPredictor(model, dataset)(rows)
    replay: Any = Replay()
    plain = dataclasses.replace(model, correction=Correction(), old_prints=None)  # The output is already corrected.
    estimator = AgeEstimator(plain, backend=replay)
    for place, row in enumerate(rows):
        paths = [folder / dataset.rows[row].path for folder in args.photos or [Path()]]
        photo, replay.output = next(filter(Path.exists, paths), paths[0]), output.at([place])
        faces = estimator.predict(photo, age_check=ADULT, false_accepts=args.false_accepts)
        assert faces.age_check is not None
        checks.append(faces.age_check)
        trusted.append(bool(faces) and faces[0].calibrated)
    predictions = Predictions.of(dataset, rows, output.estimate, model.calibration, model.scale, 0)
    more = {"passed": np.array(list(map(bool, checks))), "reason": np.array([check.reason for check in checks])}
    return dataclasses.replace(predictions, columns=predictions.columns | more | {"trusted": np.array(trusted)})


def cell(rate: dict[str, Any]) -> str:
    return "{count} of {of} ({interval[0]:.1%}-{interval[1]:.1%})".format(**rate) if rate["of"] else "-"


def show(name: str, predictions: Predictions) -> None:
    evidence = age_check_evidence(predictions, predictions["passed"])
    groups = {
        f"{column} {value}": own for column, values in evidence["by_group"].items() for value, own in values.items()
    }
    print(f"\n| {name} |", " | ".join(RATES.values()), "|\n|---|---|---|---|")
    for title, rates in ({"all": evidence} | groups).items():
        print(f"| {title} |", " | ".join(cell(rates[key]) for key in RATES), "|")
    print("\n| True age | Passed |\n|---|---|")
    for age, rate in evidence["accepted_by_age"].items():
        print(f"| {age} | {cell(rate)} |")
    older = predictions.where(predictions.labels[:, 0] >= CLEARLY_ADULT)
    print(f"\nAges {CLEARLY_ADULT} and over: {older['passed'].sum()} of {len(older)} passed.")
    for reason, count in collections.Counter(older["reason"]).most_common():
        print(f"- {count}: {reason}")


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--model", default="builtin")
    parser.add_argument("--false_accepts", type=float, default=FALSE_ACCEPTS)
    parser.add_argument("--photos", type=Path, action="append", help="A folder that the tables' paths are relative to.")
    parser.add_argument("--data_dir")
    return parser.parse_args()


def main() -> None:
    args = arguments(__doc__)
    model = model_folder.load(args.model)
    print(model.calibration.challenge(ADULT, args.false_accepts))
    for names in args.datasets:
        show(names, Predictions.pooled([decided(model, name, args) for name in names.split("+")]))


if __name__ == "__main__":
    with xla.compilation_cache():
        main()
