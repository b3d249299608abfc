"""Memory and communication of one training step on many accelerators, estimated without any.

    python benchmarks/scaling.py [--devices=8,64,256] [--per_device=8] [--configs=abc_swin,ca_xtree]

It compiles the real, paper-size step for that many virtual CPU devices, in float32, and reads the compiled
program. An accelerator's compiler fuses differently and computes in bfloat16, so these are estimates.
"""

import argparse
import math
import re

import jax
import numpy as np
from jax.sharding import Mesh

from faceage_jax.ages import AgeScale
from faceage_jax.data.pipeline import Batch
from faceage_jax.experiments.load_config import load_config
from faceage_jax.experiments.plan import steps_of
from faceage_jax.models.weights import blank_model, weights_of
from faceage_jax.training.step import Compiled, RunConstants, Steps

_COLLECTIVE = re.compile(
    r" = (.*?) (?:all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)
_ARRAY = re.compile(r"[a-z]+([0-9]*)\[([0-9,]*)\]")


def paper_size_steps(name: str, remat: bool) -> Steps:
    config = load_config(f"{name}:size=base", {"runtime.remat": str(remat)})
    return steps_of(config, AgeScale())


def table_row(steps: Steps, devices: int, per_device: int) -> str:
    batch, res = devices * per_device, steps.architecture.res
    shape = jax.ShapeDtypeStruct
    inputs = (
        jax.eval_shape(steps.begin, weights_of(blank_model(steps.architecture))),
        Batch(*map(shape, [(batch, res, res, 3), (batch, 2)], [np.uint8, np.float32])),  # type: ignore[arg-type]
        shape((batch,), np.uint8),
        RunConstants(np.uint32(0), np.int32(1)),
    )
    program = Compiled(steps, Mesh(np.array(jax.devices()[:devices]), ("data",))).train.lower(*inputs).compile()
    memory, collectives = program.memory_analysis(), _COLLECTIVE.findall(program.as_text())
    payload = sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for result in collectives
        for bits, sizes in _ARRAY.findall(result)
    )
    sizes = memory.argument_size_in_bytes, memory.temp_size_in_bytes, payload
    return f"{devices} | {batch} | " + " | ".join(f"{size / 1e6:,.0f}" for size in sizes) + f" | {len(collectives)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--devices", default="8,64,256")
    parser.add_argument("--per_device", type=int, default=8)
    parser.add_argument("--configs", default="abc_swin,ca_xtree")
    parser.add_argument("--remat", action="store_true")
    args = parser.parse_args()
    counts = [int(count) for count in args.devices.split(",")]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(counts))
    print("| Model | Devices | Batch | State and input, MB | Scratch, MB | Collectives' payload, MB | Collectives |")
    print("|---" * 7 + "|")
    for name in args.configs.split(","):
        for count in counts:
            print(f"| {name} | {table_row(paper_size_steps(name, args.remat), count, args.per_device)} |", flush=True)


if __name__ == "__main__":
    main()
