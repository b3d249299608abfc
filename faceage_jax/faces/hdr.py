"""Tone-maps high dynamic range (ITU-R BT.2100) to 8-bit sRGB. Without that, HDR looks flat and grey."""

import functools

import cv2
import numpy as np
from jaxtyping import Float, UInt, UInt8

# Files name their curves and primaries by the numbers of ITU-T H.273.
PQ, HLG = CURVES = 16, 18
_TO_SRGB_PRIMARIES = {
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),  # BT.2020
    12: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),  # Display P3
}
_LUMINANCE = np.array([[0.2627], [0.678], [0.0593]], np.float32)
_WHITE = 203  # Nits: a sheet of paper, by BT.2408.
_KNEE = 0.6  # Of white. Brighter light is squeezed into what is left, as clipping would wipe out sunlit skin.
_TOP = 65535
_STRIP = 200_000  # Values at a time, so that the floats stay in the cache.


def tone_mapped(
    signal: UInt[np.ndarray, "height width 3"], curve: int, primaries: int, full_range: bool = True
) -> UInt8[np.ndarray, "height width 3"]:
    """Converts HDR to sRGB. `signal` is RGB that spans its type, or without `full_range` 16 to 235 parts of 256."""
    to_light = _light(curve, np.iinfo(signal.dtype).max, full_range)
    strips = np.array_split(signal, 1 + signal.size // _STRIP)
    return np.concatenate([_strip_mapped(to_light[strip], curve, primaries) for strip in strips if len(strip)])


def _strip_mapped(
    light: Float[np.ndarray, "rows width 3"], curve: int, primaries: int
) -> UInt8[np.ndarray, "rows width 3"]:
    if curve == HLG:  # It holds the scene's light, to which a display of 1,000 nits adds contrast.
        light *= 1000 / _WHITE * (light @ _LUMINANCE) ** 0.2
    if matrix := _TO_SRGB_PRIMARIES.get(primaries):
        light = cv2.transform(light, np.array(matrix))
    peak = functools.reduce(np.maximum, light.transpose(2, 0, 1)).clip(_KNEE)  # One gain a pixel keeps its hue.
    light *= (_TOP * (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak)[..., None]
    return _srgb()[light.clip(0, _TOP, light).astype(np.uint16)]


@functools.cache
def _light(curve: int, top: int, full_range: bool) -> Float[np.ndarray, " top+1"]:
    codes = np.arange(top + 1)
    signal = codes / top if full_range else ((codes * 256 / (top + 1) - 16) / 219).clip(0, 1)
    if curve == HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, bright).astype(np.float32)
    root = signal ** (32 / 2523)
    nits = 10_000 * ((root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)) ** (8192 / 1305)
    return (nits / _WHITE).astype(np.float32)


@functools.cache
def _srgb() -> UInt8[np.ndarray, " top+1"]:
    light = np.arange(_TOP + 1) / _TOP
    return (255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)).round().astype("u1")
