"""Seconds by which a checkpoint delays the next step, at the paper's size.

    python benchmarks/save_delay.py [--config=abc_swin:size=base] [--saves=3] [--folder=DIR]

The state has the real shapes, with AdamW's moments and the best weights. The step is a stand-in that donates and
changes every array, so nothing large is compiled. The delay is a save and the step after it, less a step alone.
"""

from faceage_jax.runtime import allocator

allocator.keep_freed_memory()

import argparse
import contextlib
import statistics
import tempfile
import time
import uuid

import jax
import numpy as np

from faceage_jax.ages import AgeScale
from faceage_jax.distributed import mesh
from faceage_jax.experiments.setup.load_config import load_config
from faceage_jax.experiments.setup.machine import Machine
from faceage_jax.experiments.setup.plan import steps_of
from faceage_jax.io import buckets
from faceage_jax.models.weights import blank_model, learning_weights
from faceage_jax.runtime import xla
from faceage_jax.runtime.library_call import library_call
from faceage_jax.training.checkpoints import Checkpoint, Checkpoints

_START_SECONDS = 10  # Less than a real run takes to reach its first step.


def filled(name: str, shapes: object) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves(shapes)
    noise = np.random.default_rng(0).random(max(leaf.size for leaf in leaves), np.float32)
    return {
        f"{name}:{index}": noise[: leaf.size].reshape(leaf.shape).astype(leaf.dtype)
        for index, leaf in enumerate(leaves)
    }


@library_call()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="abc_swin:size=base")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="on a disk or in a bucket")
    args = parser.parse_args()
    xla.dispatch_in_turn()
    steps = steps_of(load_config(args.config, None), AgeScale())
    weights = learning_weights(blank_model(steps.architecture))
    state, best = mesh.replicate(filled("latest", jax.eval_shape(steps.begin, weights))), filled("best", weights)
    size = sum(array.nbytes for array in (state | best).values())
    print(f"{size / 1e9:.2f} GB in {len(state | best):,} arrays, {Machine.here()}", flush=True)
    change = jax.jit(lambda array: array + 1, donate_argnums=0)
    freed_memory = allocator.FreedMemory()

    def step() -> float:
        started = time.perf_counter()
        state.update({name: change(array) for name, array in state.items()})
        jax.block_until_ready(state)
        return time.perf_counter() - started

    folder = buckets.path(args.folder) / f"save-delay-{uuid.uuid4().hex}"
    with contextlib.ExitStack() as undo:
        undo.callback(folder.rmtree, missing_ok=True)
        checkpoints = undo.enter_context(contextlib.closing(Checkpoints(folder)))
        checkpoints.make_room(state | best)
        time.sleep(_START_SECONDS)
        for number in range(1, args.saves + 1):
            freed_memory.release_surplus()
            alone = statistics.median(step() for _ in range(3))
            started, cpu_before = time.perf_counter(), time.process_time()
            checkpoints.save(number, Checkpoint(state | best, {}))
            call, cpu = time.perf_counter() - started, time.process_time() - cpu_before
            delay = call + step() - alone
            checkpoints.wait()
            print(
                f"Save {number} delays the next step by {delay:.2f} s. The call takes {call:.2f} s ({cpu:.2f} s of "
                f"CPU), and the checkpoint is whole after {time.perf_counter() - started:.1f} s.",
                flush=True,
            )


if __name__ == "__main__":
    main()
