"""ABC-Swin's head is a softmax over whole ages, trained towards a Gaussian around the label."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from faceage_jax import distribution
from faceage_jax.ages import AgeScale
from faceage_jax.distribution import Estimate
from faceage_jax.errors import UserError
from faceage_jax.models.interface import Ages, Head, HeadSpec, Keys, Outputs
from faceage_jax.models.layers.basic import Dense
from faceage_jax.models.registry import register


@register("softmax")
@dataclasses.dataclass(frozen=True)
class SoftmaxSpec(HeadSpec):
    sigma: float = 2.0  # Years.
    l1_weight: float = 0.0  # On the error of the expectation, beside the KL loss.

    def __post_init__(self) -> None:
        if self.sigma <= 0:
            raise UserError(f"model.softmax.sigma is {self.sigma}. Set it above 0.")

    def build(self, width: int, scale: AgeScale, rngs: nnx.Rngs) -> "SoftmaxHead":
        return SoftmaxHead(self, width, scale, rngs)


class SoftmaxHead(Head):
    def __init__(self, spec: SoftmaxSpec, width: int, scale: AgeScale, rngs: nnx.Rngs) -> None:
        self.spec, self.scale = spec, scale
        self.logits = Dense(width, len(scale), "float32", rngs, std=0.001)

    def __call__(self, features: Float[Array, "batch width"], keys: Keys) -> Outputs:
        return self.logits(features)

    def loss(self, outputs: Outputs, ages: Ages) -> Float[Array, " batch"]:
        loss = soft_label_loss(outputs, ages, self.spec.sigma, self.scale)
        return loss if self.scale.groups else loss + self.spec.l1_weight * jnp.abs(self.estimate(outputs).age - ages)

    def estimate(self, outputs: Outputs) -> Estimate:
        probabilities = jax.nn.softmax(outputs)
        return Estimate(distribution.mean(probabilities, self.scale), probabilities)

    def start_from(self, ages: Float[np.ndarray, " images"]) -> None:
        prior = smoothed_histogram(ages, self.scale, 2 * self.spec.sigma)
        self.logits.bias = nnx.Param(jnp.asarray(np.log(prior), jnp.float32))

    def inherit(self, trained: Head) -> bool:
        if not isinstance(trained, SoftmaxHead) or trained.scale.groups != self.scale.groups:
            return False
        # An age that is new starts as a less likely copy of the nearest one that was trained.
        wanted = np.arange(self.scale.first, self.scale.last + 1)
        nearest = wanted.clip(trained.scale.first, trained.scale.last)
        columns = nearest - trained.scale.first
        handicap = np.where(wanted == nearest, 0, 3 + 0.1 * np.abs(wanted - nearest)).astype(np.float32)
        assert trained.logits.bias is not None
        self.logits.kernel = nnx.Param(trained.logits.kernel[:, columns])
        self.logits.bias = nnx.Param(trained.logits.bias[columns] - handicap)
        return True


def soft_label_loss(logits: Outputs, ages: Ages, sigma: float | Array, scale: AgeScale) -> Float[Array, " batch"]:
    """Returns the KL divergence from a Gaussian around each label, or the cross-entropy for age groups."""
    log_predicted, offsets = jax.nn.log_softmax(logits), scale.bins[None] - ages[:, None]
    if scale.groups:  # A Gaussian over eight classes would give the true one less than half of the mass.
        return -(log_predicted * (offsets == 0)).sum(-1)
    log_target = jax.nn.log_softmax(-0.5 * jnp.square(offsets / sigma))
    return (jnp.exp(log_target) * (log_target - log_predicted)).sum(-1)


def smoothed_histogram(ages: Float[np.ndarray, " images"], scale: AgeScale, years: float) -> Float[np.ndarray, " bins"]:
    """Returns the smoothed histogram of the training ages, with a peak of about 1. It initialises a head's bias."""
    values, counts = np.unique(ages.round(), return_counts=True)
    prior = counts @ np.exp(-0.5 * np.square((scale.bins - values[:, None]) / (0.1 if scale.groups else years)))
    return prior / prior.max() + 1e-3
