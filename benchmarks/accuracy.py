"""The manual's figures for the papers' models.

    python benchmarks/accuracy.py FOLDER [PATTERN...]

It runs the experiments whose names match a pattern, such as 'teacher' '*-taught*', in the order below, and then
compares all that FOLDER holds. The same command resumes. First prepare `utkface`, `fgnet` and the sets of splits.py.
'fast*' trains the weights that rebuild_shipped.py turns into the built-in model `fast`.
"""

import argparse
import fnmatch
import functools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import faceage_jax
from faceage_jax.commands.compare import table

MODELS = {"abc_swin": "abc_swin:size=tiny,res=112", "ca_xtree": "ca_xtree:res=112"}
UTKFACE = "dataset=utkface_holdout,also=utkface"
THREE_SOURCES = f"{UTKFACE}+wiki_train+fairface_sample"
RATE = "optimizer.learning_rate"
ABLATIONS = {
    "abc_swin": {"no_branch": "model.abc_swin.branch=false"},
    "ca_xtree": {"no_attention": "model.resnext.attention=off", "softmax": "model.head=softmax"},
}
WEAR = ("low_res", "blur", "jpeg", "dark", "sepia", "surroundings")
CLEAN = [f"--config.augment.{name}=0" for name in WEAR]
WORN = [
    f"--config.augment.{name}={share}" for name, share in zip(WEAR, (0.15, 0.15, 0.15, 0.1, 0.1, 0.25), strict=True)
]
PLAIN = [*CLEAN, "--config.model.flip_average=true", "--config.refit_from_steps=false"]
EDITED = [
    f"--config.augment.{name}={share}" for name, share in (("numbers", 0.15), ("colour_cast", 0.1), ("resave", 0.2))
]
TABLES = (
    *(["*-all"], ["*-lopo"]),
    *(["*-taught", "teacher"], ["*-taught-aaf"], ["*-taught-fgnet"], ["*-taught-folds"], ["*-fgnet_holdout"]),
    *([f"{model}-plain*"] for model in MODELS),
)


def experiments(folder: Path) -> Iterator[tuple[str, list[str]]]:
    yield "fast-labels", ["train", "--config=ca_xtree:dataset=fairface_40k,res=80,epochs=1,batch=32"]
    taught = "--config=ca_xtree:dataset=fairface_taught,protocol=all,teacher=builtin,res=112,epochs=5,batch=16"
    settings = (
        f"init={folder / 'fast-labels'}",
        "teacher_weight=0.7",
        "validation_share=0",
        "optimizer.learning_rate=1e-3",
    )
    yield "fast", ["train", taught, *(f"--config.{setting}" for setting in settings), *EDITED]

    yield from ca_xtree_from_fast(folder)
    yield from abc_swin_from_imagenet(folder)

    yield "teacher", ["train", "--config=siglip:dataset=utkface_holdout"]
    teacher = f"--config.teacher={folder / 'teacher'}"
    trial = [
        "train",
        f"--config={MODELS['abc_swin']},dataset=utkface_third,epochs=1",
        "--config.runtime.score_test=false",
    ]
    yield "trial-labels", [*trial, *CLEAN]
    yield "trial-teacher", [*trial, teacher, *CLEAN]
    yield "trial-worn", [*trial, teacher, *WORN]
    for model, config in MODELS.items():
        student = folder / f"{model}-taught"
        yield student.name, ["train", f"--config={config},{UTKFACE},epochs=4", teacher]
        for dataset in ("aaf", "fgnet"):
            yield f"{student.name}-{dataset}", ["evaluate", f"--model={student}", f"--dataset={dataset}"]
        folds = f"--config={config},dataset=fgnet,protocol=kfold,epochs=6"
        yield f"{student.name}-folds", ["evaluate", folds, f"--config.init={student}"]

        yield f"{model}-fgnet_holdout", ["train", f"--config={config},dataset=fgnet_holdout,epochs=15,seed=0-2", *PLAIN]
        plain = ["train", f"--config={config},dataset=utkface_holdout,epochs=2", *PLAIN]
        yield f"{model}-plain", plain
        for change, setting in ABLATIONS[model].items():
            yield f"{model}-plain-{change}", [*plain, f"--config.{setting}"]


