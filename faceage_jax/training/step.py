"""The compiled functions of a run. Folds and seeds of one config share them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, Key, UInt8

from faceage_jax.data.pipeline import Batch
from faceage_jax.distributed import mesh as meshes
from faceage_jax.models.interface import Compute, Labels, Outputs
from faceage_jax.models.model import AgeModel, Architecture, Images
from faceage_jax.models.weights import Arrays, Weights, learning_weights, model_with, roles
from faceage_jax.training import objective
from faceage_jax.training.optimizer import OptimizerSpec

Logs = dict[str, Float[Array, ""]]


class TrainState(NamedTuple):
    step: Int[Array, ""]
    weights: Weights
    moments: Any
    plateau: Any


class RunConstants(NamedTuple):
    """Traced rather than compiled in, since they differ between folds and seeds."""

    seed: Any
    total_steps: Any


@dataclasses.dataclass(frozen=True)
class Steps:
    """The functions before compilation. Equal values compile once."""

    architecture: Architecture
    compute: Compute
    optimizer: OptimizerSpec
    accumulate: int = 1

    def begin(self, weights: Weights) -> TrainState:
        moments = self.optimizer.transformation(roles(self.architecture)).init(weights.params)
        return TrainState(jnp.int32(0), weights, moments, self.optimizer.plateau().init(jnp.zeros(())))

    def train(
        self, state: TrainState, batch: Batch, requests: UInt8[Array, " batch"], run: RunConstants
    ) -> tuple[TrainState, Logs, UInt8[Array, ""]]:
        """`requests` ride along with the batch, so that every host learns of any host's at the same step."""
        params = state.weights.params
        keys = jax.random.split(jax.random.fold_in(jax.random.key(run.seed), state.step), len(batch.labels))
        gradients, model_state, logs = self._gradients(state.weights, batch, keys)
        rate = self.optimizer.rate((state.step + 0.5) / run.total_steps) * state.plateau.scale
        updates, moments = self.optimizer.transformation(roles(self.architecture)).update(
            gradients, state.moments, params
        )
        weights = Weights(optax.tree.add_scale(params, rate, updates), model_state)
        logs |= {"learning_rate": rate, "gradient_norm": optax.tree.norm(gradients)}
        return TrainState(state.step + 1, weights, moments, state.plateau), logs, requests.max()

    def after_validation(self, plateau: Any, error: Float[Array, ""]) -> Any:
        return self.optimizer.plateau().update((), plateau, value=error)[1]

    def outputs(self, weights: Weights, images: Images) -> Outputs:
        return self._model(weights)(images)[0]

    def refit(self, weights: Weights, outputs: Outputs, labels: Labels, mask: Bool[Array, " batch"]) -> Arrays:
        model = self._model(weights)
        model.head.refit(outputs, labels, mask)
        return learning_weights(model).state

    def _gradients(self, weights: Weights, batch: Batch, keys: Key[Array, " batch"]) -> tuple[Arrays, Arrays, Logs]:
        differentiate = jax.grad(self._loss, has_aux=True)
        if self.accumulate == 1:
            gradients, (state, logs) = differentiate(weights.params, weights.state, batch, keys)
            return gradients, state, logs

        def add_micro_batch(carried: tuple[Arrays, Arrays], micro: Any) -> tuple[tuple[Arrays, Arrays], Logs]:
            total, state = carried
            gradients, (state, logs) = differentiate(weights.params, state, *micro)
            return (optax.tree.add_scale(total, 1 / self.accumulate, gradients), state), logs

        # Every n-th image, so that each micro-batch is spread over all devices and none moves.
        micros = jax.tree.map(lambda x: x.reshape(-1, self.accumulate, *x.shape[1:]).swapaxes(0, 1), (batch, keys))
        start = (optax.tree.zeros_like(weights.params), weights.state)
        (gradients, state), logs = jax.lax.scan(add_micro_batch, start, micros)
        return gradients, state, jax.tree.map(jnp.mean, logs)

    def _loss(
        self, params: Arrays, state: Arrays, batch: Any, keys: Key[Array, " batch"]
    ) -> tuple[Float[Array, ""], tuple[Arrays, Logs]]:
        model = self._model(Weights(params, state))
        logs = objective.losses(model, batch.images, batch.labels, keys)
        return logs["loss"], (learning_weights(model).state, logs)

    def _model(self, weights: Weights) -> AgeModel:
        return model_with(self.architecture, self.compute, weights.merged())


class Compiled:
    """`Steps` over a mesh."""

    def __init__(self, steps: Steps, mesh: Mesh) -> None:
        self.begin = meshes.jit(steps.begin, mesh, donate_argnums=0)
        self.train = meshes.jit(steps.train, mesh, (False, True, True, False), donate_argnums=0)
        self.after_validation = meshes.jit(steps.after_validation, mesh)
        self.outputs = meshes.jit(steps.outputs, mesh, (False, True))
        self.refit = meshes.jit(steps.refit, mesh)


@functools.cache
def compiled(steps: Steps) -> Compiled:
    return Compiled(steps, meshes.all_devices())
