"""Computes a fingerprint of a user's backbone or head, so that editing it makes another run.

It reads each function's source text, without comments and layout. Where Python has no source, it reads the bytecode.
"""

import ast
import dataclasses
import functools
import inspect
import re
import sys
import textwrap
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from faceage_jax.io import files

_INSTALLED = re.compile("(site|dist)-packages")


def code_digest(spec: type) -> str:
    """Hashes the spec, and every class, function and constant of the user's that it uses."""
    visited: dict[int, Any] = {}  # Holds the values too, so that no id is used twice.

    def is_users(module: str | None) -> bool:
        package, file = str(module).partition(".")[0], getattr(sys.modules.get(str(module)), "__file__", None)
        library = package in ("faceage_jax", *sys.stdlib_module_names) or _INSTALLED.search(str(file))
        return package == spec.__module__.partition(".")[0] or not library

    def describe(value: Any) -> Any:
        if isinstance(value, str | bytes | int | float | None):
            return repr(value)
        if isinstance(value, set | frozenset):
            return sorted(map(describe, value), key=str)
        if isinstance(value, tuple | list | dict):
            return [describe(item) for item in (value.items() if isinstance(value, dict) else value)]
        if isinstance(value, types.CodeType):
            return _source(value) or describe((value.co_code, value.co_consts, value.co_names))
        if isinstance(value, functools.partial):
            return describe((value.func, value.args, value.keywords))
        if isinstance(value, property):
            return describe(value.fget)
        if hasattr(value, "__array__") and not isinstance(value, type):
            return describe(np.asarray(value).tobytes())
        value = inspect.unwrap(value)
        if id(value) in visited or not is_users(getattr(value, "__module__", "builtins")):
            return str(getattr(value, "__name__", ""))
        visited[id(value)] = value
        if isinstance(value, types.FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return describe((value.__code__, value.__defaults__, value.__kwdefaults__, cells, globals_of(value)))
        members = {name: item for name, item in getattr(value, "__dict__", {}).items() if _is_written(name, item)}
        if dataclasses.is_dataclass(value):  # Each Python version generates other methods.
            members = {name: item for name, item in members.items() if "__" not in name or _has_source(item)}
        return describe((getattr(value, "__bases__", type(value)), members))

    def globals_of(function: types.FunctionType) -> list[Any]:
        names = sorted(set(_names(function.__code__)))
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        modules = [item for item in used if inspect.ismodule(item) and is_users(item.__name__)]
        return used + [vars(module)[name] for module in modules for name in names if name in vars(module)]

    return files.fingerprint(describe(spec))


@functools.cache  # The file may be edited while the run goes on.
def _source(code: types.CodeType) -> str:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return ""
    return ast.unparse(tree)


def _has_source(function: types.FunctionType) -> bool:
    return not inspect.unwrap(function).__code__.co_filename.startswith("<") and function.__module__ != "dataclasses"


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_written(name: str, member: Any) -> bool:
    """Tells whether the user wrote this member of a class, rather than Python, dataclasses or Flax."""
    if name == "__annotate_func__":  # Python makes it from the annotations, and it holds the class's line number.
        return False
    return inspect.isfunction(member) or not ("__" in name or name == "_abc_impl")
