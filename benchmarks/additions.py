"""What each paper adds to the time of the trainer's own step, over its bare backbone with a softmax head.

python benchmarks/additions.py [--res=224] [--batch=8] [--repeats=7]
"""

import argparse
import math
import statistics
from typing import Any

from faceage_jax.runtime import allocator, xla

allocator.keep_freed_memory()

import jax
import numpy as np
from flax import nnx
from timing import median_and_range, seconds_in_turns

from faceage_jax.ages import AgeScale
from faceage_jax.data.pipeline import Batch
from faceage_jax.distributed import mesh
from faceage_jax.experiments.setup.load_config import load_config
from faceage_jax.experiments.setup.plan import steps_of
from faceage_jax.models.model import AgeModel
from faceage_jax.models.weights import weights_of
from faceage_jax.training.step import RunConstants, compiled

BARE = {
    "abc_swin:size=tiny": {"model.abc_swin.branch": "false"},
    "ca_xtree:size=base": {"model.resnext.attention": "off", "model.head": "softmax"},
}


def labels(count: int) -> np.ndarray:
    return np.linspace((1, 1), (80, 80), count, dtype=np.float32)


class Trainee:
    def __init__(self, named: str, overrides: dict[str, str]) -> None:
        self.config = config = load_config(named, overrides)
        steps = steps_of(config, AgeScale())
        self.compiled = compiled(steps)
        weights = weights_of(AgeModel(steps.architecture, steps.compute, nnx.Rngs(0)))
        self.state = self.compiled.begin(mesh.replicate(mesh.to_host(weights)))
        self.images = np.random.default_rng(0).integers(0, 256, (config.batch, config.res, config.res, 3), np.uint8)
        batch = Batch(self.images, labels(config.batch))
        self.inputs: Any = (batch, np.zeros(config.batch, np.uint8), RunConstants(np.uint32(0), np.int32(1000)))

    def flops(self) -> float:
        return self.compiled.train.lower(self.state, *self.inputs).cost_analysis()["flops"]

    def train(self) -> None:
        self.state, *_ = jax.block_until_ready(self.compiled.train(self.state, *self.inputs))

    def route(self) -> Any:
        return jax.block_until_ready(self.compiled.outputs(self.state.weights, self.images))


def time_leaf_update(forest: Trainee, step_seconds: float, repeats: int) -> None:
    spec, batch = forest.config.model.forest, forest.config.batch
    outputs = np.asarray(forest.route())[np.arange(spec.update_samples) % batch]
    samples = outputs, labels(len(outputs)), np.ones(len(outputs), bool)

    def fit() -> None:
        jax.block_until_ready(forest.compiled.refit(forest.state.weights, *samples))

    def reuse() -> None:
        jax.block_until_ready(forest.compiled.refit_on_recent(forest.state.weights, forest.state.recent))

    seconds = seconds_in_turns({"route": forest.route, "fit": fit, "reuse": reuse}, repeats)
    reusing = statistics.median(seconds["reuse"])
    share = reusing / (spec.update_every * step_seconds)
    print(f"  a leaf update from the last steps: {reusing:.2f} s, {share:.2%} of {spec.update_every} steps")
    routing = statistics.median(seconds["route"]) * math.ceil(len(outputs) / batch)
    fitting = statistics.median(seconds["fit"])
    print(
        f"  one from images of its own: {routing:.1f} s to route {len(outputs)} images and {fitting:.2f} s to fit, "
        f"as long as training on {(routing + fitting) / step_seconds * batch:.0f} images"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--res", default="224")
    parser.add_argument("--batch", default="8")
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    xla.dispatch_in_turn()
    for named, removed in BARE.items():
        sizes = {"res": args.res, "batch": args.batch}
        whole, bare = Trainee(named, sizes), Trainee(named, sizes | removed)
        seconds = seconds_in_turns({"whole": whole.train, "bare": bare.train}, args.repeats)
        added = [100 * (one / other - 1) for one, other in zip(seconds["whole"], seconds["bare"], strict=True)]
        print(
            f"{named}: {median_and_range(seconds['whole'], 2)} s a step, bare {median_and_range(seconds['bare'], 2)}; "
            f"adds {median_and_range(added)}% in time and {100 * (whole.flops() / bare.flops() - 1):.1f}% in FLOPs"
        )
        if whole.config.model.head == "forest":
            time_leaf_update(whole, statistics.median(seconds["whole"]), args.repeats)


if __name__ == "__main__":
    main()
