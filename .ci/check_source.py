"""Runs import-linter and mypy on the source as the wheel lays it out: configs/ and data_prep/ inside the package."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

root = Path(__file__).resolve().parent.parent
with tempfile.TemporaryDirectory() as folder:
    shutil.copytree(root / "faceage_jax", Path(folder, "faceage_jax"))
    shutil.copytree(root / "benchmarks", Path(folder, "benchmarks"))
    for name in ("configs", "data_prep"):
        shutil.copytree(root / name, Path(folder, "faceage_jax", name))
    options = [f"--config-file={root}/pyproject.toml", f"--cache-dir={root}/.mypy_cache"]
    layers = subprocess.call(
        [Path(sys.executable).with_name("lint-imports"), "--no-logo", root / "pyproject.toml"], cwd=folder
    )
    types = subprocess.call([sys.executable, "-m", "mypy", *options, "faceage_jax", "benchmarks"], cwd=folder)
    sys.exit(layers or types)
