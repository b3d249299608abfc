"""estimates.safetensors holds a run's raw estimates. Pooling reads this file, because users may edit the CSV."""

from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from jaxtyping import Float

from faceage_jax.data.protocols import Indices
from faceage_jax.distribution import Probabilities, Years
from faceage_jax.io import files

NAME = "estimates.safetensors"


class Estimates(NamedTuple):
    test_rows: Indices
    test_age: Years
    test_probabilities: Probabilities
    calibration_rows: Indices
    calibration_spread: Float[np.ndarray, "3 rows"]


def write(workdir: epath.Path, estimates: Estimates) -> None:
    arrays = {name: np.ascontiguousarray(array) for name, array in estimates._asdict().items()}
    files.write_atomically(workdir / NAME, safetensors.numpy.save(arrays))


def read(workdir: epath.Path) -> Estimates | None:
    """Returns None if the file is missing or damaged."""
    try:
        return Estimates(**safetensors.numpy.load((workdir / NAME).read_bytes()))
    except (FileNotFoundError, safetensors.SafetensorError, TypeError):
        return None
