"""Builds the two models inside the package anew.

    python benchmarks/rebuild_shipped.py [--data_dir=DIR] [--out=faceage_jax/stored/shipped] [--only_age_check]

It needs the `bench` extra, and three sets from splits.py: `utkface_holdout`, `aaf` and `aaf_teens`. Only the first
one's training part is trained on. The validation parts of the first two set the intervals, and those of the last two
set the age check. No test part is read.
"""

import argparse
import collections
import dataclasses
import logging
import tempfile
from typing import Any

import numpy as np
import torch
import transformers
from etils import epath
from jaxtyping import Float

from faceage_jax import distribution
from faceage_jax.ages import OLDEST, AgeScale
from faceage_jax.data.dataset import Dataset, data_root
from faceage_jax.data.leakage.seen import Seen
from faceage_jax.data.protocols import Split
from faceage_jax.data.storage import open_dataset
from faceage_jax.experiments.running import ood_check
from faceage_jax.experiments.setup.load_config import load_config
from faceage_jax.experiments.setup.plan import Plan, make_plan
from faceage_jax.faces.quality import Quality
from faceage_jax.inference.batched import RowPredictor
from faceage_jax.io import files
from faceage_jax.io.hub import Published
from faceage_jax.runtime import xla
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.challenge import count_estimates
from faceage_jax.scoring.out_of_distribution import TAIL, OodFeatures, OodRecord
from faceage_jax.stored import model_folder, results
from faceage_jax.stored.model_folder import SavedModel
from faceage_jax.stored.model_info import FORMAT_VERSION, RECORD, SEEN, SHIPPED
from faceage_jax.training import loop

PROMPTS = ("face of a {}-year-old.", "a portrait of a person, age {}.")
PHOTOS_OF_AN_AGE = 17  # So that UTKFace's peak at 26 does not draw teenagers up.
RECIPE = {
    "model": {
        "median": False,
        "prior": dict(hidden=0, dropout=0.2, sigma_growth=0.1, minors_weight=5, middle_weight=3),
    },
    "optimizer": {"learning_rate": 3e-4, "weight_decay": 20},
    "epochs": 26,
}
_OLDEST_PROMPT = 100  # Larger numbers match faces of any age.
_TOKENS = 64  # The text tower answers from its last token, so it needs the padding that it was trained with.
_BASE = "The frozen tower is Google's SigLIP (Apache-2.0)."
_CHOSEN = "Its settings and interval widths were chosen on the validation parts of UTKFace and All-Age-Faces."
NOTES = {
    "zero-shot": [
        "No weight is fitted to face data: the head holds SigLIP's embeddings of a caption for each age.",
        _CHOSEN,
        _BASE,
    ],
    "builtin": [_CHOSEN, _BASE],
}
TERMS = ["NON-COMMERCIAL: it has learnt from UTKFace (Zhang, Song and Qi), whose terms allow only such research."]


