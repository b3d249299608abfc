"""Training images a second from prepared shards, with the tuned recipe's augmentation, on one core under Linux.

    python benchmarks/input_pipeline.py [--config=abc_swin:dataset=demo,res=224]

Real photos decode more slowly than the demo's drawings. What a run spent waiting is in its metrics.json.
"""

import argparse
import os

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # Before any library starts its threads.

import numpy as np
from timing import median_and_range, seconds_in_turns

from faceage_jax.data.dataset import data_root
from faceage_jax.experiments.load_config import load_config
from faceage_jax.experiments.plan import make_plan

_IMAGES = 2000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="abc_swin:dataset=demo,res=224")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    plan = make_plan(load_config(args.config, {"init": "random"}), data_root(None))
    steps = range(-(-_IMAGES // plan.config.batch))

    def read() -> None:
        with plan.pipeline.training(np.arange(len(plan.dataset.rows)), plan.dataset.labels, steps, 0) as batches:
            for _ in batches:
                pass

    seconds = seconds_in_turns({"read": read}, args.repeats)["read"]
    rates = [len(steps) * plan.config.batch / time for time in seconds]
    print(f"{plan.dataset.name} at {plan.config.res} px: {median_and_range(rates, 0)} images/s")


if __name__ == "__main__":
    main()
