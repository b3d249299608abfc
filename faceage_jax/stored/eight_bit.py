"""Stores large kernels as 8-bit integers, with one step size for each output channel. They are computed in float32."""

import numpy as np

Arrays = dict[str, np.ndarray]

_STEP = ":step"  # No name of a weight has a colon.
_LARGE = 20_000  # Values. Smaller arrays, such as the stem's kernel and the leaves, would save little.


def packed(arrays: Arrays) -> Arrays:
    stored = dict(arrays)
    for name, array in arrays.items():
        if array.ndim > 1 and array.size > _LARGE:
            step = np.abs(array).max(tuple(range(array.ndim - 1))).clip(1e-30) / np.float32(127)
            stored |= {name: (array / step).round().astype(np.int8), name + _STEP: step}
    return stored


def unpacked(stored: Arrays) -> Arrays:
    return {
        name: array * stored[name + _STEP] if name + _STEP in stored else array
        for name, array in stored.items()
        if not name.endswith(_STEP)
    }
