"""Builds the models inside the package anew.

    python benchmarks/rebuild_shipped.py builtin large [--data_dir=DIR] [--out=faceage_jax/stored/shipped]
    python benchmarks/rebuild_shipped.py fast --student=runs/accuracy/fast

It needs the `bench` extra, and four sets from splits.py. The weights of `builtin` and `large` are fitted to
`fairface_sample`. Those of `fast` come from accuracy.py, and are rounded to 8 bits. The validation parts of `aaf`,
`aaf_teens` and `wiki` set the bias correction, the intervals and the age check. No test part is read.
`fast` also needs `fairface_40k` and `fgnet`, to recognise old prints.
The features are cached, so the script continues where it was stopped.
"""

import argparse
import dataclasses
import logging
import os
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import shipped_captions
import shipped_fit
import shipped_prints
import shipped_views
from etils import epath
from shipped_fit import Recipe

from faceage_jax import distribution
from faceage_jax.ages import AgeScale
from faceage_jax.data.dataset import Dataset, data_root
from faceage_jax.data.leakage.seen import Fingerprints, Seen
from faceage_jax.data.protocols import Indices
from faceage_jax.data.storage import open_dataset
from faceage_jax.distribution import ModelOutput
from faceage_jax.experiments.running import ood_check
from faceage_jax.experiments.setup.starting_point import StartingPoint
from faceage_jax.faces.quality import Quality
from faceage_jax.inference.batched import RowPredictor
from faceage_jax.inference.frozen import FrozenFeatures
from faceage_jax.models.backbones.siglip import SIZES, SiglipSpec
from faceage_jax.models.heads.prior import PriorSpec, normalised
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import Architecture
from faceage_jax.runtime import xla
from faceage_jax.scoring.calibration import ADULT, Calibration
from faceage_jax.scoring.correction import Correction
from faceage_jax.scoring.out_of_distribution import OodFeatures, OodRecord
from faceage_jax.stored import eight_bit, feature_cache, model_folder, results
from faceage_jax.stored.model_folder import SavedModel
from faceage_jax.stored.model_info import FORMAT_VERSION, SHIPPED


class Build(NamedTuple):
    size: str
    photos: int  # Of FairFace.
    edited: int  # How many of them also have an edited view.
    recipe: Recipe


class Calibrating(NamedTuple):
    strides: dict[str, int]  # It takes every nth validation photo of each of these sets.
    minors_weight: int  # In the bias correction. Most photos of the whole sets show adults.


class Trained(NamedTuple):
    model: SavedModel
    seen: Seen
    run: dict[str, Any]


BUILDS = {
    "builtin": Build("v2_base", 2000, 1000, Recipe()),
    "large": Build("v2_large", 640, 208, Recipe(0.3, invariance=0.3)),
}
CALIBRATING = dict.fromkeys(("builtin", "fast"), Calibrating({"aaf": 1, "aaf_teens": 1, "wiki": 1}, 2)) | {
    "large": Calibrating({"aaf": 3, "aaf_teens": 1, "wiki": 3}, 1)
}
CORRECTED = (6.0, 90.0)  # Few calibration photos have an estimate outside this range.
TERMS = [
    "The encoder is Google's SigLIP 2 (Apache-2.0).",
    "The weights of the built-in head were fitted only to FairFace (Karkkainen and Joo; CC BY 4.0), so credit it.",
    "The built-in calibration was measured on research-only photos: All-Age-Faces (Cheng et al.; no licence is stated) "
    "and IMDB-WIKI (Rothe, Timofte and Van Gool; academic research).",
]
STUDENT_TERMS = [
    "The weights started from timm's ResNeXt-50 (Apache-2.0), which was trained on ImageNet (non-commercial research).",
    "They were then trained only on FairFace (Karkkainen and Joo; CC BY 4.0), so credit it.",
    "The teacher was the model builtin, whose encoder is Google's SigLIP 2 (Apache-2.0).",
    TERMS[-1],
    "The check and the correction for old prints were set on the odd-numbered people of FG-NET (research only).",
]
NOTES = [
    "The calibration is the bias correction, the intervals, the age check and the out-of-distribution check.",
    "The settings were chosen on the calibration photos, and on the odd-numbered people of FG-NET.",
]


def fitted(build: Build, fairface: Dataset, rows: Indices) -> SavedModel:
    res, head = SIZES[build.size].res, PriorSpec(hidden=0, captions=False)
    architecture = Architecture(SiglipSpec(build.size), head, res, median=True, train_blocks=0)
    start, alignment = StartingPoint("pretrained", architecture, seed=0), fairface.description.alignment
    assert start.base
    views = shipped_views.Edited(fairface, alignment, res, batch=1)
    frozen = FrozenFeatures(architecture, start.arrays, Compute(), views, feature_cache.default_folder())

    def features(own: Indices, view: int) -> shipped_fit.Features:
        frozen.fill(own, views=view + 1)
        read = frozen.pipeline.features
        assert read
        return np.asarray(normalised(jnp.asarray(np.stack([read(row, view) for row in own.tolist()]))), float)

    clean, edited = features(rows, 0), features(rows[: build.edited], 1)
    ages, prints = (
        shipped_captions.embedded(start.base.published, texts)
        for texts in (shipped_fit.AGE_CAPTIONS, shipped_fit.PRINT_CAPTIONS)
    )
    targets = shipped_fit.soft_targets(clean, ages, fairface.labels[rows], build.recipe)
    prior = shipped_fit.age_weights(clean, edited, targets, build.recipe)
    prior |= shipped_fit.print_weights(clean, prints)
    arrays = start.arrays | {f"head.prior.{name}": array.astype(np.float32) for name, array in prior.items()}
    record = {"format_version": FORMAT_VERSION}
    return SavedModel(
        alignment, Calibration(), record=record, architecture=architecture, arrays=arrays, base=start.base
    )


