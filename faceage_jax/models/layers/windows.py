"""Cuts a map into the (shifted) windows inside which tokens attend to each other."""

import dataclasses
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from faceage_jax.models.interface import FeatureMap
from faceage_jax.models.layers.basic import pad_to_multiple

WINDOW = 7
MASKED = -1e9  # The logit of a pair that may not attend.


@dataclasses.dataclass(frozen=True)
class Windows:
    """The windows of a square map. The map is padded to a whole number of them, and the padding masked."""

    side: int
    size: int
    shift: int

    @classmethod
    def over(cls, side: int, shifted: bool) -> Self:
        """Returns the windows for a map. A map that fits one window gets a window of its own size, and no shift."""
        return cls(side, min(side, WINDOW), WINDOW // 2 if shifted and side > WINDOW else 0)

    @property
    def across(self) -> int:
        return -(-self.side // self.size)

    def partition(self, x: FeatureMap) -> Float[Array, "batch windows tokens channels"]:
        x = pad_to_multiple(x, self.size)
        if self.shift:
            x = jnp.roll(x, (-self.shift, -self.shift), (1, 2))
        x = x.reshape(-1, self.across, self.size, self.across, self.size, x.shape[-1]).swapaxes(2, 3)
        return x.reshape(-1, self.across**2, self.size**2, x.shape[-1])

    def merge(self, x: Float[Array, "batch windows tokens channels"]) -> FeatureMap:
        x = x.reshape(-1, self.across, self.across, self.size, self.size, x.shape[-1]).swapaxes(2, 3)
        x = x.reshape(-1, self.across * self.size, self.across * self.size, x.shape[-1])
        if self.shift:
            x = jnp.roll(x, (self.shift, self.shift), (1, 2))
        return x[:, : self.side, : self.side]

    def offsets(self) -> Int[np.ndarray, "size size"]:
        """Returns key minus query along one axis, counted from the most negative offset."""
        places = np.arange(self.size)
        return places[None, :] - places[:, None] + self.size - 1

    def mask(self) -> Float[np.ndarray, "windows tokens tokens"] | None:
        """Keeps apart the tokens that only the roll, or the padding, put in one window."""
        if not self.shift and self.side % self.size == 0:
            return None
        places = np.arange(self.across * self.size)
        strip = np.roll(np.select([places < self.shift, places < self.side], [0, 1], 2), -self.shift)
        regions = (3 * strip[:, None] + strip[None, :]).reshape(self.across, self.size, self.across, self.size)
        regions = regions.swapaxes(1, 2).reshape(self.across**2, self.size**2)
        return np.where(regions[:, :, None] == regions[:, None, :], 0, MASKED).astype(np.float32)
