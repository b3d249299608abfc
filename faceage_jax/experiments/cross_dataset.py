"""Scores several trained models on several data sets. Models that differ only in the seed share a row."""

import logging
import os
from collections.abc import Iterable
from typing import Any

from etils import epath

from faceage_jax.data import demo
from faceage_jax.distributed import hosts
from faceage_jax.errors import UserError
from faceage_jax.experiments.comparing.compare import compare, names_of
from faceage_jax.experiments.comparing.finished_run import model_without_seed
from faceage_jax.experiments.running import score_model
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.io import buckets
from faceage_jax.io.buckets import PathLike
from faceage_jax.scoring.headline import headline
from faceage_jax.stored import model_info

log = logging.getLogger(__name__)


def models_in(named: PathLike | Iterable[PathLike]) -> list[str]:
    """Lists the models in `A+B` or in a list. A folder of seeds stands for each seed's model."""
    models: list[str] = []
    for name in [os.fspath(named)] if isinstance(named, str | os.PathLike) else [os.fspath(one) for one in named]:
        for own in name.split("+") if "+" in name and not buckets.path(name).exists() else [name]:
            seeds = [] if own in model_info.SHIPPED else workdirs.seeds_in(buckets.path(own))
            models += list(map(os.fspath, seeds)) or [own]
    return models


def datasets_in(named: str | Iterable[str], root: epath.Path) -> list[str]:
    """Lists the data sets in `A+B` or in a list. A prepared set may have a plus sign in its own name."""
    if isinstance(named, str):
        return [named] if (root / named).exists() else named.split("+")
    return list(named)


def score(
    models: list[str], datasets: list[str], root: epath.Path, named: PathLike | None, unrelated_ids: bool
) -> tuple[epath.Path, dict[str, Any], list[tuple[epath.Path, dict[str, Any]]]]:
    """Returns the workdir, the table, and each score's own workdir and metrics."""
    if not all((models, datasets, *models, *datasets)):
        raise UserError("A model or a data set has no name. Join the names as in --dataset=A+B.")
    infos = hosts.together(lambda: {model: model_info.load(model) for model in models})
    hosts.together(lambda: [demo.open_or_draw(name, root) for name in datasets])  # A typo is found before any work.
    identity = {"models": sorted(f"{info.digest} {info.record['run'].get('settings')}" for info in infos.values())}
    home = workdirs.choose(named, "scores", datasets[0], identity | {"sets": datasets, "unrelated_ids": unrelated_ids})
    alone = len(models) == len(datasets) == 1  # Such a score has the same workdir with and without a table.

    rows, scores, columns = _rows(infos), [], []
    for dataset in dict.fromkeys(datasets):
        cells, photos = [], set()
        for name, seeds in rows.items():
            own = []
            try:
                for seed, model in seeds.items():
                    folder = named if alone else _cell_folder(home, dataset, name, seed)
                    own.append(score_model.score(model, dataset, root, folder, unrelated_ids, reuse=True))
                    log.info("Model %s\n%s", model, "\n".join(headline(own[-1][1])))
            except score_model.NotScorable as error:
                cells.append({"name": name, "skipped": str(error)})
                continue
            cells.append(_cell([folder for folder, _ in own]) | {"name": name})
            photos.add(own[0][1]["test"]["fingerprint"])
            scores += own
        columns.append({"dataset": dataset, "same_photos": len(photos) < 2, "groups": cells})
    if not scores:
        raise UserError(cells[0]["skipped"])
    return scores[0][0] if alone else home, {"datasets": columns}, scores


def _rows(infos: dict[str, model_info.ModelInfo]) -> dict[str, dict[int, str]]:
    """Returns the models of each row by their seed. The rows are grouped and named as `compare` does it."""
    groups: dict[tuple[str, ...], dict[int, str]] = {}
    for model, info in infos.items():
        run = info.record["run"]
        group = groups.setdefault((model_without_seed(run, info.digest), run.get("dtype"), run.get("accumulate")), {})
        if infos[first := group.setdefault(run["seed"], model)].digest != info.digest:
            raise UserError(f"{first} and {model} hold the same run, with seed {run['seed']}. Name only one of them.")
    names = names_of([list(map(buckets.path, group.values())) for group in groups.values()])
    return dict(zip(names, groups.values(), strict=True))


def _cell_folder(home: epath.Path, dataset: str, row: str, seed: int) -> epath.Path:
    return workdirs.of_seed(workdirs.of_several(home) / dataset / workdirs.plain_name(row), seed)


def _cell(folders: list[epath.Path]) -> dict[str, Any]:
    comparison = hosts.on_lead(lambda: compare(folders))
    return comparison["groups"][0] | {key: comparison[key] for key in ("figure", "synthetic")}
