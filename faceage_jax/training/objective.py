"""What a training step lowers."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from faceage_jax import distribution
from faceage_jax.models.interface import Keys, Labels
from faceage_jax.models.model import AgeModel, Images

Logs = dict[str, Float[Array, ""]]
Pooled = Float[Array, "batch width"]


def losses(model: AgeModel, images: Images, labels: Labels, keys: Keys) -> tuple[Logs, Pooled]:
    """The batch's "loss" with whatever else the backbone logs, and the features that the head was given."""
    outputs, features = model(images, keys)
    on_ages = model.head.loss(outputs, labels[:, 0])
    on_ranges = model.head.range_loss(outputs, distribution.bins_inside(labels, model.architecture.scale))
    loss = jnp.where(labels[:, 0] == labels[:, 1], on_ages, on_ranges).mean() + features.penalty
    return {"loss": loss, **(features.logs or {})}, features.pooled.astype(jnp.float32)
