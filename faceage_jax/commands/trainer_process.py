"""The process set-up and the printed summary that `train` and `evaluate` share."""

import argparse
import logging
from typing import Any

from faceage_jax import api
from faceage_jax.commands import compare
from faceage_jax.distributed import hosts, interrupts
from faceage_jax.runtime import xla
from faceage_jax.scoring.headline import headline


def start(args: argparse.Namespace) -> dict[str, Any]:
    """Sets up signals and joins the other hosts. Returns the arguments that both commands pass on."""
    if args.config:
        interrupts.stop_on_sigterm()
    xla.dispatch_in_turn()
    hosts.join(args.cluster, args.coordinator, args.num_processes, args.process_id)
    hosts.require_accelerator()
    if not hosts.is_lead():
        logging.getLogger("faceage_jax").setLevel(logging.ERROR)
    return {name: getattr(args, name) for name in ("config", "workdir", "overrides", "data_dir")}


def show(run: api.Run) -> int:
    if hosts.is_lead():
        for own in run.seeds or [run]:
            print(*headline(own.metrics), f"Results are in {own.workdir}", *[""] * bool(run.seeds), sep="\n")
        if run.seeds and run.metrics:
            print(compare.table(run.metrics))
    return 0
