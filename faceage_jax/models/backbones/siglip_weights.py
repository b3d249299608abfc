"""Converts Google's SigLIP weights to our layout."""

import re

import numpy as np
from jaxtyping import Float

from faceage_jax.models.interface import NamedArrays

_VISION = "vision_model."
_RENAMES = (
    (r"^embedding\.proj", "embeddings.patch_embedding"),
    (r"^embedding\.position", "embeddings.position_embedding.weight"),
    (r"^pooling\.norm1", "post_layernorm"),
    (r"^pooling\.norm2", "head.layernorm"),
    (r"^pooling\.(query|key|value)\.", "head.attention.in_proj_"),
    (r"^pooling\.proj", "head.attention.out_proj"),
    (r"^pooling", "head"),
    (r"^blocks", "encoder.layers"),
    (r"\.norm", ".layer_norm"),
    (r"\.proj", ".self_attn.out_proj"),
    (r"(kernel|scale)$", "weight"),
)
_POOLING_THIRDS = ("query", "key", "value")


def convert(fresh: NamedArrays, stored: NamedArrays) -> dict[str, np.ndarray]:
    """Returns the counterpart in `stored` of each of the encoder's arrays. Only the names in `fresh` matter."""
    converted = {}
    for name in fresh:
        theirs = name
        for pattern, replacement in _RENAMES:
            theirs = re.sub(pattern, replacement, theirs)
        theirs = _VISION + theirs
        if ".qkv." in name:
            array = np.concatenate([stored[theirs.replace("qkv", f"self_attn.{part}_proj")] for part in "qkv"])
        elif "in_proj_" in theirs:
            array = np.split(stored[theirs], 3)[_POOLING_THIRDS.index(name.split(".")[1])]
        else:
            array = stored[theirs]
        if name == "embedding.proj.kernel":
            array = array.transpose(2, 3, 1, 0).reshape(-1, len(array))
        elif name == "pooling.probe":
            array = array[0]
        elif name.endswith(".kernel"):
            array = array.T
        converted[name] = array
    return converted


def resize_positions(table: Float[np.ndarray, "tokens width"], tokens: int) -> Float[np.ndarray, "tokens width"]:
    import cv2  # It is imported here, so that the backbones run where only JAX and Flax are installed.

    old, new = round(len(table) ** 0.5), round(tokens**0.5)
    planes = [cv2.resize(plane.reshape(old, old), (new, new), interpolation=cv2.INTER_CUBIC) for plane in table.T]
    return np.stack(planes, -1).reshape(tokens, -1)
