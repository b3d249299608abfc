"""Challenge ages. An age check accepts a person whose estimate is at or above the challenge age."""

import math

import numpy as np

from faceage_jax.ages import Ranges
from faceage_jax.distribution import Years

ADULT = 18
CHALLENGE_AGES = (18, 21, 25)
TARGETS = (0.01, 0.05)  # The shares of minors that a check may accept.


def challenge_ages(estimates: Years, labels: Ranges) -> dict[str, int]:
    """Returns, for each target, the lowest whole age that should meet it, judging by these validation photos."""
    of_minors = np.sort(estimates[labels[:, 1] < ADULT])
    ranks = {str(share): math.ceil(round((len(of_minors) + 1) * (1 - share), 9)) for share in TARGETS}
    # With too few minors for a target, the result is the age that rejects all of them.
    return {share: max(ADULT, int(of_minors[:rank][-1]) + 1) for share, rank in ranks.items() if len(of_minors)}
