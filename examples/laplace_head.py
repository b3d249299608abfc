"""Defines a custom head that predicts an age and a spread, and trains them as a Laplace distribution.

faceage train --config=examples/laplace_head.py --workdir=runs/laplace
faceage predict --model=runs/laplace --parts=examples/laplace_head.py photo.jpg
"""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

from faceage_jax import Estimate, Head, HeadSpec, register
from faceage_jax.configs import ca_xtree


@register("laplace")
@dataclasses.dataclass(frozen=True)
class LaplaceSpec(HeadSpec):
    min_spread: float = 1.0  # Each field is a setting: --config.model.laplace.min_spread=2

    def build(self, width, scale, rngs):
        return LaplaceHead(self, width, scale, rngs)


class LaplaceHead(Head):
    def __init__(self, spec, width, scale, rngs):
        self.spec, self.scale = spec, scale
        self.linear = nnx.Linear(width, 2, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, features, keys):
        """Returns any outputs, with a row for each image. Here they are the age and the spread."""
        place, spread = self.linear(features).T
        age = self.scale.first + (len(self.scale) - 1) * jax.nn.sigmoid(place - 1)
        return jnp.stack([age, self.spec.min_spread + 10 * jax.nn.softplus(spread)], 1)

    def loss(self, outputs, ages):
        """Returns the loss for exact ages. The loss for a range is derived from `estimate`."""
        age, spread = outputs.T
        return jnp.abs(age - ages) / spread + jnp.log(spread)

    def estimate(self, outputs):
        age, spread = outputs[:, :1], outputs[:, 1:]
        return Estimate(age[:, 0], jax.nn.softmax(-jnp.abs(self.scale.bins[None] - age) / spread))


def get_config(options):
    config = ca_xtree.get_config(options)
    config.name, config.model.head = "laplace", "laplace"
    return config