def ca_xtree_from_fast(folder: Path) -> Iterator[tuple[str, list[str]]]:
    command = functools.partial(full_range, "ca_xtree:batch=32")
    small = f"{THREE_SOURCES},res=80,epochs=2,init=fast"  # At 80 px it trains twice as fast.
    yield "ca_xtree-small", command("train", small, f"{RATE}=1.5e-3", "runtime.score_test=false")
    start = f"init={folder / 'ca_xtree-small'}"
    yield "ca_xtree-all", command("train", f"{UTKFACE},res=112,epochs=1", start, f"{RATE}=7e-4")

    frozen = f"init={folder / 'ca_xtree-all'}", "views=2"
    trial = command("train", "dataset=fgnet_holdout,epochs=4", *frozen)
    yield "ca_xtree-recipe", [*trial, "--sweep=train_blocks=0,1,3", f"--sweep={RATE}=1e-3"]
    trial = command("train", "dataset=fgnet_holdout,train_blocks=0", *frozen)
    yield "ca_xtree-rate", [*trial, "--sweep=epochs=4,8", f"--sweep={RATE}=3e-4,3e-3"]
    folds = "dataset=fgnet,train_blocks=0,epochs=8"
    yield "ca_xtree-lopo", command("evaluate", folds, *frozen, "validation_share=0", f"{RATE}=3e-4")


def abc_swin_from_imagenet(folder: Path) -> Iterator[tuple[str, list[str]]]:
    config = "abc_swin:size=tiny,batch=32"
    small = f"{THREE_SOURCES},res=80,epochs=1"
    yield "abc_swin-small", command_for(config, "train", small, f"{RATE}=2e-4", "runtime.score_test=false")
    large, start = f"{UTKFACE},res=112,epochs=1,train_blocks=8", f"init={folder / 'abc_swin-small'}"
    yield "abc_swin-all", command_for(config, "train", large, start, f"{RATE}=1.5e-4")

    frozen = f"init={folder / 'abc_swin-all'}", "views=2"
    trial = full_range(config, "train", "dataset=fgnet_holdout,train_blocks=0", *frozen)
    yield "abc_swin-recipe", [*trial, "--sweep=epochs=8,24", f"--sweep={RATE}=1e-4,1e-3"]
    yield "abc_swin-rate", [*trial, "--sweep=epochs=24,72", f"--sweep={RATE}=3e-3,1e-2"]
    folds = "dataset=fgnet,train_blocks=0,epochs=24"
    yield "abc_swin-lopo", full_range(config, "evaluate", folds, *frozen, "validation_share=0", f"{RATE}=1e-2")


def command_for(config: str, verb: str, choices: str, *fields: str) -> list[str]:
    return [verb, f"--config={config},{choices}", *(f"--config.{field}" for field in fields)]


def full_range(config: str, verb: str, choices: str, *fields: str) -> list[str]:
    """Returns a command for the ages of the model in `init`, so that its head is kept."""
    return command_for(config, verb, choices, *fields, "model.min_age=0", "model.max_age=122")


def report(folder: Path, names: list[str]) -> None:
    for patterns in TABLES:
        runs = [folder / name for pattern in patterns for name in fnmatch.filter(names, pattern)]
        if finished := [run for run in runs if any(run.glob("metrics.json")) or any(run.glob("seed_*/metrics.json"))]:
            try:
                print(table(faceage_jax.compare(finished)), end="\n\n")
            except faceage_jax.UserError as error:  # Some seeds or folds are still to come.
                print(error, end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*")
    args = parser.parse_args()
    commands = dict(experiments(args.folder.resolve()))
    if unknown := [pattern for pattern in args.patterns if not fnmatch.filter(commands, pattern)]:
        parser.error(f"{unknown[0]} matches none of {', '.join(commands)}")
    for name, arguments in commands.items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in args.patterns):
            command = [sys.executable, "-m", "faceage_jax", *arguments, f"--workdir={args.folder / name}"]
            if status := subprocess.call(command, stdout=sys.stderr):
                sys.exit(status)
    report(args.folder, list(commands))


if __name__ == "__main__":
    main()
