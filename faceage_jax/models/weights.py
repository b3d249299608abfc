"""Separates a model's named arrays from its structure, because jit, Orbax and safetensors handle only arrays."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx

from faceage_jax.models.interface import Compute, Table
from faceage_jax.models.model import AgeModel, Architecture

Arrays = dict[str, Any]


class Weights(NamedTuple):
    params: Arrays  # What the optimiser trains.
    state: Arrays  # The rest: BatchNorm's statistics, the forest's leaves and its draw of units.

    def merged(self) -> Arrays:
        return self.params | self.state


def weights_of(module: nnx.Module) -> Weights:
    params, state = nnx.state(module, nnx.Param, ...)
    return Weights(_by_name(params), _by_name(state))


def part_of(named: Mapping[str, Any], part: str) -> Arrays:
    """Returns the entries of the "backbone" or the "head", by their names inside it."""
    return {name.removeprefix(f"{part}."): value for name, value in named.items() if name.startswith(f"{part}.")}


def model_with(architecture: Architecture, compute: Compute, arrays: Mapping[str, Any]) -> AgeModel:
    """Builds a model around the arrays, cheaply enough to do while tracing. Unused arrays may be left out."""
    graph, shapes = _structure(architecture, compute)
    leaves = [arrays.get(name, shape) for name, shape in _by_name(shapes).items()]
    return nnx.merge(graph, jax.tree.unflatten(jax.tree.structure(shapes), leaves))


def learning_weights(model: AgeModel) -> Weights:
    frozen = frozen_names(model.architecture)
    return Weights(*({name: arrays[name] for name in arrays if name not in frozen} for arrays in weights_of(model)))


@functools.cache
def frozen_names(architecture: Architecture) -> frozenset[str]:
    model = blank_model(architecture)
    frozen = set(map(id, _variables([list(link.modules) for link in model.frozen_and_learning()[0]]).values()))
    return frozenset(name for name, variable in _variables(model).items() if id(variable) in frozen)


def blank_model(architecture: Architecture) -> AgeModel:
    """Returns a model with shapes in place of arrays."""
    return nnx.merge(*_structure(architecture, Compute()), copy=True)


def expected_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape for name, leaf in _by_name(_structure(architecture, Compute())[1]).items()}


class Role(NamedTuple):
    """What the optimiser needs to know of a parameter."""

    in_head: bool
    stages_above: int  # How many of the backbone's stages come after it.
    decays: bool


def roles(architecture: Architecture) -> dict[str, Role]:
    model = blank_model(architecture)
    stages = reversed(model.backbone.stages_in_order())
    above = {id(param): count for count, stage in enumerate(stages) for param in _variables(list(stage)).values()}
    in_head = set(map(id, _variables(model.head).values()))
    return {
        name: Role(id(param) in in_head, above.get(id(param), 0), param.ndim > 1 and not isinstance(param, Table))
        for name, param in _variables(model).items()
        if isinstance(param, nnx.Param) and name not in frozen_names(architecture)
    }


def _variables(modules: Any) -> dict[str, nnx.Variable]:
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(modules) if isinstance(node, nnx.Variable)}


@functools.cache
def _structure(architecture: Architecture, compute: Compute) -> tuple[nnx.GraphDef[AgeModel], nnx.State]:
    return nnx.split(nnx.eval_shape(lambda: AgeModel(architecture, compute, nnx.Rngs(0))))


def _by_name(state: nnx.State) -> Arrays:
    # The last key of a path is the variable's own `value`.
    return {
        jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
