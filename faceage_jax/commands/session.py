"""What `train` and `evaluate` do first and last."""

import argparse
import logging
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from faceage_jax import runtime
from faceage_jax.config import load_config
from faceage_jax.data import demo
from faceage_jax.data.dataset import data_root
from faceage_jax.evaluation.headline import headline
from faceage_jax.training import hosts, requests
from faceage_jax.training import workdir as workdirs
from faceage_jax.training.plan import Plan, make_plan


def join_hosts(args: argparse.Namespace) -> None:
    hosts.join(args.cluster, args.coordinator, args.num_processes, args.process_id)
    if not hosts.is_lead():
        logging.getLogger("faceage_jax").setLevel(logging.ERROR)


def start(args: argparse.Namespace) -> Plan:
    config: ConfigDict = load_config(args.config, args.overrides, workdir_config=workdirs.stored_config(args.workdir))
    requests.stop_on_sigterm()
    runtime.configure_jax(config.runtime.compilation_cache)
    join_hosts(args)
    root = data_root(args.data_dir)
    hosts.on_lead(lambda: demo.draw_if_needed(config.dataset, root))  # First alone: a bucket has no lock.
    return hosts.together(lambda: make_plan(config, root))


def show(metrics: dict[str, Any], workdir: epath.Path) -> None:
    if hosts.is_lead():
        print(*headline(metrics), f"Results are in {workdir}", sep="\n")
