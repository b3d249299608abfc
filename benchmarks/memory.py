"""Peak memory of a training step of the bare backbones beside timm's, on a CPU under Linux.

    python benchmarks/memory.py [--models=swin_t,resnext50] [--res=224] [--batch=8] [--compile]

Each side gets a new process, with the allocator that its users get. The figure is the peak resident size over
three steps after two of warm-up, less the size after imports: weights, AdamW's state and the step's own memory.
"""

import argparse
import functools
import multiprocessing
import os
import re
from pathlib import Path

from faceage_jax.runtime import allocator, xla


def resident_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def peak_megabytes(side: str, model: str, res: int, batch: int) -> float:
    if side == "ours":
        allocator.keep_freed_memory()
        xla.dispatch_in_turn()
        from our_backbones import our_step

        build = functools.partial(our_step, dtype="float32")
    else:
        from timm_backbones import peer_step

        build = functools.partial(peer_step, device="cpu", variant=side)
    imported = resident_megabytes("VmRSS")
    step = build(model, "training", res, batch)
    freed_memory = allocator.FreedMemory()
    for count in range(5):
        if count == 2:
            Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
        step()
        if side == "ours":  # As the trainer does.
            freed_memory.release_surplus()
    return resident_megabytes("VmHWM") - imported


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", default="swin_t,resnext50")
    parser.add_argument("--res", type=int, default=224)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--compile", action="store_true", help="also measure timm under torch.compile")
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for model in args.models.split(","):
            for side in ("ours", "eager", "channels-last", *["compiled"] * args.compile):
                peak = fresh.apply(peak_megabytes, (side, model, args.res, args.batch))
                print(f"{model}, {side}: {peak:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
