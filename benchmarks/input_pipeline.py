"""Training images a second from prepared shards, with the tuned recipe's augmentation, under Linux.

    python benchmarks/input_pipeline.py [--config=abc_swin:dataset=demo,res=224] [--threads=1] [--processes=0]

It has a core for each thread, or for each process and the trainer, and puts every batch on the devices.
Real photos decode more slowly than the demo's drawings. What a run spent waiting is in its metrics.json.
"""

import argparse
import dataclasses
import itertools
import os
import time

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--config", default="abc_swin:dataset=demo,res=224")
parser.add_argument("--threads", type=int, default=1)
parser.add_argument("--processes", type=int, default=0)
parser.add_argument("--repeats", type=int, default=5)
args = parser.parse_args()
cores = sorted(os.sched_getaffinity(0))[: max(args.threads, args.processes + 1)]
os.sched_setaffinity(0, cores)  # Before any library starts its threads.

import numpy as np
from timing import median_and_range, seconds_in_turns

from faceage_jax.data.dataset import data_root
from faceage_jax.distributed import mesh
from faceage_jax.experiments.setup.load_config import load_config
from faceage_jax.experiments.setup.plan import make_plan

_IMAGES_PER_CORE = 2000


def main() -> None:
    plan = make_plan(load_config(args.config, {"init": "random"}), data_root(None))
    pipeline = dataclasses.replace(plan.pipeline, workers=args.threads, processes=args.processes)
    count, rows = -(-_IMAGES_PER_CORE * len(cores) // pipeline.batch), np.arange(len(plan.dataset.rows))
    began = time.perf_counter()
    with pipeline.training(rows, plan.dataset.labels, range(10**9), 0) as batches:
        sent = mesh.sent_ahead(batches, 0)
        next(sent)
        starting, trainer_began = time.perf_counter() - began, time.process_time()
        seconds = seconds_in_turns({"read": lambda: sum(1 for _ in itertools.islice(sent, count))}, args.repeats)
        own = (time.process_time() - trainer_began) / ((args.repeats + 2) * count * pipeline.batch)
        began = time.perf_counter()
    rates = [count * pipeline.batch / one for one in seconds["read"]]
    print(
        f"{plan.dataset.name} at {plan.config.res} px on {len(cores)} cores: {median_and_range(rates, 0)} images/s, "
        f"for {1e6 * own:.0f} microseconds each of the trainer's process; "
        f"{starting:.1f} s to start and {time.perf_counter() - began:.1f} s to stop"
    )


if __name__ == "__main__":
    main()
