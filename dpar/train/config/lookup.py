"""From a component's name to the callable that it names."""

import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from dpar.train.config.component import Component
from dpar.train.config.messages import suggest
from dpar.train.config.user_files import import_file

Factory = Callable[..., Any]


def find(component: Component, builtins: Mapping[str, Factory]) -> Factory:
    """A built-in in any letter case, `file.py:callable` or `package.module:callable`."""
    source, colon, attribute = component.name.rpartition(":")
    if not colon:
        return _builtin(component, builtins)
    found: Any = _import(component, source)
    for part in attribute.split("."):
        if not hasattr(found, part):
            names = [n for n, v in vars(found).items() if callable(v) and not n.startswith("_")]
            by_lower = {name.lower(): name for name in names}
            if not (source.split(".")[0] == "torch" and part.lower() in by_lower):
                hint = suggest(part, names, "callables")
                raise component.error(f"{source} has no '{part}'. {hint}")
            part = by_lower[part.lower()]
        found = getattr(found, part)
    if not callable(found):
        raise component.error(f"{component.name} is not a function or a class.")
    return found


def classes_in(module: ModuleType, base: type) -> dict[str, Factory]:
    """The public subclasses of `base` that a module offers."""
    return {
        name: value
        for name, value in sorted(vars(module).items())
        if isinstance(value, type) and issubclass(value, base) and value is not base
        if not name.startswith("_")
    }


def comes_from(factory: Factory, package: str) -> bool:
    """Whether `package` defines `factory`."""
    module = getattr(factory, "__module__", None) or ""
    return module.split(".")[0] == package


def _builtin(component: Component, builtins: Mapping[str, Factory]) -> Factory:
    name = component.name
    for known, factory in builtins.items():
        if known.lower() == name.lower():
            return factory
    if name.endswith(".py"):
        hint = f"Name the function or class too: {name}:callable."
    elif "." in name:
        hint = f"Did you mean '{':'.join(name.rsplit('.', 1))}'?"
    else:
        hint = f"{suggest(name, builtins, 'built-ins')} For your own, write file.py:callable."
    raise component.error(f"unknown name '{name}'. {hint}")


def _import(component: Component, source: str) -> ModuleType:
    if source.endswith(".py"):
        if not Path(source).is_file():
            raise component.error(f"there is no file {source}.")
        return import_file(Path(source).absolute())
    advice = "Install it, or name a file as file.py:callable."
    if not all(part.isidentifier() for part in source.split(".")):
        raise component.error(f"'{source}' is neither a .py file nor a module's name.")
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise component.error(f"there is no module '{error.name}'. {advice}") from None
