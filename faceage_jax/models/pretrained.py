"""Putting a file of weights into a backbone, wholly or not at all."""

from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from faceage_jax.errors import UserError
from faceage_jax.models.interface import BackboneSpec
from faceage_jax.models.weights import Arrays


def converted(spec: BackboneSpec, fresh: Arrays, path: Path, published: bool) -> Arrays:
    """The arrays of `fresh`, a new backbone's, that the file replaces."""
    remedy = f"Use weights laid out as those published for {spec.name} at this size, or init=random."
    try:
        stored = {name: array.astype(np.float32) for name, array in safetensors.numpy.load_file(path).items()}
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is not a safetensors file ({error}). {remedy}") from error
    try:
        arrays = spec.convert(fresh, stored, published)
    except KeyError as error:
        raise UserError(f"{path} has no array {error}. {remedy}") from error
    for name, array in arrays.items():
        if array.shape != fresh[name].shape:
            raise UserError(f"{path} gives {name} the shape {array.shape}, not {fresh[name].shape}. {remedy}")
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}
