"""CA-XTree's head is a small network whose units route an image through a forest of soft trees."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from faceage_jax.ages import AgeScale
from faceage_jax.distribution import Estimate, bins_inside
from faceage_jax.errors import UserError
from faceage_jax.models.interface import Ages, Head, HeadSpec, Keys, Labels, Outputs
from faceage_jax.models.layers import soft_trees
from faceage_jax.models.layers.basic import Dense, dropout
from faceage_jax.models.registry import register

MAX_DEPTH = 10
MAX_LEAVES = 65_536  # Over all trees.
_UNITS = 128
_RANGE_WEIGHT = 0.02  # Brings a log-likelihood to the size of the squared error.


class TreeState(nnx.Variable):
    """A variable that is saved with the model, but not trained by the optimiser."""


@register("forest")
@dataclasses.dataclass(frozen=True)
class ForestSpec(HeadSpec):
    trees: int = 5
    depth: int = 6
    hidden: int = 2048
    initial_gain: float = 1.0  # Multiplies the first layer's starting weights.
    dropout: float = 0.5
    update_every: int = 50
    update_samples: int = 500
    update_rounds: int = 20
    min_spread: float = 0.5  # Years: the least standard deviation of a leaf.
    likelihood_weight: float = 0.0  # On the leaves' negative log-likelihood, beside the squared error.
    ordered: bool = False  # Each tree sorts its draw, so that a unit splits at about the same age in all of them.

    def __post_init__(self) -> None:
        if not 1 <= self.depth <= MAX_DEPTH:
            raise UserError(f"model.forest.depth is {self.depth}. Set it from 1 to {MAX_DEPTH}.")
        if not 1 <= self.trees <= (most := MAX_LEAVES >> self.depth):
            raise UserError(f"model.forest.trees is {self.trees}. At depth {self.depth}, set it from 1 to {most}.")
        if not 0 <= self.dropout < 1:
            raise UserError(f"model.forest.dropout is {self.dropout}. Set it from 0 to below 1.")
        if self.min_spread < 0.01:
            raise UserError(f"model.forest.min_spread is {self.min_spread}. Set it to 0.01 or more.")
        for name in ("hidden", "update_every", "update_samples", "update_rounds"):
            if getattr(self, name) < 1:
                raise UserError(f"model.forest.{name} is {getattr(self, name)}. Set it to 1 or more.")

    def build(self, width: int, scale: AgeScale, rngs: nnx.Rngs) -> "ForestHead":
        return ForestHead(self, width, scale, rngs)


class ForestHead(Head):
    """A forest of soft trees. Its leaves hold age / 100, or for age groups the index scaled to 0-1."""

    def __init__(self, spec: ForestSpec, width: int, scale: AgeScale, rngs: nnx.Rngs) -> None:
        self.spec, self.scale = spec, scale
        self.refit_every, self.refit_samples = spec.update_every, spec.update_samples
        self.unit = float(scale.last if scale.groups else 100)
        self.variance_floor = ((0.25 if scale.groups else spec.min_spread) / self.unit) ** 2

        leaves = 2**spec.depth
        units = max(_UNITS, leaves)
        self.fc1 = Dense(width, spec.hidden, "float32", rngs, std=spec.initial_gain * width**-0.5)
        self.fc2 = Dense(spec.hidden, units, "float32", rngs, std=spec.hidden**-0.5)
        draws = jax.random.permutation(rngs.params(), jnp.tile(jnp.arange(units), (spec.trees, 1)), 1, True)
        self.split_units = TreeState(_in_order(draws[:, : leaves - 1]) if spec.ordered else draws[:, : leaves - 1])
        self.leaf_mean = TreeState(jnp.tile(jnp.linspace(0, 1, leaves), (spec.trees, 1)))
        self.leaf_variance = TreeState(jnp.full((spec.trees, leaves), 0.01, jnp.float32))

    @property
    def leaves(self) -> soft_trees.Leaves:
        return soft_trees.Leaves(self.leaf_mean[...], self.leaf_variance[...])

    def __call__(self, features: Float[Array, "batch width"], keys: Keys) -> Outputs:
        return self.fc2(dropout(nnx.relu(self.fc1(features)), self.spec.dropout, keys))

    def log_leaf_weights(self, outputs: Outputs) -> soft_trees.LogWeights:
        return soft_trees.route(jnp.take(outputs, self.split_units[...], axis=1, mode="clip"))

    def loss(self, outputs: Outputs, ages: Ages) -> Float[Array, " batch"]:
        targets = ages / self.unit
        loss = jnp.square(self._mean(self._mixture(outputs)) - targets)
        if self.spec.likelihood_weight:
            joint = self.log_leaf_weights(outputs) + soft_trees.log_density(self.leaves, targets)
            loss -= self.spec.likelihood_weight * jax.nn.logsumexp(joint, -1).mean(-1)
        return loss

    def range_loss(self, outputs: Outputs, inside: Bool[Array, "batch bins"]) -> Float[Array, " batch"]:
        return _RANGE_WEIGHT * super().range_loss(outputs, inside)

    def estimate(self, outputs: Outputs) -> Estimate:
        mixture = self._mixture(outputs)
        edges = (np.arange(self.scale.first, self.scale.last, dtype=np.float32) + 0.5) / self.unit
        bins = soft_trees.bin_probabilities(self.leaves, jnp.asarray(edges))
        probabilities = jnp.matmul(mixture, bins.reshape(-1, len(self.scale)), precision="highest")
        # Leaves inherited from a model of a wider range can lie outside this one.
        return Estimate(jnp.clip(self._mean(mixture) * self.unit, self.scale.first, self.scale.last), probabilities)

    def start_from(self, ages: Float[np.ndarray, " images"]) -> None:
        # Ascending from left to right, so that every split starts out meaning "younger or older".
        targets, leaves = ages / self.unit, 2**self.spec.depth
        shares = np.tile(np.linspace(0, 1, leaves), (self.spec.trees, 1))
        if self.spec.ordered:  # Unit u of n splits at the quantile u / n, and a leaf lies between two splits.
            splits = (np.sort(self.split_units[...]) + 0.5) / self.fc2.out_features
            edges = np.pad(splits, ((0, 0), (1, 1)), constant_values=(0, 1))
            shares = (edges[:, :-1] + edges[:, 1:]) / 2
        variance = max(targets.var() / 16, self.variance_floor)
        self.leaf_mean.set_value(jnp.asarray(np.quantile(targets, shares), jnp.float32))
        self.leaf_variance.set_value(jnp.full((self.spec.trees, leaves), variance, jnp.float32))

    def inherit(self, trained: Head) -> bool:
        if not isinstance(trained, ForestHead) or trained.scale.groups != self.scale.groups:
            return False
        if any(getattr(trained.spec, name) != getattr(self.spec, name) for name in ("trees", "depth", "hidden")):
            return False
        nnx.update(self, nnx.state(trained))  # Leaves are in years, whatever the range.
        return True

    def refit(self, outputs: Outputs, labels: Labels, mask: Bool[Array, " batch"]) -> None:
        weights, rounds = self.log_leaf_weights(outputs), self.spec.update_rounds
        before, inside, bins = self.leaves, bins_inside(labels, self.scale), self.scale.bins / self.unit

        def update(over: slice) -> soft_trees.Leaves:
            targets = soft_trees.Targets(labels / self.unit, inside[:, over], bins[over])
            return soft_trees.update_leaves(before, weights, targets, mask, rounds, self.variance_floor)

        # Sharing ranges out over the bins is most of the work, and exact ages need none of it.
        has_ranges = (labels[:, 0] < labels[:, 1]).any()
        leaves = jax.lax.cond(has_ranges, lambda: update(slice(None)), lambda: update(slice(0)))
        self.leaf_mean.set_value(leaves.mean)
        self.leaf_variance.set_value(leaves.variance)

    def tree_leaves(self, outputs: Outputs) -> tuple[Array, Array, Array]:
        """Returns each leaf's log-weight, age and standard deviation, for explanations."""
        return self.log_leaf_weights(outputs), self.leaves.mean * self.unit, self.leaves.variance**0.5 * self.unit

    def _mixture(self, outputs: Outputs) -> Float[Array, "batch trees*leaves"]:
        """Returns the weights of all leaves, taking the forest as one mixture."""
        weights = jnp.exp(self.log_leaf_weights(outputs)) / self.spec.trees
        return weights.reshape(-1, self.leaf_mean.size)

    def _mean(self, mixture: Float[Array, "batch trees*leaves"]) -> Float[Array, " batch"]:
        return (mixture * self.leaves.mean.reshape(1, -1)).sum(-1)


def _in_order(units: Int[Array, "trees nodes"]) -> Int[Array, "trees nodes"]:
    """Orders each tree's units as in a binary search tree: lower units to the left, higher ones to the right."""
    leaves = units.shape[1] + 1
    ranks = [np.arange(gap // 2 - 1, leaves - 1, gap) for gap in leaves >> np.arange(leaves.bit_length() - 1)]
    return jnp.sort(units)[:, np.concatenate(ranks)]
