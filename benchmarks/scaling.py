"""Memory and communication of one training step on many accelerators, estimated without any.

    python benchmarks/scaling.py [--devices=8,64,256] [--per_device=8] [--configs=abc_swin,ca_xtree]

It compiles the real, paper-size step for that many virtual CPU devices, in float32, and reads the compiled
program. An accelerator's compiler fuses differently and computes in bfloat16, so these are estimates.
The last column is the payload's time in a ring all-reduce at --link_gb, with no latency and no overlap.
"""

import argparse
import math
import re

import jax
import numpy as np
from jax.sharding import Mesh

from faceage_jax.ages import AgeScale
from faceage_jax.experiments.load_config import load_config
from faceage_jax.experiments.planning import steps_of
from faceage_jax.training.step import Compiled, Steps

_COLLECTIVE = re.compile(
    r" = (.*?) (?:all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
_ARRAY = re.compile(r"[a-z]+([0-9]*)\[([0-9,]*)\]")


def paper_size_steps(name: str, remat: bool) -> Steps:
    config = load_config(f"{name}:size=base", {"runtime.remat": str(remat)})
    return steps_of(config, AgeScale())


def table_row(steps: Steps, devices: int, per_device: int, link_gb: float) -> str:
    batch, res = devices * per_device, steps.architecture.res
    functions = Compiled(steps, Mesh(np.array(jax.devices()[:devices]), ("data",)))
    program = functions.prepare(batch, np.zeros((res, res, 3), np.uint8))
    memory, collectives = program.memory_analysis(), _COLLECTIVE.findall(program.as_text())
    payload = sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for result in collectives
        for bits, sizes in _ARRAY.findall(result)
    )
    sizes = memory.argument_size_in_bytes, memory.temp_size_in_bytes, payload
    ring_ms = 1e3 * 2 * (devices - 1) / devices * payload / (link_gb * 1e9)
    figures = (*(size / 1e6 for size in sizes), len(collectives), ring_ms)
    return f"{devices} | {batch:,} | " + " | ".join(f"{figure:,.0f}" for figure in figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", default="8,64,256")
    parser.add_argument("--per_device", type=int, default=8)
    parser.add_argument("--configs", default="abc_swin,ca_xtree")
    parser.add_argument("--link_gb", type=float, default=50, help="GB/s that a device sends; 50 is 400 Gbit/s")
    parser.add_argument("--remat", action="store_true")
    args = parser.parse_args()
    counts = [int(count) for count in args.devices.split(",")]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(counts))
    jax.config.update("jax_disable_most_optimizations", True)  # Of machine code, which never runs here.
    print("| Model | Devices | Batch | State and input, MB | Scratch, MB | Payload, MB | Collectives | Ring, ms |")
    print("|---" * 8 + "|")
    for name in args.configs.split(","):
        steps = paper_size_steps(name, args.remat)
        for count in counts:
            print(f"| {name} | {table_row(steps, count, args.per_device, args.link_gb)} |", flush=True)


if __name__ == "__main__":
    main()
