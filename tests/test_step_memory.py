"""What XLA sets aside for a backward pass on the CPU."""

import jax
from flax import nnx

from faceage_jax.models.backbones.swin import Block
from faceage_jax.models.layers.basic import run_block
from faceage_jax.models.layers.windows import Windows
from faceage_jax.runtime import xla

MAPS = jax.ShapeDtypeStruct((8, 28, 28, 64), "float32")


def maps_kept_for_a_block(remat):
    """How much a step's scratch memory grows with one more Swin block, in maps of the block's input."""
    graph, shapes = nnx.split(nnx.eval_shape(lambda: Block(64, 2, Windows.over(28, False), 0, "float32", nnx.Rngs(0))))

    def loss(blocks, x):
        for arrays in blocks:
            x = run_block(nnx.merge(graph, arrays), x, None, remat)
        return (x * x).sum()

    options = xla.compiler_options("cpu") | {"xla_backend_optimization_level": 0}
    step = jax.jit(jax.grad(loss), compiler_options=options)
    two, three = (step.lower([shapes] * n, MAPS).compile().memory_analysis().temp_size_in_bytes for n in (2, 3))
    return (three - two) / (4 * MAPS.size)


def test_a_block_keeps_only_what_its_backward_pass_reads():
    # Two norms' results before and after scaling 4, queries, keys and values 3, weights 1.5, mixed 1, the MLP 8.
    assert maps_kept_for_a_block(remat=False) < 18.5


def test_with_remat_it_keeps_little_more_than_its_input():
    assert maps_kept_for_a_block(remat=True) < 2