def captions(published: Published) -> Float[np.ndarray, "embedding ages"]:
    """A unit column for each age: the mean direction of its prompts."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(published.repo, revision=published.revision)
    tower = transformers.SiglipTextModel.from_pretrained(published.repo, revision=published.revision).eval()
    total = 0
    for prompt in PROMPTS:
        texts = [prompt.format(age) for age in range(_OLDEST_PROMPT + 1)]
        tokens = tokenizer(texts, padding="max_length", max_length=_TOKENS, return_tensors="pt").input_ids
        with torch.no_grad():
            total += torch.nn.functional.normalize(tower(tokens).pooler_output)
    return torch.nn.functional.normalize(total).numpy().T[:, np.arange(OLDEST + 1).clip(0, _OLDEST_PROMPT)]


def balanced(plan: Plan) -> Split:
    parts, taken = plan.split(0).parts.copy(), collections.Counter[float | None]()
    for index, row in enumerate(plan.dataset.rows):
        taken[row.age] += parts[index] == "train"
        if parts[index] != "train" or taken[row.age] > PHOTOS_OF_AN_AGE:
            parts[index] = "unused"
    return Split(parts)


def validation_part(dataset: Dataset) -> Split:
    return Split(
        np.array(["val" if row.part == "val" and row.face_found else "unused" for row in dataset.rows], object)
    )


def calibrated(model: SavedModel, sets: list[Dataset], with_clouds: bool) -> SavedModel:
    """On both sets together, and with intervals as wide as the harder one needs."""
    evidence, familiar = [], []
    for dataset in sets:
        rows = validation_part(dataset)["val"]
        estimate, embeddings = RowPredictor(model, dataset)(rows)
        record = ood_check.record(dataset, rows, embeddings, np.arange(len(dataset.rows)))
        familiar.append((record, ood_check.measured(dataset, rows, embeddings)[0]))
        print(f"{dataset.name}, validation: MAE {np.abs(estimate.age - dataset.labels[rows, 0]).mean():.2f}")
        evidence.append((np.array(distribution.spread(estimate, AgeScale())).T, dataset.labels[rows]))

    def fit(spreads: np.ndarray, labels: np.ndarray) -> Calibration:
        return Calibration.fit(distribution.Spread(*spreads.T), labels, np.arange(len(labels)), AgeScale())

    together = fit(*(np.concatenate(parts) for parts in zip(*evidence, strict=True)))
    widest = max(fit(*own).stretch for own in evidence)
    calibration = dataclasses.replace(together, stretch=widest)
    return dataclasses.replace(model, calibration=calibration, ood=ood_accepts_all(familiar, with_clouds))


def ood_accepts_all(sets: list[tuple[OodRecord, OodFeatures]], with_clouds: bool) -> OodRecord:
    """The clouds are of the first set alone, and reach far enough for each. The others give only limits."""
    (first, _), *others = sets
    usual, poor = (Quality(*np.min([getattr(own, name) for own, _ in sets], 0).tolist()) for name in ("usual", "poor"))
    gaussians = []
    for kind, gaussian in enumerate(first.gaussians if with_clouds else ()):
        reaches = [np.quantile(gaussian.distances(looks[kind]), [1 - TAIL]) for _, looks in others]
        gaussians.append(gaussian._replace(threshold=np.max([gaussian.threshold, *reaches], axis=0)))
    return OodRecord(usual, poor, tuple(gaussians))


def publish(folder: epath.Path, plan: Plan, arrays: Any, seen: Seen, sets: list[Dataset], run: dict[str, Any]) -> None:
    parts: Any = {"architecture": plan.architecture, "arrays": arrays, "base": plan.start.base}
    model = SavedModel(plan.pipeline.alignment, Calibration(), record={"format_version": FORMAT_VERSION}, **parts)
    model = calibrated(model, sets, bool(seen.trained.photos))
    run = plan.description() | run | {"name": folder.name, "calibrated_on": "UTKFace and All-Age-Faces"}
    model_folder.save(folder, model, seen, results.compose(run, None, [], 0, NOTES[folder.name]))


def build(out: epath.Path, root: epath.Path) -> None:
    sets = [open_dataset(name, root) for name in ("utkface_holdout", "aaf")]

    plan = make_plan(load_config("siglip:dataset=utkface_holdout,init=pretrained,head=prior", RECIPE), root)
    assert plan.start.base
    arrays = plan.start.arrays | {"head.captions": captions(plan.start.base.published)}
    seen = Seen()
    for dataset in sets:
        seen = seen.plus(dataset, validation_part(dataset))
    publish(out / "zero-shot", plan, arrays, files_only(seen), sets, {"dataset": "no face data", "epochs": 0})

    plan = make_plan(load_config("siglip:dataset=utkface_holdout", RECIPE | {"init": out / "zero-shot"}), root)
    assert plan.frozen
    plan.frozen.fill((split := balanced(plan))["train"])
    with tempfile.TemporaryDirectory() as workdir:
        arrays = plan.start.arrays | loop.fit(plan.job(split), epath.Path(workdir), None).weights.merged()
    run = {"dataset": f"{len(split['train']):,} photos of UTKFace", "init": "zero-shot", "terms": TERMS}
    publish(out / "builtin", plan, arrays, seen.plus(plan.dataset, split), sets, run)


def fit_age_check(folder: epath.Path, sets: list[Dataset]) -> None:
    """Stores a model's estimates on portraits. UTKFace is left out, since a model estimated its labels."""
    model, estimates, ages, added = model_folder.load(folder), [], [], Seen()
    for dataset in sets:
        rows = (split := validation_part(dataset))["val"]
        estimates += RowPredictor(model, dataset)(rows).estimate.age.tolist()
        ages += dataset.labels[rows, 0].tolist()
        added = added.plus(dataset, split)
    counts = count_estimates(np.array(estimates), np.array(ages), np.arange(len(ages)))
    record = files.read_json(folder / RECORD)
    record["calibration"] |= {"estimates_by_age": counts, "challenge_ages": {}}
    files.write_json(folder / RECORD, record)
    files.write_json(folder / SEEN, (model.seen() | files_only(added)).to_json())


def files_only(seen: Seen) -> Seen:
    """Leaves out everything that is computed from a face."""
    return Seen(validated=dataclasses.replace(seen.validated, hashes={}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data_dir")
    parser.add_argument("--out", type=epath.Path, default=SHIPPED["builtin"].parent)
    parser.add_argument("--only_age_check", action="store_true", help="keep the weights and the intervals")
    args = parser.parse_args()
    logging.getLogger("faceage_jax").setLevel(logging.INFO)
    root, out = data_root(args.data_dir), epath.Path(args.out).resolve()
    if not args.only_age_check:
        build(out, root)
    for name in SHIPPED:
        fit_age_check(out / name, [open_dataset(portraits, root) for portraits in ("aaf", "aaf_teens")])


if __name__ == "__main__":
    with xla.compilation_cache():
        main()
