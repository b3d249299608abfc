"""Every command's flags. Nothing heavy is imported, so that `--help` is instant."""

import argparse
from collections.abc import Sequence

from faceage_jax import __version__

KINDS = ("csv", "folders", "fgnet", "morph2", "adience", "cacd", "utkface", "fairface", "agedb")
_MODEL = "builtin (the default), zero-shot, a workdir, the model folder in it, or a Hugging Face repo id"
_CONFIG = (
    "abc_swin, ca_xtree, siglip or a config file, then choices after a colon: abc_swin:dataset=fgnet,size=tiny. "
    "The choices are dataset, also, size, res, head, train_blocks, recipe, epochs, protocol, fold, batch, seed (or a "
    "range, 0-2), init and teacher. --config.a.b=value sets any field."
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("faceage", description="Age estimation from face photos.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"faceage-jax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    prepare = command("prepare", "Align a data set's faces and store them as shards.")
    prepare.add_argument("kind", choices=KINDS)
    prepare.add_argument("source", help="a table (.csv, .xlsx), a folder of age folders, or a public set's folder")
    prepare.add_argument("--name", help="default: the name of your table or folder, or a public set's kind")
    prepare.add_argument(
        "--columns",
        metavar="ROLE=NAME,...",
        action="append",
        help="which column has which role: path, age, born, taken, subject, split, fold, x1, y1, x2, y2, width, "
        "height. `subject=` says that none is the subject.",
    )
    prepare.add_argument("--unlabelled", action="store_true", help="the photos have no ages")
    prepare.add_argument("--align", choices=("auto", "none"), default="auto", help="none takes photos as they are")
    prepare.add_argument("--max_bad_percent", type=float, default=5, help="unusable rows to put up with (5)")

    plan = command("plan", "Check a config, and say how much memory and time a run needs. Nothing is trained.")
    plan.add_argument("--config", required=True, help=_CONFIG)
    plan.add_argument("--device", metavar="h100|a100|l4", help="plan for this GPU, which need not be present")
    plan.add_argument("--devices", type=int, metavar="N", help="with --device: the number of GPUs (default: 1)")
    plan.add_argument("--format", choices=("table", "json"), default="table")

    train = command("train", "Train one model, and score it.")
    train.add_argument("--config", required=True, help=_CONFIG)

    evaluate = command("evaluate", "Train and score every fold, or score a trained model.")
    subject = evaluate.add_mutually_exclusive_group()
    subject.add_argument("--config", help=_CONFIG)
    subject.add_argument("--model", help=_MODEL)
    evaluate.add_argument("--folds", help="with --config: the folds this job takes, such as 0,3 or 10-19")
    evaluate.add_argument("--dataset", help="without --config: the prepared data set to score on")
    evaluate.add_argument(
        "--unrelated_ids", action="store_true", help="with --model: equal subject ids are not the people it trained on"
    )

    for trainer in (train, evaluate):
        trainer.add_argument("--workdir", help="default: runs/<config>-<dataset>-<hash>")
        cluster = trainer.add_argument_group("several hosts")
        cluster.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
        cluster.add_argument("--num_processes", type=int)
        cluster.add_argument("--process_id", type=int)
        cluster.add_argument("--cluster", choices=("tpu",), help="ask the TPU VM's metadata server for those three")

    calibrate = command("calibrate", "Fit a model's bias and intervals to your photos, into a new folder.")
    calibrate.add_argument("--dataset", required=True, help="a prepared data set; a test part is left alone")
    calibrate.add_argument("--out", required=True, metavar="DIR")
    calibrate.add_argument("--unrelated_ids", action="store_true", help="equal subject ids are other people")

    compare = command("compare", "Set finished runs side by side, with seeds grouped and differences paired.")
    compare.add_argument("workdirs", nargs="+", metavar="WORKDIR", help="the first is the baseline")
    compare.add_argument("--format", choices=("table", "markdown", "latex", "json"), default="table")

    predict = command("predict", "Estimate the age of every face in photos and videos.")
    predict.add_argument("paths", nargs="+", metavar="PATH", help="photos, folders of them, or videos")
    predict.add_argument("--format", choices=("table", "jsonl", "csv"), default="table")
    predict.add_argument(
        "--at_least", type=int, action="append", metavar="AGE", help="add the probability of being that old; may repeat"
    )
    predict.add_argument("--embedding", action="store_true", help="with jsonl: add each face's features")
    predict.add_argument("--cropped", action="store_true", help="each photo is one face, even if none is detected")
    predict.add_argument("--draw", metavar="DIR", help="write annotated copies here")
    predict.add_argument("--explain", metavar="DIR", help="write a picture of the model's reasons for each face here")

    export = command("export", "Write a model for another runtime.")
    export.add_argument("--format", choices=("onnx", "stablehlo"), required=True)
    export.add_argument("--out", required=True, metavar="PATH")

    cache = command("cache", "List the cached features of frozen backbones, and teachers' answers.")
    cache.add_argument("--clear", action="store_true", help="remove them")
    cache.add_argument("--folder", help="default: FACEAGE_FEATURE_CACHE, or ~/.cache/faceage/features")

    for user in (calibrate, predict, export):
        user.add_argument("--model", default="builtin", help=_MODEL)
    for user in (plan, train, evaluate, calibrate, predict, export):
        user.add_argument("--parts", metavar="FILE.py", help="run this first, to register a model's backbone or head")
    for reader in (prepare, plan, train, evaluate, calibrate):
        reader.add_argument("--data_dir", help="where prepared data sets live (FACEAGE_DATA_DIR, or ~/faceage_data)")
    for detecting in (prepare, predict):
        detecting.add_argument("--detector", help="a YuNet file (FACEAGE_DETECTOR, or downloaded from the Hub)")
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = build_parser()
    plain, overrides, words = [], {}, iter(argv)
    for word in words:
        if word.startswith("--config."):
            key, equals, value = word.removeprefix("--config.").partition("=")
            overrides[key] = value if equals else next(words, "")
        else:
            plain.append(word)
    args = parser.parse_args(plain)
    if overrides and not getattr(args, "config", None):
        parser.error(f"--config.{next(iter(overrides))} needs --config")
    args.overrides = overrides
    return args
