"""Finds backbones and heads by name. The built-in ones and a user's own are registered in the same way."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from faceage_jax.errors import UserError
from faceage_jax.models.interface import BackboneSpec, HeadSpec

_SPECS: dict[str, Any] = {}
_KINDS = {"backbone": BackboneSpec, "head": HeadSpec}


def register[Spec: type[BackboneSpec] | type[HeadSpec]](name: str) -> Callable[[Spec], Spec]:
    """Decorates a spec. Registering a name again replaces a user's part, as when a notebook's cell is rerun."""

    def add(spec: Any) -> Any:
        frozen = getattr(vars(spec).get("__dataclass_params__"), "frozen", False)
        if not (issubclass(spec, (BackboneSpec, HeadSpec)) and frozen):
            raise UserError(f"To register {name!r}, make it a @dataclass(frozen=True) of BackboneSpec or HeadSpec.")
        if missing := [key for key, value in defaults(spec).items() if value is dataclasses.MISSING]:
            raise UserError(f"To register {name!r}, give its field {missing[0]} a default value.")
        if not is_ours(spec):
            _import_ours()
        if not name.isidentifier() or (name in _SPECS and is_ours(_SPECS[name])):
            raise UserError(f"A part cannot be named {name!r}. Choose a free name of letters, digits and _.")
        spec.name, _SPECS[name] = name, spec
        return spec

    return add


def specs(kind: str) -> dict[str, Any]:
    """Returns every registered spec of a kind, which is "backbone" or "head"."""
    _import_ours()
    return {name: spec for name, spec in sorted(_SPECS.items()) if issubclass(spec, _KINDS[kind])}


def defaults(spec: Any) -> dict[str, Any]:
    """Returns the spec's section of the config."""
    return {field.name: field.default for field in dataclasses.fields(spec) if field.name != "size"}


def is_ours(spec: Any) -> bool:
    return spec.__module__.startswith("faceage_jax.")


@functools.cache
def _import_ours() -> None:
    for kind in _KINDS:
        package = importlib.import_module(f"faceage_jax.models.{kind}s")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
