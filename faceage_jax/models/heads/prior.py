"""The prior head adds a smooth, learned correction to the fixed logits of a built-in model, which are its prior.

Training never changes the prior, so weight decay pulls the head towards the built-in model's answers.
"""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from faceage_jax import distribution
from faceage_jax.ages import OLDEST, AgeScale, group_ranges
from faceage_jax.distribution import Estimate
from faceage_jax.errors import UserError
from faceage_jax.models.heads.softmax import soft_label_loss
from faceage_jax.models.interface import Ages, Head, HeadSpec, Keys, Outputs
from faceage_jax.models.layers.basic import Dense, dropout, gelu
from faceage_jax.models.registry import register

# The weights cover all of these ages whatever the scale, so any head can start from any other.
_AGES = np.arange(OLDEST + 1, dtype=np.float32)[None]
_TEMPERATURE = 117.0  # SigLIP's own.
RARITY = 0.3 * np.maximum(_AGES - 90, 0)  # Captions don't know how few people live that long.
_BROAD, FINE = 6, 32  # The numbers of curves over the ages that are summed.


@register("prior")
@dataclasses.dataclass(frozen=True)
class PriorSpec(HeadSpec):
    hidden: int = 128  # Units behind a finer correction. With 0 there is only the broad, linear one.
    dropout: float = 0.5
    sigma: float = 1.0  # Years, for the Gaussian around a newborn's label.
    sigma_growth: float = 0.05  # Added for each year of age.
    minors_weight: float = 1.0  # Multiplies the loss of ages under 18.
    middle_weight: float = 1.0  # Multiplies the loss of ages 35 to 59.
    captions: bool = True  # The prior compares the face with captions, as in earlier releases. It follows from `init`.

    def __post_init__(self) -> None:
        if not 0 <= self.dropout < 1 or self.sigma <= 0:
            raise UserError("In model.prior, set dropout from 0 to below 1, and sigma above 0.")

    def build(self, width: int, scale: AgeScale, rngs: nnx.Rngs) -> "PriorHead":
        if width % 2:
            raise UserError(f"The prior head needs features of even width, and this backbone gives {width}.")
        return PriorHead(self, width, scale, rngs)


class FittedPrior(nnx.Module):
    """Maps features to logits. benchmarks/rebuild_shipped.py fits it, and `init` brings it.

    People look older in old prints. A linear probe recognises those, and makes their distribution wider and younger.
    """

    def __init__(self, width: int) -> None:
        self.linear = nnx.Variable(jnp.zeros((width, FINE)))
        self.bias = nnx.Variable(jnp.zeros(OLDEST + 1))
        self.print_probe = nnx.Variable(jnp.zeros((width, 1)))
        self.print_threshold = nnx.Variable(jnp.zeros(1))
        self.print_ages = nnx.Variable(jnp.eye(OLDEST + 1))  # For each apparent age, a distribution of the true one.

    def __call__(self, x: Float[Array, "batch width"]) -> Float[Array, "batch ages"]:
        apparent = jax.nn.softmax(x @ self.linear[...] @ bumps(FINE) + self.bias[...][None])
        is_print = jax.nn.sigmoid(x @ self.print_probe[...] - self.print_threshold[...][None])
        return jnp.log(distribution.partly_moved(apparent, is_print, self.print_ages[...]) + 1e-30)


class PriorHead(Head):
    def __init__(self, spec: PriorSpec, width: int, scale: AgeScale, rngs: nnx.Rngs) -> None:
        self.spec, self.scale = spec, scale
        if spec.captions:
            self.captions = nnx.Variable(jnp.zeros((width // 2, OLDEST + 1)))
        else:
            self.prior = FittedPrior(width)
        self.broad = Dense(width, _BROAD, "float32", rngs, std=0)
        if spec.hidden:
            self.hidden = Dense(width, spec.hidden, "float32", rngs)
            self.fine = Dense(spec.hidden, FINE, "float32", rngs, std=0)

    def __call__(self, features: Float[Array, "batch width"], keys: Keys) -> Outputs:
        x = normalised(features)
        if self.spec.captions:  # The first half of the features is SigLIP's embedding.
            logits = _TEMPERATURE * _unit_halves(features)[:, 0] @ self.captions[...] - RARITY
        else:
            logits = self.prior(x)
        x = dropout(x, self.spec.dropout, keys)
        logits += self.broad(x) @ bumps(_BROAD)
        if self.spec.hidden:
            logits += self.fine(gelu(self.hidden(x))) @ bumps(FINE)
        if self.scale.groups:
            ranges = group_ranges(self.scale.groups).round().astype(int).clip(0, OLDEST)
            return jnp.stack([jax.nn.logsumexp(logits[:, low : high + 1], -1) for low, high in ranges], -1)
        return logits[:, self.scale.first : self.scale.last + 1]

    def loss(self, outputs: Outputs, ages: Ages) -> Float[Array, " batch"]:
        loss = soft_label_loss(outputs, ages, self.spec.sigma + self.spec.sigma_growth * ages[:, None], self.scale)
        bands, weights = [ages < 18, (ages >= 35) & (ages < 60)], [self.spec.minors_weight, self.spec.middle_weight]
        return loss if self.scale.groups else loss * jnp.select(bands, weights, 1)

    def estimate(self, outputs: Outputs) -> Estimate:
        probabilities = jax.nn.softmax(outputs)
        return Estimate(distribution.mean(probabilities, self.scale), probabilities)

    def inherit(self, trained: Head) -> bool:
        if not isinstance(trained, PriorHead) or trained.spec.captions != self.spec.captions:
            return False
        if self.spec.captions:
            self.captions = trained.captions
        else:
            self.prior = trained.prior
        self.broad = trained.broad
        if self.spec.hidden and trained.spec.hidden == self.spec.hidden:
            self.hidden, self.fine = trained.hidden, trained.fine
        return True


def check_prior(head: HeadSpec, source_arrays: Mapping[str, np.ndarray]) -> None:
    """Refuses to train a prior head if the model in `init`, whose arrays these are, does not bring its prior."""
    if not isinstance(head, PriorSpec):
        return
    if not np.any(source_arrays.get("head.captions" if head.captions else "head.prior.linear", 0)):
        raise UserError(
            "head=prior continues the head of a built-in model, which the weights in init lack. Use the siglip config "
            "with init=builtin, or choose another head, such as head=softmax."
        )


def normalised(features: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
    """Scales each half of the features to a mean square of 1."""
    return _unit_halves(features).reshape(features.shape) * (features.shape[1] // 2) ** 0.5


def _unit_halves(features: Float[Array, "batch width"]) -> Float[Array, "batch 2 half"]:
    halves = features.reshape(-1, 2, features.shape[1] // 2)
    return halves * jax.lax.rsqrt(jnp.square(halves).sum(-1, keepdims=True) + 1e-12)


def bumps(count: int) -> Float[np.ndarray, "count ages"]:
    """Returns Gaussians spaced evenly in the square root of age, since faces change fastest in childhood."""
    place = np.sqrt(_AGES.clip(0, 100) + 2)
    centres, spacing = np.linspace(place.min(), place.max(), count, retstep=True)
    return np.exp(-0.5 * np.square((place - centres[:, None]) / spacing)).astype(np.float32)
