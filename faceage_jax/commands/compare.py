"""`faceage compare`."""

import argparse

from faceage_jax.commands.comparison_formats import FORMATS
from faceage_jax.experiments.comparing.compare import compare


def run(args: argparse.Namespace) -> int:
    print(FORMATS[args.format](compare(args.workdirs)))
    return 0
