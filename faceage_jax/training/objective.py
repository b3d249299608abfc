"""What a training step lowers."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from faceage_jax import distribution
from faceage_jax.models.interface import Keys
from faceage_jax.models.model import AgeModel

Logs = dict[str, Float[Array, ""]]
Pooled = Float[Array, "batch width"]


def losses(model: AgeModel, batch: Any, keys: Keys) -> tuple[Logs, Pooled]:
    """The batch's "loss" with whatever else the backbone logs, and the features that the head was given."""
    (images, labels, soft_targets), scale = batch, model.architecture.scale
    outputs, features = model(images, keys)
    on_ages = model.head.loss(outputs, labels[:, 0])
    on_ranges = model.head.range_loss(outputs, distribution.bins_inside(labels, scale))
    loss = jnp.where(labels[:, 0] == labels[:, 1], on_ages, on_ranges)
    if soft_targets is not None:
        # The head's own loss, expected under the teacher's distribution: so it has the right size for any head.
        on_each_age = jax.vmap(lambda age: model.head.loss(outputs, jnp.full(len(labels), age)), out_axes=1)(scale.bins)
        loss = (1 - soft_targets.sum(-1)) * loss + (soft_targets * on_each_age).sum(-1)
    return {"loss": loss.mean() + features.penalty, **(features.logs or {})}, features.pooled.astype(jnp.float32)
