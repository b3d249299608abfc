"""The untuned baseline: a timm backbone from ImageNet weights with a softmax over ages, on a set's given split.

    python benchmarks/timm_baseline.py swin_t|resnext50 DATASET --epochs=N [--seed=0]

It sees a random 112 px crop and flip of the aligned face at 128 px, and lowers the cross-entropy to a Gaussian of 2
years plus a tenth of the mean's absolute error. AdamW runs one cycle at batch 32, and the last epoch is scored.
"""

import argparse
import math
from typing import Any

import numpy as np
import timm
import torch

from faceage_jax.data.dataset import data_root
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.pipeline import Pipeline
from faceage_jax.data.protocols import Protocol
from faceage_jax.data.storage import open_dataset
from faceage_jax.runtime import allocator
from faceage_jax.scoring.uncertainty import mae_interval

RES, BATCH = 112, 32
MODELS: dict[str, tuple[str, float, dict[str, Any]]] = {  # With the peak rate.
    "swin_t": ("swin_tiny_patch4_window7_224.ms_in1k", 2e-4, {"img_size": RES}),
    "resnext50": ("resnext50_32x4d.a1h_in1k", 1e-3, {}),
}
AGES = torch.arange(101.0)


def log_probabilities(model: Any, images: np.ndarray) -> Any:
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    return model(((torch.from_numpy(images) / 255 - mean) / std).permute(0, 3, 1, 2)).log_softmax(-1)


def train(model: Any, rate: float, pipeline: Pipeline, rows: np.ndarray, epochs: int, seed: int) -> None:
    steps = range(epochs * math.ceil(len(rows) / BATCH))
    optimiser = torch.optim.AdamW(model.train().parameters(), rate, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=len(steps))
    with pipeline.training(rows, pipeline.dataset.labels, steps, seed) as batches:
        for batch in batches:
            ages, logs = torch.from_numpy(batch.labels[:, :1]).clamp(max=100), log_probabilities(model, batch.images)
            target = (-((AGES - ages) / 2).square() / 2).softmax(-1)
            loss = -(target * logs).sum(-1) + 0.1 * (logs.exp() @ AGES - ages[:, 0]).abs()
            optimiser.zero_grad()
            loss.mean().backward()
            optimiser.step()
            schedule.step()


def errors(model: Any, pipeline: Pipeline, rows: np.ndarray) -> np.ndarray:
    with torch.inference_mode(), pipeline.evaluation(rows) as batches:
        ages = torch.cat([log_probabilities(model.eval(), images).exp() @ AGES for images in batches]).numpy()
    return np.abs(ages[: len(rows)] - pipeline.dataset.labels[rows, 0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("dataset")
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    allocator.keep_freed_memory()
    torch.manual_seed(args.seed)

    dataset, (name, rate, options) = open_dataset(args.dataset, data_root()), MODELS[args.model]
    protocol = Protocol("official", dataset.rows, PhotoGraph.of_dataset(dataset), dataset.description.public)
    split, pipeline = protocol.split(0), Pipeline(dataset, dataset.description.alignment, RES, BATCH)
    model = timm.create_model(name, pretrained=True, num_classes=len(AGES), **options)
    train(model, rate, pipeline, split["train"], args.epochs, args.seed)
    for part in ("val", "test"):
        own = errors(model, pipeline, split[part])
        low, high = mae_interval(own, protocol.people[split[part]]) or (math.nan, math.nan)
        print(f"{part}: MAE {own.mean():.2f} ({low:.2f}-{high:.2f}) on {len(own)} photos")


if __name__ == "__main__":
    main()
