"""`faceage train`."""

import argparse

from faceage_jax import api
from faceage_jax.commands.trainer_process import show, start


def run(args: argparse.Namespace) -> int:
    return show(api.train(**start(args)))