def calibrated(
    model: SavedModel, sets: list[tuple[Dataset, Indices]], outputs: list[ModelOutput], minors_weight: int
) -> SavedModel:
    estimate, scale = ModelOutput.joined(outputs).estimate, AgeScale()
    labels = np.concatenate([dataset.labels[rows] for dataset, rows in sets])
    ages, people = labels[:, 0], np.arange(len(labels))

    weighted = np.repeat(people, np.where(ages < ADULT, minors_weight, 1))
    correction = Correction.fit(estimate.age[weighted], ages[weighted], np.arange(len(weighted)), (CORRECTED,))
    calibration = Calibration.fit(distribution.spread(correction(estimate, scale), scale), labels, people, scale)

    measured = [ood_check.measured(*own, output.embedding) for own, output in zip(sets, outputs, strict=True)]
    features = OodFeatures(*map(np.concatenate, zip(*(own for own, _ in measured), strict=True)))
    ood = OodRecord.fit(features, [quality for _, own in measured for quality in own], people)
    # A face is poor only if it would be so in each of the sets.
    each = [OodRecord.fit(*own, np.arange(len(own[1]))) for own in measured]
    usual, poor = (Quality(*np.min([getattr(own, name) for own in each], 0).tolist()) for name in ("usual", "poor"))
    ood = dataclasses.replace(ood, usual=usual, poor=poor)
    return dataclasses.replace(model, correction=correction, calibration=calibration, ood=ood)


def head_on_siglip(build: Build, root: epath.Path) -> Trained:
    fairface = open_dataset("fairface_sample", root)
    model = fitted(build, fairface, rows := shipped_views.in_order(fairface)[: build.photos])
    run = {
        "model": str(model.architecture),
        "init": model.base and model.base.published.repo,
        "dataset": f"{len(rows):,} photos of FairFace",
        "synthetic": False,
        "recipe": "built-in",
        "epochs": 0,
        "seed": 0,
        "dtype": "float32",
        "accumulate": 1,
        "terms": TERMS,
    }
    return Trained(model, Seen(Fingerprints.of(fairface, rows)), run)


def rounded_student(workdir: str) -> Trained:
    model = model_folder.load(workdir)
    seen, published = model.seen(), model.architecture.backbone.published()
    run = model.record["run"] | {
        "init": published and published.repo,
        "dataset": f"{len(seen.trained.photos):,} photos of FairFace",
        "terms": STUDENT_TERMS,
    }
    arrays = eight_bit.unpacked(eight_bit.packed(model.arrays))
    # Without FairFace's age groups, it answers with the same fields as the other built-in models.
    return Trained(dataclasses.replace(model, arrays=arrays, groups=()), seen, run)


def ship(name: str, trained: Trained, folder: epath.Path, root: epath.Path) -> None:
    (strides, minors_weight), sets, seen = CALIBRATING[name], [], trained.seen
    for set_name, stride in strides.items():
        dataset = open_dataset(set_name, root)
        rows = np.flatnonzero([row.part == "val" and row.face_found for row in dataset.rows])
        sets.append((dataset, rows[::stride]))
        # All of them chose the settings. Perceptual hashes would be data about research-only faces.
        seen |= Seen(validated=dataclasses.replace(Fingerprints.of(dataset, rows), hashes={}))
    run = trained.run | {"name": name, "calibrated_on": "All-Age-Faces and IMDB-WIKI"}
    outputs = [RowPredictor(trained.model, dataset)(rows) for dataset, rows in sets]
    model = calibrated(trained.model, sets, outputs, minors_weight)
    if name == "fast":  # The heads of the others correct old prints themselves.
        model = shipped_prints.with_probe(model, ModelOutput.joined(outputs).embedding, root)
    model_folder.save(folder, model, seen, results.compose(run, None, [], 0, NOTES), rounded=name == "fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=CALIBRATING)
    parser.add_argument("--student", default="runs/accuracy/fast", help="the workdir that `fast` is made from")
    parser.add_argument("--data_dir")
    parser.add_argument("--out", type=epath.Path, default=SHIPPED["builtin"].parent)
    args = parser.parse_args()
    logging.getLogger("faceage_jax").setLevel(logging.INFO)
    os.environ["FACEAGE_PRECISION"] = "float32"  # The models must not depend on the CPU.
    root = data_root(args.data_dir)
    for name in args.models:
        trained = head_on_siglip(BUILDS[name], root) if name in BUILDS else rounded_student(args.student)
        ship(name, trained, epath.Path(args.out).resolve() / name, root)


if __name__ == "__main__":
    with xla.compilation_cache():
        main()
