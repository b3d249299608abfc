"""Accepting whoever is estimated at or over a challenge age: the two ways in which that goes wrong."""

import math
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from faceage_jax.ages import Ranges
from faceage_jax.distribution import Years
from faceage_jax.scoring.uncertainty import People, share_interval

ADULT = 18
CHALLENGE_AGES = (18, 21, 25)
TARGETS = (0.01, 0.05)  # Shares of minors accepted.


def challenge_ages(estimates: Years, labels: Ranges) -> dict[str, int]:
    """For each target, the lowest whole age that these validation photos say will meet it on new ones."""
    of_minors = np.sort(estimates[labels[:, 1] < ADULT])
    ranks = {str(share): math.ceil(round((len(of_minors) + 1) * (1 - share), 9)) for share in TARGETS}
    # With too few minors for a target, the age that stops them all is the most that can be said.
    return {share: max(ADULT, int(of_minors[:rank][-1]) + 1) for share, rank in ranks.items() if len(of_minors)}


def error_rates(estimates: Years, labels: Ranges, people: People, challenge: Float[Any, "*photos"]) -> dict[str, Any]:
    """A label that spans the adult age counts on neither side."""

    def rate(wrong: Bool[np.ndarray, " photos"], among: Bool[np.ndarray, " photos"]) -> dict[str, Any]:
        wrong, some = wrong[among], among.any()
        return {
            "count": int(wrong.sum()),
            "of": len(wrong),
            "share": float(wrong.mean()) if some else None,
            "interval": share_interval(wrong, people[among]) if some else None,
        }

    return {
        "minors_accepted": rate(estimates >= challenge, labels[:, 1] < ADULT),
        "adults_rejected": rate(estimates < challenge, labels[:, 0] >= ADULT),
    }
