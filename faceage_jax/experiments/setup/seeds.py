"""Running one config with several seeds, as in `seed=0-2`. Each seed has its own folder."""

import os
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from faceage_jax.configs import common
from faceage_jax.errors import UserError
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.io import files

_MOST = 100
_FOLDER = re.compile("seed_[0-9]+")


def asked_for(config: str | os.PathLike[str], overrides: Mapping[str, Any] | None) -> range:
    """Returns the seeds of a range, or an empty range for a single seed."""
    seed = (common.split_options(os.fspath(config).partition(":")[2]) | dict(overrides or {})).get("seed")
    if not (ends := re.fullmatch("([0-9]{1,9}) ?- ?([0-9]{1,9})", str(seed))):
        return range(0)
    if not 0 < len(seeds := range(int(ends[1]), int(ends[2]) + 1)) <= _MOST:
        raise UserError(f"seed is {seed!r}. A range goes upwards and has at most {_MOST} seeds, as in seed=0-2.")
    return seeds


def folder_for(named: workdirs.Named, seed: int) -> epath.Path | None:
    """Returns a seed's workdir, or None for the default workdir of a single run."""
    if named and (workdirs.resolved(named) / "config.json").exists():
        raise UserError(f"{named} holds a single run. For several seeds, choose another --workdir.")
    return workdirs.resolved(named) / f"seed_{seed}" if named else None


def folders_in(workdir: epath.Path) -> list[epath.Path]:
    folders = [path for path in files.children(workdir) if _FOLDER.fullmatch(path.name)]
    return [path for path in folders if (path / "config.json").exists()]


def home_of(workdir: epath.Path) -> epath.Path:
    return workdir.parent if _FOLDER.fullmatch(workdir.name) else workdir
