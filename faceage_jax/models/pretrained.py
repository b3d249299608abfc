"""Loading a file of pretrained weights into a backbone."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from faceage_jax.errors import UserError
from faceage_jax.models.interface import BackboneSpec
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import Arrays, expected_shapes, part_of
from faceage_jax.runtime import parallel


def converted(spec: BackboneSpec, fresh: Arrays, path: Path, published: bool) -> Arrays:
    """The file's arrays, converted to replace those of the newly initialised backbone `fresh`."""
    remedy = f"Use weights laid out as those published for {spec.name} at this size, or init=random."
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = spec.convert(fresh, _OnDemand(file), published)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is not a safetensors file ({error}). {remedy}") from error
    except KeyError as error:
        raise UserError(f"{path} has no array {error}. {remedy}") from error
    for name, array in arrays.items():
        if array.shape != fresh[name].shape:
            raise UserError(f"{path} gives {name} the shape {array.shape}, not {fresh[name].shape}. {remedy}")
    return dict(zip(arrays, parallel.map_in_threads(np.ascontiguousarray, arrays.values()), strict=True))


def fixed_by(architecture: Architecture, path: Path, published: bool) -> Arrays:
    """The model's arrays that come entirely from the file, with no randomly initialised part."""
    shapes = part_of(expected_shapes(architecture), "backbone")
    unknown = {name: np.broadcast_to(np.float32(np.nan), shape) for name, shape in shapes.items()}
    arrays = converted(architecture.backbone, unknown, path, published)
    return {f"backbone.{name}": array for name, array in arrays.items() if not np.isnan(array.sum())}


class _OnDemand(Mapping[str, np.ndarray]):
    """Reads each array only when it is needed, since a file may also hold a text tower."""

    def __init__(self, file: Any) -> None:
        self._file, self._names = file, set(file.keys())

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._names:
            raise KeyError(name)
        return self._file.get_tensor(name).astype(np.float32, copy=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
