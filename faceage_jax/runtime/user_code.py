"""Running a Python file that the user names: a config, or the parts that a model needs."""

import runpy
from pathlib import Path
from typing import Any

from faceage_jax.errors import UserError, calling_user_code


def run_file(path: str) -> dict[str, Any]:
    if not Path(path).is_file():
        raise UserError(f"There is no file {path}. Name the Python file that registers the model's parts.")
    Path(path).read_bytes()  # A file that cannot be read is a storage error, and not an error in the user's code.
    with calling_user_code():
        return runpy.run_path(path)
