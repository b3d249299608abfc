"""Every command's flags. Nothing heavy is imported, so that `--help` is instant."""

import argparse
import math
from collections.abc import Callable, Sequence

from faceage_jax import __version__

KINDS = ("csv", "folders", "fgnet", "morph2", "adience", "cacd", "utkface", "fairface", "agedb")
_MODEL = "The model: builtin (the default), large, fast, a workdir, a model folder, or a Hugging Face repo id."
_TABLES = ("table", "markdown", "latex", "json")
_FORMAT = "The output format. The default is table."
_UNRELATED = "Treat equal subject ids in this data set and in the model's training data as different people."
_CONFIG = (
    "The config and its choices, as in abc_swin:dataset=fgnet,size=tiny. The config is abc_swin, ca_xtree, siglip or "
    "a Python file. The choices are dataset, also, size, res, head, train_blocks, recipe, epochs, protocol, fold, "
    "batch, seed (one, or a range such as 0-2), init and teacher. Set any other field with --config.a.b=value."
)
EXAMPLES = {
    "prepare": "csv photos.csv",
    "plan": "--config=abc_swin:dataset=photos --device=h100 --devices=8",
    "train": "--config=siglip:dataset=photos --workdir=runs/mine",
    "evaluate": "--config=abc_swin:dataset=fgnet --folds=0-9",
    "calibrate": "--model=builtin --dataset=photos --out=models/mine",
    "audit": "--dataset=photos --workdir=runs/audit",
    "compare": "runs/baseline runs/new",
    "predict": "photo.jpg --at_least=18",
    "serve": "--port=8000",
    "export": "--model=runs/mine --format=onnx --out=age.onnx",
    "cache": "--clear",
}


