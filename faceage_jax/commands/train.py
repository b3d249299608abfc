"""Runs `faceage train`. The commands `evaluate` and `calibrate` share its process set-up and its summary."""

import argparse
import logging
from typing import Any

from faceage_jax import api
from faceage_jax.commands import compare
from faceage_jax.distributed import hosts, interrupts
from faceage_jax.runtime import xla
from faceage_jax.scoring.headline import headline


def run(args: argparse.Namespace) -> int:
    return show(api.train(**start(args)))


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


def show(result: api.Run) -> int:
    if hosts.is_lead():
        for own in result.seeds or [result]:
            print(*headline(own.metrics), f"Results are in {own.workdir}", *[""] * bool(result.seeds), sep="\n")
        if result.seeds and result.metrics:
            print(compare.table(result.metrics))
    return 0
