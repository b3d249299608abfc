"""An exported CA-XTree on ONNX Runtime beside timm's ResNeXt-50, and `faceage predict` with it from start to answer.

    python benchmarks/export_speed.py FILE.onnx PHOTO [--repeats=7] [--compile]

Ours is the whole model in float32, and timm's is the backbone alone.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys

from faceage_jax.runtime import allocator

allocator.keep_freed_memory()

import numpy as np
from timing import Step, median_and_range, seconds_in_turns
from timm_backbones import VARIANTS, peer_step

from faceage_jax.inference.onnx_backend import OnnxBackend
from faceage_jax.stored import onnx_file

IMAGES = 16  # In each timed turn.


def our_step(backend: OnnxBackend, res: int, batch: int) -> Step:
    batches = np.random.default_rng(0).integers(0, 256, (IMAGES // batch, batch, res, res, 3), np.uint8)
    return lambda: [backend.predict(faces) for faces in batches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("photo")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--compile", action="store_true", help="also time timm under torch.compile")
    args = parser.parse_args()

    command = [sys.executable, "-m", "faceage_jax", "predict", f"--model={args.file}", args.photo]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    predict = functools.partial(subprocess.run, command, check=True, capture_output=True)
    print(f"Start to answer: {median_and_range(seconds_in_turns({'': predict}, args.repeats)[''], 2)} s", flush=True)

    model = onnx_file.load(args.file)
    for batch in (1, 16):
        steps = {"ours": our_step(OnnxBackend(model), model.res, batch)}
        for variant in VARIANTS if args.compile else VARIANTS[:-1]:
            for precision in ("float32", "autocast"):
                setting = "cpu", variant, IMAGES // batch, precision == "autocast"
                steps[f"{variant} {precision}"] = peer_step("resnext50", "inference", model.res, batch, *setting)
        seconds = seconds_in_turns(steps, args.repeats, pause=0.1)  # PyTorch's threads spin for a while.
        rates = {name: [IMAGES / time for time in times] for name, times in seconds.items()}
        ours, *peers = map(statistics.median, rates.values())
        shown = ", ".join(f"{name} {median_and_range(values, 0)}" for name, values in rates.items())
        print(f"Batch {batch}: {ours / max(peers):.2f}x timm's best. Images/s: {shown}", flush=True)


if __name__ == "__main__":
    main()
