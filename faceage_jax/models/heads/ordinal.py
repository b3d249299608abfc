"""The ordinal head is CORN (Shi, Cao and Raschka, 2023). For each age, a unit gives P(older | at least this age)."""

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

_OWN_SCALE = 0.1  # Multiplies each unit's own weights where there are shared ones, so that they learn more slowly.
_SHARED_VECTORS = 12


@register("ordinal")
@dataclasses.dataclass(frozen=True)
class OrdinalSpec(HeadSpec):
    # Add weights that neighbouring ages share to every unit's own. Without them, a unit learns only from the few faces
    # of exactly its age, and a short run does not converge. The loss and the possible functions are the same.
    shared: bool = True

    def build(self, width: int, scale: AgeScale, rngs: nnx.Rngs) -> "OrdinalHead":
        return OrdinalHead(self, width, scale, rngs)


class OrdinalHead(Head):
    def __init__(self, spec: OrdinalSpec, width: int, scale: AgeScale, rngs: nnx.Rngs) -> None:
        self.spec, self.scale = spec, scale
        self.logits = Dense(width, len(scale) - 1, "float32", rngs, std=0.001)
        if spec.shared:
            self.shared = Dense(width, _SHARED_VECTORS, "float32", rngs, std=0)

    def __call__(self, features: Float[Array, "batch width"], keys: Keys) -> Outputs:
        if self.spec.shared:
            centres, units = np.arange(_SHARED_VECTORS), np.linspace(0, _SHARED_VECTORS - 1, len(self.scale) - 1)
            closeness = np.exp(-0.5 * np.square(centres[:, None] - units[None])).astype(np.float32)
            return self.shared(features) @ closeness + self.logits(_OWN_SCALE * features)
        return self.logits(features)

    def loss(self, outputs: Outputs, ages: Ages) -> Float[Array, " batch"]:
        """Sums, for each face, the cross-entropy of the units whose age is at most its label."""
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

    def inherit(self, trained: Head) -> bool:
        """Takes over a head that has no shared weights, with the same outputs."""
        if not (isinstance(trained, OrdinalHead) and trained.scale == self.scale and not trained.spec.shared):
            return False
        self.logits.kernel = nnx.Param(trained.logits.kernel[...] / (_OWN_SCALE if self.spec.shared else 1))
        self.logits.bias = trained.logits.bias
        return True
