"""Errors on validation photos, as they are and degraded in one way at a time. It reads no test photo.

    python benchmarks/degraded.py MODEL... [--datasets utkface_third aaf] [--degraded=264]

Each set is scored as it is, and so many photos of the first also degraded, the same for every model. A cell is the MAE,
then predicted minus true.
"""

import argparse
import dataclasses
from collections.abc import Callable

import numpy as np

from faceage_jax.data import augment
from faceage_jax.data.dataset import Dataset, data_root
from faceage_jax.data.storage import open_dataset
from faceage_jax.distributed import mesh
from faceage_jax.faces.decode import Rgb
from faceage_jax.inference.batched import host_pipeline, predict_rows
from faceage_jax.runtime import allocator, xla
from faceage_jax.stored import model_folder

Wear = Callable[[Rgb, np.random.Generator], Rgb]
WEAR: list[Wear] = [augment.low_resolution, augment.blurred, augment.compressed, augment.darkened, augment.sepia]


def cell(model: model_folder.SavedModel, dataset: Dataset, wear: Wear | None = None, count: int | None = None) -> str:
    rows = np.flatnonzero([row.part == "val" for row in dataset.rows])[:count]
    clean = pipeline = host_pipeline(dataset, model.alignment, model.architecture.res, 1)
    if wear:
        pipeline = dataclasses.replace(
            clean, features=lambda row, _: wear(clean.picture(row, 0), np.random.default_rng(row))
        )
    output = predict_rows(model.architecture, mesh.replicate(model.arrays), pipeline, rows)
    errors = output.estimate.age - dataset.labels[rows, 0]
    return f"{np.abs(errors).mean():.2f}, {errors.mean():+.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--datasets", nargs="+", default=["utkface_third", "aaf"])
    parser.add_argument("--degraded", type=int, default=264)
    args = parser.parse_args()
    datasets, kinds = [open_dataset(name, data_root()) for name in args.datasets], WEAR if args.degraded else []
    print("model", *args.datasets, *(wear.__name__ for wear in kinds), sep=" | ")
    for name in args.models:
        model = model_folder.load(name)
        whole = [cell(model, dataset) for dataset in datasets]
        print(name, *whole, *(cell(model, datasets[0], wear, args.degraded) for wear in kinds), sep=" | ", flush=True)


if __name__ == "__main__":
    allocator.keep_freed_memory()
    xla.dispatch_in_turn()
    with xla.compilation_cache():
        main()
