"""Computes soft decision trees with Gaussian leaves, for all trees at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

LogWeights = Float[Array, "batch trees leaves"]

_MIN_MASS = 1e-3  # Of one sample. A leaf with less is left as it is.


class Leaves(NamedTuple):
    mean: Float[Array, "trees leaves"]
    variance: Float[Array, "trees leaves"]


class Targets(NamedTuple):
    ranges: Float[Array, "batch 2"]  # Equal ends for an exact target.
    inside: Bool[Array, "batch bins"]
    bins: Float[np.ndarray, " bins"]


def route(splits: Float[Array, "batch trees nodes"]) -> LogWeights:
    """Returns the log-probability of reaching each leaf. Node n goes left, to 2n + 1, with sigmoid(splits[n])."""
    trees, nodes = splits.shape[1:]
    left, right = jax.nn.log_sigmoid(splits), jax.nn.log_sigmoid(-splits)
    reached = jnp.zeros_like(splits[..., :1])
    while (width := reached.shape[-1]) <= nodes:
        level = slice(width - 1, 2 * width - 1)
        children = jnp.stack([reached + left[..., level], reached + right[..., level]], -1)
        reached = children.reshape(-1, trees, 2 * width)
    return reached


def log_density(leaves: Leaves, targets: Float[Array, " batch"]) -> Float[Array, "batch trees leaves"]:
    return _log_normal(targets[:, None, None], leaves)


def _log_normal(values: Float[Array, "batch ..."], leaves: Leaves) -> Float[Array, "batch trees leaves"]:
    mean, variance = leaves.mean[None], leaves.variance[None]
    return -0.5 * (jnp.square(values - mean) / variance + jnp.log(2 * jnp.pi * variance))


def update_leaves(
    leaves: Leaves,
    log_weights: LogWeights,
    targets: Targets,
    mask: Bool[Array, " batch"],
    rounds: int,
    variance_floor: float,
) -> Leaves:
    """Runs expectation-maximisation with the routing frozen. Samples outside `mask` are ignored."""

    def one_round(_: int, leaves: Leaves) -> Leaves:
        fit, y, y_variance = _as_leaves_see(targets, leaves)
        share = jnp.where(mask[:, None, None], jax.nn.softmax(log_weights + fit), 0)
        mass = share.sum(0)
        share /= jnp.maximum(mass, _MIN_MASS)[None]
        new_mean = (share * y).sum(0)
        new_variance = jnp.maximum((share * (jnp.square(y - new_mean[None]) + y_variance)).sum(0), variance_floor)
        used = mass >= _MIN_MASS
        return Leaves(jnp.where(used, new_mean, leaves.mean), jnp.where(used, new_variance, leaves.variance))

    return jax.lax.fori_loop(0, rounds, one_round, leaves)


def _as_leaves_see(targets: Targets, leaves: Leaves) -> tuple[LogWeights, LogWeights, LogWeights]:
    """Returns each target's log-likelihood under each leaf, and its mean and variance if it came from that leaf."""
    low, high = (targets.ranges[:, end, None, None] for end in range(2))
    nearest = jnp.clip(leaves.mean[None], low, high)
    offsets = targets.bins[:, None, None] - leaves.mean[None]
    density = jnp.exp(log_density(leaves, jnp.asarray(targets.bins)))
    mass, first, second = (
        jnp.einsum("ib,btl->itl", targets.inside.astype(density.dtype), density * offsets**power, precision="highest")
        for power in range(3)
    )
    # A range far out in a leaf's tail has no mass in float32, and counts as its nearest end.
    wide, mass = (low < high) & (mass > 1e-20), jnp.maximum(mass, 1e-20)
    return (
        jnp.where(wide, jnp.log(mass), _log_normal(nearest, leaves)),
        jnp.where(wide, leaves.mean[None] + first / mass, nearest),
        jnp.where(wide, jnp.maximum(second / mass - jnp.square(first / mass), 0), 0),
    )


def bin_probabilities(leaves: Leaves, edges: Float[Array, " bins-1"]) -> Float[Array, "trees leaves bins"]:
    """Returns each leaf's mass between the edges. The end bins take the tails."""
    z = (edges[None, None] - leaves.mean[..., None]) * jax.lax.rsqrt(2 * leaves.variance)[..., None]
    below = 0.5 * (1 + jax.lax.erf(z))
    ends = jnp.zeros_like(below[..., :1])
    return jnp.maximum(jnp.concatenate([below, ends + 1], -1) - jnp.concatenate([ends, below], -1), 0)
