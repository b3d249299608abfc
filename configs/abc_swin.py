"""Trains ABC-Swin (Shi et al., 2023, doi 10.3389/fnins.2023.1136934).

    python -m faceage_jax.main --config=configs/abc_swin.py
    faceage train --config=abc_swin:dataset=utkface_holdout,also=utkface,teacher=MODEL,size=tiny,res=112,epochs=4

Expect a test MAE of about 5 years from the first, on drawn faces in two minutes of a laptop, and 4.7 from the second,
on UTKFace. docs/benchmarks.md has the teacher, and more results.
"""

from ml_collections import ConfigDict

from faceage_jax.configs import common


def get_config(options: common.Options = "") -> ConfigDict:
    choices = common.parse_choices(options)
    choices = common.sized_like(common.model_in(choices.init), "abc_swin", choices)
    if choices.recipe == "paper":
        config = common.base_config("abc_swin", choices, epochs=800, batch=64)
        config.optimizer.update(name="sgd", learning_rate=1e-4, weight_decay=0.005, schedule="steps")
        config.model.abc_swin.diversity_weight = 10.0
        if choices.dataset == "fgnet" and config.init in ("imagenet", "random"):
            config.note = (
                "This run departs from the paper, which starts FG-NET from a model trained on MORPH II. "
                "Name one with init=MODEL."
            )
        return config

    nano = common.size_of(choices) == "nano"
    config = common.base_config("abc_swin", choices, epochs=8 if nano else 30, batch=32 if nano else 16)
    common.use_tuned_recipe(config, 2e-3 if nano else 2e-4)
    config.optimizer.head_rate_scale = 5.0
    config.model.abc_swin.update(diversity_weight=0.1, drop_path=0.0 if nano else 0.1)
    return config
