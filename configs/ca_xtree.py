"""Trains CA-XTree (Lu et al., 2022, doi 10.1155/2022/4155461).

    python -m faceage_jax.main --config=configs/ca_xtree.py
    faceage train --config=ca_xtree:dataset=utkface_holdout,also=utkface,teacher=MODEL,res=112,epochs=4

The first learns drawn faces on a laptop. Expect a test MAE of about 4.7 years from the second, on UTKFace.
docs/benchmarks.md has the teacher, and more results.
"""

from ml_collections import ConfigDict

from faceage_jax.configs import common


def get_config(options: common.Options = "") -> ConfigDict:
    choices = common.parse_choices(options)
    choices = common.sized_like(common.model_in(choices.init), "resnext", choices)
    if choices.recipe == "paper":
        config = common.base_config("ca_xtree", choices, epochs=15, batch=64)
        config.optimizer.update(name="sgd", learning_rate=0.5, schedule="plateau")
        config.optimizer.plateau_checks = 5  # Over 15 epochs, just enough to halve the rate down to its floor.
        if config.init != "random":
            # Plain SGD stalls on these ImageNet weights as they come: their features are small, and their
            # kernels so large that a step hardly turns them.
            config.model.resnext.import_scale = 0.1
            config.model.forest.initial_gain = 6.0
    else:
        nano = common.size_of(choices) == "nano"
        config = common.base_config("ca_xtree", choices, epochs=8 if nano else 30, batch=32 if nano else 16)
        if nano or config.init == "random":
            common.use_tuned_recipe(config, 2e-3 if nano else 1e-3)
            config.optimizer.head_rate_scale = 1.0 if nano else 0.3
        else:
            common.use_tuned_recipe(config, 2.25e-3)
            config.optimizer.update(head_rate_scale=0.15, stage_decay=0.55)
            config.model.resnext.reopen_last_stage = True
    config.model.backbone = "resnext"
    config.model.head = "forest"
    return config
