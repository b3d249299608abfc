"""Trains a small head on SigLIP's frozen vision tower (Zhai et al., 2023), which takes seconds.

    faceage train --config=siglip:dataset=mine,init=builtin    # adapts the built-in model
    faceage train --config=siglip:dataset=mine                 # starts from weights that saw no face data

Expect an MAE of 4.6 on UTKFace. docs/benchmarks.md has more.
"""

from ml_collections import ConfigDict

from faceage_jax.configs import common
from faceage_jax.errors import UserError
from faceage_jax.models.backbones.siglip import SIZES


def get_config(options: common.Options = "") -> ConfigDict:
    choices = common.parse_choices(options)
    if choices.recipe == "paper":
        raise UserError("siglip has only recipe=tuned.")
    nano = common.size_of(choices) == "nano"
    config = common.base_config("siglip", choices, epochs=30, batch=64)
    common.use_tuned_recipe(config, 1e-3 if nano else 1e-5, degraded=False)
    if (choices.train_blocks or "0") == "0" and not nano:  # Strong decay holds the head near the captions.
        config.optimizer.update(learning_rate=3e-4, weight_decay=3.0)
    elif not nano:
        config.optimizer.head_rate_scale = 20.0
    config.model.prior.minors_weight = 3.0
    config.update(res=choices.res or SIZES.get(config.size, SIZES["base"]).res, face_zoom=1.0, cross_fit=5)
    config.init = choices.init or {"nano": "random", "base": "zero-shot"}.get(config.size, "pretrained")
    config.train_blocks = choices.train_blocks or "0"
    # The head `prior` needs captions, which only a trained model can give it.
    bare_weights = config.init in ("random", "imagenet", "pretrained") or config.init.endswith(".safetensors")
    config.model.update(backbone="siglip", head="softmax" if nano or bare_weights else "prior")
    config.runtime.checkpoint_steps = 0
    return config
