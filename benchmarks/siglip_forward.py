"""SigLIP's forward pass beside `transformers`, on real weights, in one process, taking turns.

    python benchmarks/siglip_forward.py [--batch=8] [--repeats=5]

Each side runs in float32, and in bfloat16 too where the CPU multiplies it. Needs the `bench` extra.
"""

import argparse
import functools
import statistics
from typing import Any

from faceage_jax.runtime import allocator, xla

allocator.keep_freed_memory()

import jax
import numpy as np
import torch
import transformers
from timing import Step, median_and_range, seconds_in_turns

from faceage_jax.models import precision, target
from faceage_jax.models.interface import Compute
from faceage_jax.models.weights import model_with
from faceage_jax.stored import model_folder


def ours(model: model_folder.SavedModel, compute: Compute, images: np.ndarray) -> Step:
    def forward(arrays: Any, images: Any) -> Any:
        return model_with(model.architecture, compute, arrays).frozen_part(images)

    compiled, arrays = target.jit(forward), jax.device_put(model.arrays)
    return lambda: compiled(arrays, images).block_until_ready()


def peer(repo: str, dtype: torch.dtype, images: np.ndarray) -> Step:
    tower = transformers.SiglipVisionModel.from_pretrained(repo, dtype=dtype).eval()
    pixels = (torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1).to(dtype).contiguous()
    return functools.partial(torch.inference_mode()(tower), pixels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    xla.dispatch_in_turn()
    model, served = model_folder.load("builtin"), precision.served()
    images = np.random.default_rng(0).integers(0, 256, (args.batch, 224, 224, 3), np.uint8)
    steps = {f"ours, {compute.name}": ours(model, compute, images) for compute in {Compute(), served}}
    for dtype in (torch.float32, torch.bfloat16)[: 1 + served.bfloat16_products]:
        steps[f"transformers, {dtype}"] = peer(model.record["base"]["repo"], dtype, images)
    seconds = seconds_in_turns(steps, args.repeats, pause=0.25)
    for name, times in seconds.items():
        print(f"{name}: {median_and_range([args.batch / time for time in times], 2)} images/s")
    best = [
        min(statistics.median(seconds[name]) for name in seconds if name.startswith(side))
        for side in ("ours", "transformers")
    ]
    print(f"ours / theirs, each at its best: {best[1] / best[0]:.2f}")


if __name__ == "__main__":
    main()
