"""`faceage evaluate`."""

import argparse

from faceage_jax import runtime
from faceage_jax.commands import session
from faceage_jax.data import demo
from faceage_jax.data.dataset import data_root
from faceage_jax.errors import UserError
from faceage_jax.evaluation import folds, transfer
from faceage_jax.inference import model_folder
from faceage_jax.training import hosts
from faceage_jax.training import workdir as workdirs
from faceage_jax.training.run import announce


def run(args: argparse.Namespace) -> int:
    (_score_model if args.model else _run_folds)(args)
    return 0


def _run_folds(args: argparse.Namespace) -> None:
    if args.dataset or args.unrelated_ids:
        raise UserError("With --config, write :dataset=NAME after it, and --config.unrelated_ids=true.")
    plan = session.start(args)
    chosen = folds.parse_folds(args.folds, plan)
    workdir = workdirs.choose(args.workdir, plan.config.name, plan.dataset.name, folds.identity_of_all_folds(plan))
    announce(plan, workdir)
    session.show(folds.evaluate(plan, chosen, workdir), workdir)


def _score_model(args: argparse.Namespace) -> None:
    if not args.dataset or args.folds:
        raise UserError("--model needs --dataset=NAME, and takes no --folds.")
    runtime.configure_jax()
    session.join_hosts(args)
    model = hosts.together(lambda: model_folder.load(args.model))
    dataset = hosts.together(lambda: demo.open_or_draw(args.dataset, data_root(args.data_dir)))
    session.show(*transfer.score_model(model, dataset, args.workdir, args.unrelated_ids))
