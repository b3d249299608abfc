"""Loads a file of pretrained weights into a backbone."""

from pathlib import Path

import numpy as np
import safetensors

from faceage_jax.errors import UserError
from faceage_jax.models.interface import BackboneSpec
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import Arrays, expected_shapes, part_of
from faceage_jax.runtime import parallel


def converted(spec: BackboneSpec, fresh: Arrays, path: Path, published: bool) -> Arrays:
    """Returns the file's arrays, converted to replace those of the newly initialised backbone `fresh`."""
    remedy = f"Use weights laid out as those published for {spec.name} at this size, or init=random."
    try:
        with safetensors.safe_open(path, "numpy") as file:
            # SigLIP's file also holds a large text encoder, which is never read.
            names = [name for name in file.keys() if not name.startswith("text_model.")]  # noqa: SIM118
            arrays = spec.convert(fresh, {name: np.asarray(file.get_tensor(name), "f4") for name in names}, published)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is not a safetensors file ({error}). {remedy}") from error
    except KeyError as error:
        raise UserError(f"{path} has no array {error}. {remedy}") from error
    for name, array in arrays.items():
        if array.shape != fresh[name].shape:
            raise UserError(f"{path} gives {name} the shape {array.shape}, not {fresh[name].shape}. {remedy}")
    return dict(zip(arrays, parallel.map_in_threads(np.ascontiguousarray, arrays.values()), strict=True))


def fixed_by(architecture: Architecture, path: Path, published: bool) -> Arrays:
    """Returns the model's arrays that come entirely from the file, with no randomly initialised part."""
    shapes = part_of(expected_shapes(architecture), "backbone")
    unknown = {name: np.broadcast_to(np.float32(np.nan), shape) for name, shape in shapes.items()}
    arrays = converted(architecture.backbone, unknown, path, published)
    return {f"backbone.{name}": array for name, array in arrays.items() if not np.isnan(array.sum())}
