"""Converts timm's ResNeXt-50 weights to our layout, so that they compute the same at a lower cardinality."""

import re

import jax.numpy as jnp
import numpy as np

from faceage_jax.models.interface import NamedArrays
from faceage_jax.models.layers.grouped_conv import widen_groups

_RENAMES = (
    (r"\.shortcut\.", ".downsample.0."),
    (r"\.shortcut_bn\.", ".downsample.1."),
    (r"\.(kernel|scale)$", ".weight"),
    (r"\.(mean|var)$", r".running_\1"),
)
_SCALES_WITH_KERNEL = {"kernel": 1, "mean": 1, "var": 2}
_LAST_STAGE = "stages.3."


def convert(fresh: NamedArrays, timm: NamedArrays, *, gated: bool, reopen: bool, kernel_scale: float) -> NamedArrays:
    """Returns the backbone's arrays that `timm` has a counterpart of, shaped like those in `fresh`."""
    converted = {}
    for name, target in fresh.items():
        if ".attention." in name:
            continue
        theirs = re.sub(r"^stages\.(\d+)", lambda stage: f"layer{int(stage[1]) + 1}", name)
        for pattern, replacement in _RENAMES:
            theirs = re.sub(pattern, replacement, theirs)
        array = timm[theirs]
        if name.endswith(".kernel"):
            array = array.transpose(2, 3, 1, 0)
            if target.ndim == 2:
                array = array[0, 0]
            elif ".conv2." in name and target.shape[2] % array.shape[2] == 0:
                array = np.asarray(widen_groups(jnp.asarray(array), target.shape[2]))
        elif gated and name.endswith((".bn3.scale", ".bn3.bias")):
            array = 2 * array  # A new attention layer gates by one half.
        if reopen:
            array = array * np.float32(_reopening(name))
        power = _SCALES_WITH_KERNEL.get(name.rpartition(".")[2], 0)
        converted[name] = array * np.float32(kernel_scale**power)
    return converted


def _reopening(name: str) -> float:
    """Returns the factor on an array that lets the third stage's features through the last.

    ImageNet training leaves the last stage's biases so low that most of its units are off for a face, and pass
    no gradient. Its blocks become nearly the identity, with the biases at zero.
    """
    if not name.startswith(_LAST_STAGE):
        return 1
    if name.endswith((".bn3.bias", ".shortcut_bn.bias")):
        return 0
    return 0.1 if name.endswith(".bn3.scale") else 1
