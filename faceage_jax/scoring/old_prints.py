"""Corrects the estimates for scans of old prints, in which people look several years older than they are."""

import dataclasses

import numpy as np
from jaxtyping import Float

from faceage_jax import distribution
from faceage_jax.ages import AgeScale
from faceage_jax.distribution import Estimate, ModelOutput


@dataclasses.dataclass(frozen=True)
class PrintEffect:
    """How an old print changes the apparent age. The defaults were chosen on the odd-numbered people of FG-NET."""

    excess: float = 0.35  # This share of the apparent age is due to the print.
    grown_up: float = 25.0  # Above this apparent age, the excess no longer grows.
    spread: float = 0.8  # The standard deviation of the true age, divided by the square root of the apparent one.

    def true_ages(self, scale: AgeScale) -> Float[np.ndarray, "apparent true"]:
        """Returns a distribution of the true age for each apparent age."""
        apparent = scale.bins[:, None].astype(float)
        errors = apparent.T - (apparent - self.excess * apparent.clip(max=self.grown_up))
        density = np.exp(-0.5 * (errors / self.spread) ** 2 / (apparent + 1))
        return density / density.sum(1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class PrintCorrection:
    """Undoes the effect, as far as a linear classifier on the backbone's features takes the photo for an old print."""

    weights: tuple[float, ...]
    threshold: float
    effect: PrintEffect = PrintEffect()

    def __call__(self, output: ModelOutput, scale: AgeScale) -> Estimate:
        """The arrays may be NumPy's or JAX's."""
        (age, apparent), xp = output.estimate, output.embedding.__array_namespace__()
        logits = output.embedding @ np.array(self.weights, np.float32)[:, None] - self.threshold
        true_ages = self.effect.true_ages(scale).astype(np.float32)
        probabilities = distribution.partly_moved(apparent, xp.exp(-xp.logaddexp(0, -logits)), true_ages)
        change = distribution.median(probabilities, scale) - distribution.median(apparent, scale)
        return Estimate((age + change).clip(scale.first, scale.last), probabilities)
