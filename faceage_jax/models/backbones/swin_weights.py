"""Converts timm's Swin weights to our layout, and widens them to make room for the ABC branch's channels."""

import re

import numpy as np
import scipy.ndimage
from jaxtyping import Float

from faceage_jax.models.backbones.swin import SwinSize
from faceage_jax.models.interface import NamedArrays

_RENAMES = (
    (r"^embedding\.", "patch_embed."),
    (r"^trunk\.stages\.", "layers."),
    (r"^trunk\.", ""),
    (r"\.merge\.", ".downsample."),
    (r"\.fc([12])\.", r".mlp.fc\1."),
    (r"\.position_bias$", ".relative_position_bias_table"),
    (r"\.(kernel|scale)$", ".weight"),
)
# New weights are this share of a fresh draw: small, yet enough for the branch to get a gradient.
_NEW_WEIGHT_SCALE = 0.25


def convert(size: SwinSize, widen: bool, fresh: NamedArrays, timm: NamedArrays) -> NamedArrays:
    """Returns the backbone's arrays that `timm` has a counterpart of, shaped like those in `fresh`."""
    converted = {}
    for name, target in fresh.items():
        if name.startswith("branch."):
            continue
        theirs = name
        for pattern, replacement in _RENAMES:
            theirs = re.sub(pattern, replacement, theirs)
        array = timm[theirs]
        if name == "embedding.proj.kernel":
            array = array.transpose(2, 3, 1, 0).reshape(-1, len(array))
        elif name.endswith("position_bias"):
            span = round(len(array) ** 0.5)
            array = resize_position_bias(array.reshape(span, span, -1), len(target))
        else:
            array = array.T
            if widen and name.startswith("trunk."):
                array = _widen(size, name, array, target)
        converted[name] = array
    return converted


def resize_position_bias(
    table: Float[np.ndarray, "span span heads"], span: int
) -> Float[np.ndarray, "span span heads"]:
    """Resizes the table for a window that shrank with the map, so that its largest offset still spans the face."""
    zoom = span / len(table)
    return scipy.ndimage.zoom(table, (zoom, zoom, 1), order=1, mode="nearest")


def _widen(size: SwinSize, name: str, old: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    growth = 9 / 8
    if tuple(round(length * growth) for length in old.shape) != fresh.shape:
        return old  # Another size's weights: the caller reports the mismatch.
    old = old.copy()
    if name.endswith(".scale"):  # The new, nearly zero channels shrink a LayerNorm's deviation.
        old /= growth**0.5
        wide = np.full_like(fresh, np.median(old))
    else:
        wide = _NEW_WEIGHT_SCALE * fresh
    if ".qkv." in name:  # Attention now divides by the root of a larger head size.
        old[..., : old.shape[-1] // 3] *= growth**0.5

    places = [
        (np.arange(blocks)[:, None] * (new // blocks) + np.arange(length // blocks)).ravel()
        for blocks, length, new in zip(_blocks(size, name, old.ndim), old.shape, wide.shape, strict=True)
    ]
    wide[np.ix_(*places)] = old
    return wide


def _blocks(size: SwinSize, name: str, rank: int) -> tuple[int, ...]:
    """Returns how many equal blocks each axis has. The old channels go first in every block."""
    stage = re.match(r"trunk\.stages\.(\d+)", name)
    heads = size.heads[int(stage[1])] if stage else 1
    if ".qkv." in name:
        return (1, 3 * heads)[-rank:]
    if name.endswith("attn.proj.kernel"):
        return heads, 1
    if ".merge." in name:
        return (4, 1)[:rank]
    return (1,) * rank
