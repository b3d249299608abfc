"""CORN (Shi, Cao and Raschka, 2023): a unit for each age says whether a face that has reached it is older still."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from faceage_jax.ages import AgeScale
from faceage_jax.distribution import Estimate
from faceage_jax.models.heads.softmax import smoothed_histogram
from faceage_jax.models.interface import Ages, Head, HeadSpec, Keys, Outputs
from faceage_jax.models.layers.basic import Dense
from faceage_jax.models.registry import register


@register("ordinal")
@dataclasses.dataclass(frozen=True)
class OrdinalSpec(HeadSpec):
    def build(self, width: int, scale: AgeScale, rngs: nnx.Rngs) -> "OrdinalHead":
        return OrdinalHead(width, scale, rngs)


class OrdinalHead(Head):
    def __init__(self, width: int, scale: AgeScale, rngs: nnx.Rngs) -> None:
        self.scale = scale
        self.logits = Dense(width, len(scale) - 1, "float32", rngs, std=0.001)

    def __call__(self, features: Float[Array, "batch width"], keys: Keys) -> Outputs:
        return self.logits(features)

    def loss(self, outputs: Outputs, ages: Ages) -> Float[Array, " batch"]:
        """Cross-entropy over the units whose age the label has reached, summed for each face."""
        units, whole = self.scale.bins[None, :-1], jnp.round(ages)[:, None]
        return (jax.nn.softplus(jnp.where(whole > units, -outputs, outputs)) * (whole >= units)).sum(-1)

    def estimate(self, outputs: Outputs) -> Estimate:
        older = jnp.exp(jnp.cumsum(jax.nn.log_sigmoid(outputs), -1))
        ones = jnp.ones_like(older[:, :1])
        probabilities = jnp.concatenate([ones, older], -1) * jnp.concatenate([jax.nn.sigmoid(-outputs), ones], -1)
        return Estimate(self.scale.first + (older > 0.5).astype(jnp.float32).sum(-1), probabilities)

    def start_from(self, ages: Float[np.ndarray, " images"]) -> None:
        prior = smoothed_histogram(ages, self.scale, 4.0)
        older = prior[::-1].cumsum()[::-1][1:]
        self.logits.bias = nnx.Param(jnp.asarray(np.log(older / prior[:-1]), jnp.float32))
