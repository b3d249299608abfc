"""Defines a custom backbone, a dense network over patches. It has no stages and no pretrained weights.

faceage train --config=examples/patch_backbone.py --workdir=runs/patches
faceage predict --model=runs/patches --parts=examples/patch_backbone.py photo.jpg
"""

import dataclasses

from flax import nnx

from faceage_jax import Backbone, BackboneSpec, Features, register
from faceage_jax.configs import abc_swin


@register("patches")
@dataclasses.dataclass(frozen=True)
class PatchesSpec(BackboneSpec):
    width: int = 128
    input_mean = input_std = (0.5, 0.5, 0.5)  # Pixels from -1 to 1.

    def build(self, res, compute, rngs):
        return Patches(self.width, res, compute.dtype, rngs)


class Patches(Backbone):
    def __init__(self, width, res, dtype, rngs):
        self.width = width  # The head is built to fit it.
        self.embed = nnx.Conv(3, 16, (4, 4), 4, dtype=dtype, rngs=rngs)
        self.mix = nnx.Linear(16 * (res // 4) ** 2, width, dtype=dtype, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, images, keys):
        """Returns the features. `keys` has a random key for each image in training, and is None otherwise."""
        tokens = nnx.gelu(self.embed(images))
        return Features(self.norm(nnx.gelu(self.mix(tokens.reshape(tokens.shape[0], -1)))))


def get_config(options):
    config = abc_swin.get_config({"init": "random", **options})
    config.name, config.model.backbone = "patches", "patches"
    return config
