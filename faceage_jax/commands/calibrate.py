"""Runs `faceage calibrate`."""

import argparse

from faceage_jax import api
from faceage_jax.commands.train import show
from faceage_jax.runtime import xla


def run(args: argparse.Namespace) -> int:
    xla.dispatch_in_turn()
    options = {name: getattr(args, name) for name in ("out", "data_dir", "unrelated_ids")}
    return show(api.calibrate(args.model, args.dataset, **options))
