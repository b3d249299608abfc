"""Runs `faceage audit`."""

import argparse

from faceage_jax import api
from faceage_jax.experiments.running.label_audit import PAGE, TABLE
from faceage_jax.runtime import xla


def run(args: argparse.Namespace) -> int:
    xla.dispatch_in_turn()
    result = api.audit(args.dataset, model=args.model, workdir=args.workdir, data_dir=args.data_dir, faces=args.faces)
    print(*result.summary, f"The list is {result.workdir / TABLE}, and the faces are in {PAGE} beside it.", sep="\n")
    return 0
