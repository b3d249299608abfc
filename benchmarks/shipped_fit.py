"""Fits a built-in model's head to the features of FairFace. Captions give the targets, but are not part of the head."""

import dataclasses

import numpy as np
import scipy
from jaxtyping import Float

from faceage_jax import distribution
from faceage_jax.ages import OLDEST, AgeScale, Ranges
from faceage_jax.models.heads.prior import FINE, RARITY, bumps
from faceage_jax.scoring.old_prints import PrintEffect

# Larger numbers match faces of any age.
AGE_CAPTIONS = [f"a photo of a {min(age, 100)} year old person." for age in range(OLDEST + 1)]
PRINT_CAPTIONS = ["an old scanned photograph.", "a modern digital photo."]

_TEMPERATURE = 112.0  # About SigLIP 2's own.
_BIAS_CURVES = 10
_DEGREE, _DAMPING = 8, 0.7  # Of the polynomials over the ages. Each degree's weights are so much smaller than the last.
_PRINT_SHARE = 0.02  # The share of FairFace that counts as old prints.
PRINT_GAIN = 4.0  # The standard deviation of the logit for old prints, over other photos.

type Features = Float[np.ndarray, "faces width"]  # Normalised as the head does it.
type Table = Float[np.ndarray, "faces ages"]
type Captions = Float[np.ndarray, "captions embedding"]


@dataclasses.dataclass(frozen=True)
class Recipe:
    outside_label: float = 0.1  # Multiplies the target's probabilities outside the labelled range.
    decay: float = 0.05
    invariance: float = 0.05  # The penalty on the change in the logits that an edit causes.


def soft_targets(features: Features, captions: Captions, ranges: Ranges, recipe: Recipe) -> Table:
    """Returns the distribution that the captions give each face, with most of its mass moved into the label's range."""
    half = captions.shape[1]
    logits = _TEMPERATURE * features[:, :half] @ captions.T / half**0.5 - RARITY
    outside = ~distribution.bins_inside(ranges, AgeScale())
    return scipy.special.softmax(logits + outside * np.log(recipe.outside_label), axis=1)


def age_weights(features: Features, edited: Features, targets: Table, recipe: Recipe) -> dict[str, np.ndarray]:
    """Returns the arrays of a `FittedPrior` that give the age. `edited` has a view of each of the first faces."""
    faces, changes = np.r_[features, edited], edited - features[: len(edited)]
    centre = faces.mean(0)
    # Shrinking the directions in which edits move the features turns both penalties into plain weight decay.
    _, lengths, axes = np.linalg.svd(changes / len(changes) ** 0.5, full_matrices=False)
    kept = (1 + recipe.invariance / recipe.decay * lengths**2) ** -0.5
    shrink = (np.eye(len(centre)) - axes.T * (1 - kept) @ axes) / recipe.decay**0.5
    polynomials = np.polynomial.legendre.legvander(np.linspace(-1, 1, FINE), _DEGREE).T[1:]
    heights = polynomials * _DAMPING ** np.arange(_DEGREE)[:, None]
    weights, bias = _fitted((faces - centre) @ shrink, heights @ bumps(FINE), np.r_[targets, targets[: len(edited)]])
    linear = shrink @ weights @ heights
    return {"linear": linear, "bias": bias - RARITY[0] - centre @ linear @ bumps(FINE)}


def print_weights(features: Features, captions: Captions) -> dict[str, np.ndarray]:
    """Returns the arrays of a `FittedPrior` that recognise and correct old prints."""
    probe = np.pad(captions[0] - captions[1], (0, captions.shape[1]))[:, None]
    probe *= PRINT_GAIN / (features @ probe).std()
    return {
        "print_probe": probe,
        "print_threshold": np.quantile(features @ probe, [1 - _PRINT_SHARE]),
        "print_ages": PrintEffect().true_ages(AgeScale()),
    }


def _fitted(
    inputs: Features, curves: Float[np.ndarray, "degrees ages"], targets: Table
) -> tuple[Float[np.ndarray, "width degrees"], Float[np.ndarray, " ages"]]:
    """Minimises the cross-entropy of the logits `inputs @ weights @ curves + bias`, plus the squared weights."""
    variances, axes = np.linalg.eigh(inputs.T @ inputs / len(inputs))
    scales = (1 + variances.clip(0) / 30)[:, None] ** -0.5  # L-BFGS needs far fewer steps on whitened inputs.
    whitened, smooth = inputs @ axes * scales.T, 10 * bumps(_BIAS_CURVES)

    def split(flat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return flat[_BIAS_CURVES:].reshape(-1, len(curves)), flat[:_BIAS_CURVES] @ smooth

    def value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = split(flat)
        logs = scipy.special.log_softmax(whitened @ weights @ curves + bias - RARITY, axis=1)
        errors = (np.exp(logs) - targets) / len(logs)
        gradient = whitened.T @ (errors @ curves.T) + scales**2 * weights
        value = np.square(scales * weights).sum() / 2 - (targets * logs).sum(1).mean()
        return value, np.r_[smooth @ errors.sum(0), gradient.ravel()]

    start = np.zeros(_BIAS_CURVES + inputs.shape[1] * len(curves))
    weights, bias = split(scipy.optimize.minimize(value_and_gradient, start, jac=True, method="L-BFGS-B", tol=1e-6).x)
    return axes @ (scales * weights), bias
