"""Defines the loss and the training step, and compiles them once for all folds and seeds of a config."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, Key, UInt8

from faceage_jax import distribution
from faceage_jax.data.pipeline import Batch
from faceage_jax.distributed import mesh as meshes
from faceage_jax.models.interface import Compute, Keys, Labels, Outputs
from faceage_jax.models.model import AgeModel, Architecture, Images
from faceage_jax.models.weights import Arrays, Weights, blank_model, learning_weights, model_with, roles
from faceage_jax.training.optimizer import OptimizerSpec

Logs = dict[str, Float[Array, ""]]
Pooled = Float[Array, "batch width"]


def losses(model: AgeModel, batch: Any, keys: Keys) -> tuple[Logs, Pooled]:
    """Returns the batch's "loss" together with the backbone's logs, and the features that the head received."""
    (images, labels, soft_targets), scale = batch, model.architecture.scale
    outputs, features = model(images, keys)
    on_ages = model.head.loss(outputs, labels[:, 0])
    on_ranges = model.head.range_loss(outputs, distribution.bins_inside(labels, scale))
    loss = jnp.where(labels[:, 0] == labels[:, 1], on_ages, on_ranges)
    if soft_targets is not None:
        # This is the head's own loss, averaged over the teacher's distribution, so its scale suits any head.
        on_each_age = jax.vmap(lambda age: model.head.loss(outputs, jnp.full(len(labels), age)), out_axes=1)(scale.bins)
        loss = (1 - soft_targets.sum(-1)) * loss + (soft_targets * on_each_age).sum(-1)
    return {"loss": loss.mean() + features.penalty, **(features.logs or {})}, features.pooled.astype(jnp.float32)


class Recent(NamedTuple):
    """Holds the features and labels of the last training images, newest first, for the head's periodic update."""

    features: Pooled
    labels: Labels
    filled: Bool[Array, " batch"]


class TrainState(NamedTuple):
    step: Int[Array, ""]
    weights: Weights
    moments: Any
    plateau: Any
    recent: Recent | None = None


class RunConstants(NamedTuple):
    """These values are traced and not compiled in, because they differ between folds and seeds."""

    seed: Any
    total_steps: Any


@dataclasses.dataclass(frozen=True)
class Steps:
    """Holds the pure functions of training. Equal instances share one compilation."""

    architecture: Architecture
    compute: Compute
    optimizer: OptimizerSpec
    accumulate: int = 1
    refit_from_steps: bool = False

    def begin(self, weights: Weights) -> TrainState:
        moments = self.optimizer.transformation(roles(self.architecture)).init(weights.params)
        state = TrainState(jnp.int32(0), weights, moments, self.optimizer.plateau().init(jnp.zeros(())))
        model = blank_model(self.architecture)
        if not (self.refit_from_steps and model.head.refit_every):
            return state
        count, width = model.head.refit_samples, model.backbone.width
        return state._replace(recent=Recent(jnp.zeros((count, width)), jnp.zeros((count, 2)), jnp.zeros(count, bool)))

    def train(
        self, state: TrainState, batch: Batch, requests: UInt8[Array, " batch"], run: RunConstants
    ) -> tuple[TrainState, Logs, UInt8[Array, ""], Recent | None]:
        """Takes one step. The last result is for `remember`, and stays sharded so that a step gathers no features.

        `requests` come with the batch, so that every host learns of any host's request at the same step.
        """
        params = state.weights.params
        keys = jax.random.split(jax.random.fold_in(jax.random.key(run.seed), state.step), len(batch.labels))
        gradients, model_state, logs, features = self._gradients(state.weights, batch, keys)
        rate = self.optimizer.rate((state.step + 0.5) / run.total_steps) * state.plateau.scale
        updates, moments = self.optimizer.transformation(roles(self.architecture)).update(
            gradients, state.moments, params
        )
        weights = Weights(optax.tree.add_scale(params, rate, updates), model_state)
        logs |= {"learning_rate": rate, "gradient_norm": optax.tree.norm(gradients)}
        newest = Recent(features, jnp.asarray(batch.labels), jnp.ones(len(features), bool)) if state.recent else None
        return state._replace(step=state.step + 1, weights=weights, moments=moments), logs, requests.max(), newest

    def remember(self, recent: Recent, newest: Recent) -> Recent:
        return jax.tree.map(_put_in_front, newest, recent)

    def after_validation(self, plateau: Any, error: Float[Array, ""]) -> Any:
        return self.optimizer.plateau().update((), plateau, value=error)[1]

    def outputs(self, weights: Weights, images: Images) -> Outputs:
        return self._model(weights)(images)[0]

    def refit(self, weights: Weights, outputs: Outputs, labels: Labels, mask: Bool[Array, " batch"]) -> Arrays:
        model = self._model(weights)
        model.head.refit(outputs, labels, mask)
        return learning_weights(model).state

    def refit_on_recent(self, weights: Weights, recent: Recent) -> Arrays:
        """Updates the head from stored features. Only the head runs again, without dropout."""
        return self.refit(weights, self._model(weights).head(recent.features, None), recent.labels, recent.filled)

    def _gradients(
        self, weights: Weights, batch: Batch, keys: Key[Array, " batch"]
    ) -> tuple[Arrays, Arrays, Logs, Pooled]:
        differentiate = jax.grad(self._loss, has_aux=True)
        if self.accumulate == 1:
            gradients, (state, logs, features) = differentiate(weights.params, weights.state, batch, keys)
            return gradients, state, logs, features

        def add_micro_batch(carried: tuple[Arrays, Arrays], micro: Any) -> tuple[tuple[Arrays, Arrays], Any]:
            total, state = carried
            gradients, (state, *results) = differentiate(weights.params, state, *micro)
            return (optax.tree.add_scale(total, 1 / self.accumulate, gradients), state), results

        # A micro-batch takes every n-th image, so that it is spread over all devices and no image moves.
        micros = jax.tree.map(lambda x: x.reshape(-1, self.accumulate, *x.shape[1:]).swapaxes(0, 1), (batch, keys))
        start = (optax.tree.zeros_like(weights.params), weights.state)
        (gradients, state), (logs, features) = jax.lax.scan(add_micro_batch, start, micros)
        return gradients, state, jax.tree.map(jnp.mean, logs), features.swapaxes(0, 1).reshape(len(keys), -1)

    def _loss(
        self, params: Arrays, state: Arrays, batch: Any, keys: Key[Array, " batch"]
    ) -> tuple[Float[Array, ""], tuple[Arrays, Logs, Pooled]]:
        model = self._model(Weights(params, state))
        logs, features = losses(model, batch, keys)
        return logs["loss"], (learning_weights(model).state, logs, features)

    def _model(self, weights: Weights) -> AgeModel:
        return model_with(self.architecture, self.compute, weights.merged())


