"""A model's arrays by name, apart from its structure: what jit, Orbax and safetensors handle."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx

from faceage_jax.models.interface import Compute
from faceage_jax.models.model import AgeModel, Architecture

Arrays = dict[str, Any]

_STEMS = ("backbone.embedding.", "backbone.conv1.", "backbone.bn1.")


class Weights(NamedTuple):
    params: Arrays  # What the optimiser trains.
    state: Arrays  # The rest: BatchNorm's statistics, the forest's leaves and its draw of units.

    def merged(self) -> Arrays:
        return self.params | self.state


def weights_of(module: nnx.Module) -> Weights:
    params, state = nnx.state(module, nnx.Param, ...)
    return Weights(_by_name(params), _by_name(state))


def model_with(architecture: Architecture, compute: Compute, arrays: Mapping[str, Any]) -> AgeModel:
    """Cheap enough to call inside a function that is being traced."""
    graph, shapes = _structure(architecture, compute)
    leaves = [arrays[name] for name in _by_name(shapes)]
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(shapes), leaves))


def blank_model(architecture: Architecture) -> AgeModel:
    """A model with shapes in place of arrays."""
    return nnx.merge(*_structure(architecture, Compute()), copy=True)


def expected_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape for name, leaf in _by_name(_structure(architecture, Compute())[1]).items()}


def stages_above(arrays: Arrays) -> dict[str, int]:
    """For each array, how many of the backbone's stages come after it. 0 for the head and the ABC branch."""
    stage = {name: int(found[1]) for name in arrays if (found := re.search(r"\.stages\.(\d+)\.", name))}
    last = max(stage.values())
    return {name: last + 1 if name.startswith(_STEMS) else last - stage.get(name, last) for name in arrays}


@functools.cache
def _structure(architecture: Architecture, compute: Compute) -> tuple[nnx.GraphDef[AgeModel], nnx.State]:
    return nnx.split(nnx.eval_shape(lambda: AgeModel(architecture, compute, nnx.Rngs(0))))


def _by_name(state: nnx.State) -> Arrays:
    # The last key of a path is the variable's own `value`.
    return {
        jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
