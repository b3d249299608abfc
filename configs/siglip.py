"""Trains a small head on SigLIP's frozen vision tower (Zhai et al., 2023), which takes seconds.

    faceage train --config=siglip:dataset=mine               # adapts the built-in model
    faceage train --config=siglip:dataset=mine,init=large    # adapts the larger and slower one

docs/benchmarks.md has the results to expect.
"""

import dataclasses

from ml_collections import ConfigDict

from faceage_jax.configs import common
from faceage_jax.errors import UserError
from faceage_jax.models.backbones.siglip import SIZES

_INIT_BY_SIZE = {"nano": "random", "v2_base": "builtin", "v2_large": "large"}


def get_config(options: common.Options = "") -> ConfigDict:
    choices = common.parse_choices(options)
    if choices.recipe == "paper":
        raise UserError("siglip has only recipe=tuned.")
    size = choices.size or ("nano" if choices.dataset == "demo" else "v2_base")
    init = choices.init or _INIT_BY_SIZE.get(size, "pretrained")
    source = common.model_in(init)
    choices = dataclasses.replace(choices, init=init, train_blocks=choices.train_blocks or "0")
    choices = common.sized_like(source, "siglip", choices)
    nano = common.size_of(choices) == "nano"
    config = common.base_config("siglip", choices, epochs=30, batch=64)
    common.use_tuned_recipe(config, 1e-3 if nano else 1e-5, degraded=False)
    if config.train_blocks == "0" and not nano:  # Strong decay holds the head near its prior.
        config.optimizer.update(learning_rate=3e-4, weight_decay=3.0)
    elif not nano:
        config.optimizer.head_rate_scale = 20.0
    if not nano:  # So that the head learns to ignore these. With frozen blocks, each view costs a pass of the tower.
        config.augment.update(numbers=0.6, colour_cast=0.3, resave=0.5)
        config.views = 1 if config.train_blocks == "all" else 2
    config.update(res=choices.res or SIZES.get(config.size, SIZES["base"]).res, face_zoom=1.0, cross_fit=5)
    # Only a trained model can give the head `prior` its prior.
    head = source.record["architecture"]["head"] if source else {"name": "prior"}
    has_prior = common.names_model(init) and head["name"] == "prior"
    config.model.update(backbone="siglip", head="prior" if has_prior and not nano else "softmax")
    config.model.prior.update(minors_weight=3.0, captions=has_prior and head.get("captions", True))
    config.runtime.checkpoint_steps = 0
    return config