def _put_in_front(new: Array, old: Array) -> Array:
    """This takes one collective, where joining the sharded rows to the others takes up to five."""
    room = jnp.concatenate([jnp.zeros(new.shape, new.dtype), old])
    return jax.lax.dynamic_update_slice_in_dim(room, new, 0, 0)[: len(old)]


class Compiled:
    """Holds the functions of `Steps`, compiled for a mesh."""

    def __init__(self, steps: Steps, mesh: Mesh) -> None:
        self._steps, self._mesh = steps, mesh
        self.begin = meshes.jit(steps.begin, mesh, donate_argnums=0)
        self.train = meshes.jit(steps.train, mesh, (False, True, True, False), (False,) * 3 + (True,), donate_argnums=0)
        self.remember = meshes.jit(steps.remember, mesh, (False, True))
        self.after_validation = meshes.jit(steps.after_validation, mesh)
        self.outputs = meshes.jit(steps.outputs, mesh, (False, True))
        self.refit = meshes.jit(steps.refit, mesh)
        self.refit_on_recent = meshes.jit(steps.refit_on_recent, mesh)

    @functools.cached_property
    def blank_state(self) -> TrainState:
        """The training state, with shapes in place of arrays."""
        return self.begin.eval_shape(learning_weights(blank_model(self._steps.architecture)))

    def prepare(self, batch: int, example: Any, distilled: bool = False) -> jax.stages.Compiled:
        """Compiles `train` ahead of its first call, for a batch of inputs like `example`."""
        return self.train.lower(*self.train_inputs(batch, example, distilled)).compile()

    def train_inputs(self, batch: int, example: Any, distilled: bool) -> tuple[Any, ...]:
        """Returns the arguments of `train`, with shapes in place of arrays."""

        def like(leaf: Any, *rows: int) -> Any:
            sharding = meshes.by_batch(self._mesh) if rows else meshes.replicated(self._mesh)
            return jax.ShapeDtypeStruct((*rows, *leaf.shape), leaf.dtype, sharding=sharding)

        soft_targets = like(self._steps.architecture.scale.bins, batch) if distilled else None
        inputs = (
            Batch(like(example, batch), like(np.zeros(2, np.float32), batch), soft_targets),
            like(np.uint8(), batch),
        )
        state, constants = jax.tree.map(like, (self.blank_state, RunConstants(np.uint32(), np.int32())))
        return state, *inputs, constants


def compiled(steps: Steps, mesh: Mesh | None = None) -> Compiled:
    """Returns the shared `Compiled` for these steps, by default on all devices."""
    return _shared(steps, mesh or meshes.all_devices())


_shared = functools.cache(Compiled)
