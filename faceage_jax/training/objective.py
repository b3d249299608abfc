"""What a training step lowers."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from faceage_jax import distribution
from faceage_jax.models.interface import Keys, Labels
from faceage_jax.models.model import AgeModel, Images


def losses(model: AgeModel, images: Images, labels: Labels, keys: Keys) -> dict[str, Float[Array, ""]]:
    """The batch's "loss", and whatever else the backbone logs."""
    outputs, features = model(images, keys)
    on_ages = model.head.loss(outputs, labels[:, 0])
    on_ranges = model.head.range_loss(outputs, distribution.bins_inside(labels, model.architecture.scale))
    loss = jnp.where(labels[:, 0] == labels[:, 1], on_ages, on_ranges).mean() + features.penalty
    return {"loss": loss, **(features.logs or {})}
