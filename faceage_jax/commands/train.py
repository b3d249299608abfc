"""Runs `faceage train`, `evaluate` and `calibrate`, which set up the process alike and print the same summary."""

import argparse
import logging
import signal
import sys

from faceage_jax import api
from faceage_jax.commands import compare
from faceage_jax.distributed import hosts, interrupts
from faceage_jax.runtime import xla
from faceage_jax.scoring.headline import headline

_PROCESS_FLAGS = ("command", "parts", "format", "cluster", "coordinator", "num_processes", "process_id")


def run(args: argparse.Namespace) -> int:
    xla.dispatch_in_turn()
    if args.command == "calibrate":
        result = api.calibrate(
            args.model, args.dataset, out=args.out, data_dir=args.data_dir, unrelated_ids=args.unrelated_ids
        )
    else:
        _join_hosts(args)
        if args.command == "evaluate" and not args.config:  # A list of models always gives a table.
            models = args.model or ["builtin"]
            args.model = models if args.format or len(models) > 1 else models[0]
        function = api.train if args.command == "train" else api.evaluate
        result = function(**{name: value for name, value in vars(args).items() if name not in _PROCESS_FLAGS})
    if hosts.is_lead() and result.runs:
        print(compare.FORMATS[getattr(args, "format", None) or "table"](result.metrics))
        print(f"Results are in {result.workdir}", file=sys.stderr)
    elif hosts.is_lead():
        for own in result.seeds or [result]:
            print(*headline(own.metrics), f"Results are in {own.workdir}", *[""] * bool(result.seeds), sep="\n")
        if result.seeds and result.metrics:
            print(compare.table(result.metrics))
    return 0


def _join_hosts(args: argparse.Namespace) -> None:
    if args.config:  # Scoring a trained model has nothing to save, so SIGTERM ends it at once.
        signal.signal(signal.SIGTERM, lambda *_: interrupts.terminated.set())
    hosts.join(args.cluster, args.coordinator, args.num_processes, args.process_id)
    hosts.require_accelerator()
    if not hosts.is_lead():
        logging.getLogger("faceage_jax").setLevel(logging.ERROR)
