"""Defines the box that the whole package uses."""

import math
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

Xywh = tuple[int, int, int, int]  # How users give and get a box: x, y, width and height, in whole pixels.


class Box(NamedTuple):
    """An upright rectangle, given by its edges. The origin is the picture's top left corner."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_xywh(cls, x: float, y: float, width: float, height: float) -> Self:
        return cls(float(x), float(y), float(x + width), float(y + height))

    @property
    def xywh(self) -> Xywh:
        left, top, right, bottom = map(round, self)
        return left, top, right - left, bottom - top

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def size(self) -> float:
        """The side of a square with the same area."""
        return math.sqrt(self.area)

    @property
    def centre(self) -> Float[np.ndarray, " 2"]:
        return np.array([self.left + self.right, self.top + self.bottom]) / 2

    def shared_area(self, other: "Box") -> float:
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        return max(0, width) * max(0, height)

    def iou(self, other: "Box") -> float:
        """Returns the intersection over union."""
        shared = self.shared_area(other)
        return shared / (self.area + other.area - shared)
