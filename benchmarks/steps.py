"""Times training and inference steps of the bare backbones beside timm's, on whatever device is here.

    python benchmarks/steps.py [--json] [--models=swin_t,resnext50] [--res=224] [--batch=N] [--compile] [--mixed]

Both sides run the same architecture, batch and precision: bfloat16 on a GPU, float32 on a CPU. A training
step is forward, backward and AdamW. Only JAX, Flax, Optax and timm need to be installed.
"""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from faceage_jax.runtime import allocator, xla

allocator.keep_freed_memory()  # As the trainer does. It is one process, so PyTorch gains from it too.
xla.dispatch_in_turn()

import jax
from our_backbones import our_step
from timing import median_and_range, seconds_in_turns
from timm_backbones import MODELS, VARIANTS, peer_step

MODES = ("training", "inference")


def main() -> None:
    platform = jax.default_backend()
    on_cpu, device = platform == "cpu", "cuda" if platform == "gpu" else "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--models", default="swin_t,resnext50" if on_cpu else ",".join(MODELS))
    parser.add_argument("--modes", default=",".join(MODES))
    parser.add_argument("--res", type=int, default=224)
    parser.add_argument("--batch", type=int, default=8 if on_cpu else 64)
    parser.add_argument("--repeats", type=int, default=5 if on_cpu else 30)
    parser.add_argument("--compile", action="store_true", help="also time timm under torch.compile")
    parser.add_argument("--mixed", action="store_true", help="on a CPU with bfloat16: ours in mixed, timm in autocast")
    args = parser.parse_args()
    models, modes = args.models.split(","), args.modes.split(",")
    if unknown := (set(models) - set(MODELS)) | (set(modes) - set(MODES)):
        parser.error(f"unknown: {', '.join(unknown)}. Models: {', '.join(MODELS)}. Modes: {', '.join(MODES)}.")

    dtype = "bfloat16" if not on_cpu else "mixed" if args.mixed else "float32"
    variants = VARIANTS if args.compile else VARIANTS[:-1]
    setting = f"JAX on {jax.devices()[0].device_kind}, timm on {device}; {dtype}, {args.res} px, batch {args.batch}"
    print(setting, file=sys.stderr)
    results = []
    for model in models:
        for mode in modes:
            steps = {
                variant: peer_step(model, mode, args.res, args.batch, device, variant, mixed=args.mixed)
                for variant in variants
            }
            steps["ours"] = our_step(model, mode, args.res, args.batch, dtype)
            # A pool of CPU threads spins for a while after its work, and would slow the next side.
            seconds = seconds_in_turns(steps, args.repeats, pause=0.25 if on_cpu else 0)
            rates = {name: [args.batch / time for time in times] for name, times in seconds.items()}
            medians = {name: statistics.median(values) for name, values in rates.items()}
            best = max(variants, key=medians.__getitem__)
            ranges = {name: [min(values), max(values)] for name, values in rates.items()}
            results.append(
                {"model": model, "mode": mode, "ours": medians["ours"], "peer": medians[best], "peer_variant": best}
                | {"medians": medians, "ranges": ranges}
            )
            shown = ", ".join(f"{name} {median_and_range(values, 2)}" for name, values in rates.items())
            line = f"{model} {mode}: {medians['ours'] / medians[best]:.2f}x timm's best. Images/s: {shown}"
            print(line, file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