def build_parser() -> argparse.ArgumentParser:
    about = "Estimate ages from face photos. Run `faceage COMMAND --help` for a command's flags."
    parser = argparse.ArgumentParser("faceage", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"faceage-jax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary}\n\nExample:\n  faceage {name} {EXAMPLES[name]}"
        layout = argparse.RawDescriptionHelpFormatter
        return commands.add_parser(
            name, help=summary, description=description, formatter_class=layout, allow_abbrev=False
        )

    prepare = command("prepare", "Find and align the faces in your photos, and store them as a data set.")
    prepare.add_argument("kind", choices=KINDS, help="Use csv for a table, and folders for a folder for each age.")
    prepare.add_argument("source", help="The table (.csv or .xlsx), or the folder with the photos.")
    prepare.add_argument("--name", help="The data set's name. The default is your source's name, or the public set's.")
    prepare.add_argument(
        "--columns",
        metavar="ROLE=NAME,...",
        action="append",
        help="The role of each column, as in path=file,subject=who. The roles are path, age, born, taken, subject, "
        "split, fold, x1, y1, x2, y2, width and height. `subject=` says that no column identifies people.",
    )
    prepare.add_argument("--unlabelled", action="store_true", help="Store the photos without ages.")
    prepare.add_argument(
        "--align", choices=("auto", "none"), default="auto", help="With none, use each photo's central square as it is."
    )
    prepare.add_argument(
        "--max_bad_percent", type=float, default=5, help="Fail if more rows than this are unusable. The default is 5."
    )

    plan = command("plan", "Estimate the memory and time that a run needs, without training.")
    plan.add_argument("--config", required=True, help=_CONFIG)
    plan.add_argument("--device", metavar="h100|a100|l4", help="Plan for this GPU. You do not need to have one.")
    plan.add_argument("--devices", type=int, metavar="N", help="With --device: the number of GPUs. The default is 1.")
    plan.add_argument("--format", choices=("table", "json"), default="table", help=_FORMAT)

    train = command("train", "Train one model and score it. Repeat the command to resume it.")
    train.add_argument("--config", required=True, help=_CONFIG)
    train.add_argument(
        "--sweep",
        action="append",
        metavar="FIELD=A,B,C",
        help="Train with each value, and compare on validation data. Repeat the flag for a grid of several fields.",
    )
    train.add_argument("--trials", help="With --sweep: run only these trials, as in 0,3 or 10-19.")

    evaluate = command("evaluate", "Cross-validate a config, or score trained models on data sets.")
    subject = evaluate.add_mutually_exclusive_group()
    subject.add_argument("--config", help=_CONFIG)
    subject.add_argument("--model", action="append", help=f"{_MODEL} Repeat the flag, or name a folder of seeds.")
    evaluate.add_argument("--folds", help="With --config: run only these folds, as in 0,3 or 10-19.")
    evaluate.add_argument("--dataset", help="Without --config: the prepared data set to score on, or several as A+B+C.")
    evaluate.add_argument("--format", choices=_TABLES, help="Without --config: print the scores as such a table.")
    evaluate.add_argument("--unrelated_ids", action="store_true", help=_UNRELATED)

    for trainer in (train, evaluate):
        trainer.add_argument("--workdir", help="The folder for all results. The default is runs/CONFIG-DATASET-HASH.")
        cluster = trainer.add_argument_group("running on several hosts")
        cluster.add_argument("--coordinator", metavar="HOST:PORT", help="The address on which process 0 listens.")
        cluster.add_argument("--num_processes", type=int, metavar="N", help="The number of processes on all hosts.")
        cluster.add_argument("--process_id", type=int, metavar="I", help="The number of this process, from 0.")
        cluster.add_argument("--cluster", choices=("tpu",), help="Read these three values from the TPU VM's metadata.")

    calibrate = command("calibrate", "Correct a model's bias and intervals on your own labelled photos.")
    calibrate.add_argument("--dataset", required=True, help="A prepared data set. Its test part is not used.")
    calibrate.add_argument("--out", required=True, metavar="DIR", help="A new folder for the calibrated model.")
    calibrate.add_argument("--unrelated_ids", action="store_true", help=_UNRELATED)

    audit = command("audit", "List the labels of a data set that are most likely wrong.")
    audit.add_argument("--dataset", required=True, help="A prepared data set. It is not changed.")
    audit.add_argument("--workdir", help="The folder for the results. The default is runs/audit-DATASET-HASH.")
    audit.add_argument("--faces", type=int, default=200, metavar="N", help="The faces to show. The default is 200.")

    compare = command("compare", "Compare the scores of finished runs, with confidence intervals.")
    compare.add_argument("workdirs", nargs="+", metavar="WORKDIR", help="The runs. The first is the baseline.")
    compare.add_argument("--part", choices=("val", "test"), help="The default is test, if every run has a test score.")
    compare.add_argument("--format", choices=_TABLES, default="table", help=_FORMAT)

    predict = command("predict", "Estimate the age of every face in photos and videos.")
    predict.add_argument("paths", nargs="+", metavar="PATH", help="Photos, folders of photos, or videos.")
    predict.add_argument("--format", choices=("table", "jsonl", "csv"), default="table", help=_FORMAT)
    predict.add_argument(
        "--at_least",
        type=int,
        action="append",
        metavar="AGE",
        help="Add the probability that the person is at least this old. You can repeat the flag.",
    )
    predict.add_argument(
        "--age_check",
        type=int,
        metavar="AGE",
        help="Pass a file with one face that is clearly this old, or refer it.",
    )
    predict.add_argument(
        "--false_accepts",
        type=float,
        metavar="SHARE",
        default=0.01,
        help="With --age_check: the share of people in the two years under AGE who may pass. The default is 0.01.",
    )
    predict.add_argument("--embedding", action="store_true", help="With --format=jsonl: add each face's features.")
    predict.add_argument("--cropped", action="store_true", help="Treat each photo as one face, and never skip it.")
    predict.add_argument("--draw", metavar="DIR", help="Write a copy of each file with the boxes and ages drawn on it.")
    predict.add_argument("--explain", metavar="DIR", help="Write a picture that explains each face's estimate.")

    serve = command("serve", "Answer HTTP requests for the ages in photos. It needs the extra `serve`.")
    serve.add_argument("--host", default="127.0.0.1", help="The address to listen on. The default is loopback.")
    serve.add_argument("--port", type=int, default=8000, help="The default is 8000. With 0, a free port is chosen.")
    serve.add_argument("--threads", type=_at_least(1), help="Photos worked on at once. The default is one per core.")
    for name, least, default, meaning in (
        ("megabytes", 0.001, 20, "The largest request body."),
        ("megapixels", 0.001, 25, "The largest photo."),
        ("faces", 1, 32, "The most faces in a photo."),
        ("waiting", 0, 32, "The most requests that wait for a thread."),
        ("upload_seconds", 0.001, 30, "The longest time that a request's body may take to arrive."),
    ):
        about = f"{meaning} The default is {default}."
        serve.add_argument(f"--max_{name}", type=_at_least(least), default=default, metavar="N", help=about)

    export = command("export", "Write a model as one ONNX or StableHLO file.")
    export.add_argument("--format", choices=("onnx", "stablehlo"), required=True, help="ONNX needs the extra `onnx`.")
    export.add_argument("--out", required=True, metavar="PATH", help="The file. Only an earlier export is replaced.")

    cache = command("cache", "List or remove the cached outputs of frozen backbones and teachers.")
    cache.add_argument("--clear", action="store_true", help="Remove them.")
    cache.add_argument("--folder", help="The cache. The default is FACEAGE_FEATURE_CACHE or ~/.cache/faceage/features.")

    for user in (calibrate, audit, predict, serve, export):
        also = "" if user in (calibrate, audit, export) else " It can also be an exported .onnx file."
        user.add_argument("--model", default="builtin", help=_MODEL + also)
    for user in (plan, train, evaluate, calibrate, audit, predict, serve, export):
        user.add_argument("--parts", metavar="FILE.py", help="The Python file that defines your own backbone or head.")
    for reader in (prepare, plan, train, evaluate, calibrate, audit):
        reader.add_argument(
            "--data_dir", help="The folder of prepared data sets. The default is FACEAGE_DATA_DIR or ~/faceage_data."
        )
    for detecting in (prepare, predict, serve):
        detecting.add_argument(
            "--detector", help="A local file of the YuNet face detector. The default is FACEAGE_DETECTOR or a download."
        )
    return parser


def _at_least(least: float) -> Callable[[str], float]:
    """Returns the type of a flag that takes a finite number from `least` on. An int asks for a whole number."""

    def number(text: str) -> float:
        if not least <= (value := type(least)(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}, and finite")
        return value

    return number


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
    if axes := getattr(args, "sweep", None):
        args.sweep = dict(axis.split("=", 1) for axis in axes if "=" in axis)
        if len(args.sweep) < len(axes):
            parser.error("write --sweep=FIELD=A,B,C, once for each field")
    if args.command == "evaluate" and args.config and args.format:
        parser.error("--format does not go with --config; run `faceage compare --format` on the workdir")
    return args
