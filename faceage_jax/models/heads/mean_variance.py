"""The mean-variance head (Pan et al., 2018) is a softmax with penalties on its mean's error and on its variance."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from faceage_jax.ages import AgeScale
from faceage_jax.models.heads.softmax import SoftmaxHead, SoftmaxSpec
from faceage_jax.models.interface import Ages, HeadSpec, Outputs
from faceage_jax.models.registry import register


@register("mean_variance")
@dataclasses.dataclass(frozen=True)
class MeanVarianceSpec(HeadSpec):
    mean_weight: float = 0.2
    variance_weight: float = 0.05

    def build(self, width: int, scale: AgeScale, rngs: nnx.Rngs) -> "MeanVarianceHead":
        return MeanVarianceHead(self, width, scale, rngs)


class MeanVarianceHead(SoftmaxHead):
    def __init__(self, spec: MeanVarianceSpec, width: int, scale: AgeScale, rngs: nnx.Rngs) -> None:
        super().__init__(SoftmaxSpec(), width, scale, rngs)
        self.mean_weight, self.variance_weight = spec.mean_weight, spec.variance_weight

    def loss(self, outputs: Outputs, ages: Ages) -> Float[Array, " batch"]:
        bins, (mean, probabilities) = self.scale.bins[None], self.estimate(outputs)
        cross_entropy = -(jax.nn.log_softmax(outputs) * (bins == jnp.round(ages)[:, None])).sum(-1)
        variance = (probabilities * jnp.square(bins - mean[:, None])).sum(-1)
        return cross_entropy + self.mean_weight * jnp.square(mean - ages) / 2 + self.variance_weight * variance
