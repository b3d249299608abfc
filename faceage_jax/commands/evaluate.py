"""Runs `faceage evaluate`."""

import argparse

from faceage_jax import api
from faceage_jax.commands.train import show, start


def run(args: argparse.Namespace) -> int:
    own = {name: getattr(args, name) for name in ("folds", "model", "dataset", "unrelated_ids")}
    return show(api.evaluate(**start(args), **own))
