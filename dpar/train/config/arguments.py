"""Checking a component's options against its callable, and calling it."""

import re
from collections.abc import Mapping
from inspect import Parameter
from pathlib import Path
from typing import Any

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError

from dpar.errors import InputError
from dpar.train.config.component import Component
from dpar.train.config.lookup import Factory, comes_from
from dpar.train.config.messages import describe, show, suggest, text_hint
from dpar.train.config.paths import absolute
from dpar.train.config.signatures import alternatives, mentions, parameters_of

_SWITCH_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_KINDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    list: "a list",
    tuple: "a list",
}
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def call(
    component: Component,
    factory: Factory,
    *positional: Any,
    offered: Mapping[str, Any] | None = None,
) -> Any:
    """Call `factory` with the options, and with those of `offered` that it names and they lack.

    What torch refuses is the config's fault and becomes an InputError. An exception in a user's
    own code passes through with its traceback.
    """
    options = checked_options(component, factory, len(positional), offered)
    try:
        return factory(*positional, **options)
    except InputError as error:
        if _is_ours(component, factory):
            raise component.error(str(error)) from None
        raise
    except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if not comes_from(factory, "torch"):
            raise
        message = f"{component.name} refuses this: {error}"
        raise component.error(message, _blamed_option(component, str(error))) from None


def checked_options(
    component: Component,
    factory: Factory,
    positional: int = 0,
    offered: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The keyword arguments for a call of `factory` that passes `positional` others first."""
    parameters = list(parameters_of(factory).values())
    kinds = [parameter.kind for parameter in parameters]
    slots = [parameter.name for parameter in parameters if parameter.kind in _POSITIONAL]
    if len(slots) < positional and Parameter.VAR_POSITIONAL not in kinds:
        raise component.error(f"{component.name} must take {positional} positional argument(s).")
    taken = slots[:positional]
    named = {p.name: p for p in parameters if p.kind not in _VARIADIC and p.name not in taken}

    options = {name: value for name, value in (offered or {}).items() if name in named}
    for name, value in component.options.items():
        if name in taken:
            raise component.error("dpar passes this argument itself. Remove it.", name)
        if name in named:
            options[name] = _convert(component, factory, named[name], value)
        elif Parameter.VAR_KEYWORD in kinds:
            options[name] = value
        else:
            hint = suggest(name, named, "options")
            raise component.error(f"{component.name} has no such option. {hint}", name)
    missing = [n for n, p in named.items() if p.default is Parameter.empty and n not in options]
    if missing:
        raise component.error(f"{component.name} needs a value for {', '.join(missing)}.")
    return options


def _is_ours(component: Component, factory: Factory) -> bool:
    is_builtin = ":" not in component.name and not comes_from(factory, "torch")
    return is_builtin or comes_from(factory, "dpar")


def _convert(component: Component, factory: Factory, parameter: Parameter, value: Any) -> Any:
    name, annotation = parameter.name, parameter.annotation
    if mentions(annotation, Path):
        value = _paths(component, name, value)
    if _is_ours(component, factory) and annotation is not Parameter.empty:
        return _validate(component, name, annotation, value)

    # Other code's annotations are often loose, so they only serve to catch what YAML got wrong.
    kinds = alternatives(annotation)
    if annotation is Parameter.empty and (
        isinstance(parameter.default, bool) or comes_from(factory, "torch")
    ):
        kinds = [type(parameter.default)]
    if isinstance(value, bool | str) and type(value) not in kinds:
        if bool in kinds and str(value).lower() in _SWITCH_WORDS:
            return _SWITCH_WORDS[str(value).lower()]
        expected = [_KINDS.get(kind) for kind in kinds if kind not in (type(None), torch.Tensor)]
        if expected and all(expected):
            wish = " or ".join(map(str, dict.fromkeys(expected)))
            raise component.error(f"should be {wish}, not {show(value)}.{text_hint(value)}", name)
    if isinstance(value, list) and list not in kinds:
        if tuple in kinds:
            return tuple(value)
        if torch.Tensor in kinds and all(isinstance(item, int | float) for item in value):
            return torch.tensor(
                value, dtype=torch.float64 if comes_from(factory, "torch") else None
            )
    if isinstance(value, float) and value.is_integer() and int in kinds and float not in kinds:
        return int(value)  # 1e4
    return value


def _paths(component: Component, name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_paths(component, name, item) for item in value]
    if not isinstance(value, str) or "://" in value:
        return value
    return Path(absolute(value, component.place(name)))


def _validate(component: Component, name: str, annotation: Any, value: Any) -> Any:
    adapter: TypeAdapter[Any] = TypeAdapter(
        tuple[annotation], config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    )
    try:
        (result,) = adapter.validate_python((value,))
    except ValidationError as error:
        raise component.error(describe(error.errors(), value), name) from None
    items = zip(value, result, strict=False) if isinstance(value, list) else [(value, result)]
    for given, made in items:
        # pydantic reads true as 1 and "5" as 5.
        if isinstance(given, bool | str) and type(made) in (int, float):
            raise component.error(f"should be a number, not {show(given)}.{text_hint(given)}", name)
    return result


def _blamed_option(component: Component, message: str) -> str | None:
    """The option whose name, or else whose value, an error message quotes, or the only one."""
    words = set(re.findall(r"[-\w.]*\w", message))
    by_name = [name for name in component.options if name in words]
    by_value = [
        name
        for name, value in component.options.items()
        if any(str(item) in words for item in (value if isinstance(value, list) else [value]))
    ]
    only = list(component.options) if len(component.options) == 1 else []
    return next(iter(by_name + by_value + only), None)
