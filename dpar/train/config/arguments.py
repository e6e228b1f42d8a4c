"""Checking a component's options against its callable, and calling it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import ArgsKwargs

from dpar import InputError
from dpar.train.config.component import Component
from dpar.train.config.lookup import Factory, comes_from
from dpar.train.config.messages import describe, show, suggest, text_hint
from dpar.train.config.paths import absolute
from dpar.train.config.secrets import revealed
from dpar.train.config.signatures import alternatives, mentions, parameters_of

_SWITCH_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_KINDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    list: "a list",
    tuple: "a list",
}
_RULES = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)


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
    component, parameters = _with_secrets(component), parameters_of(factory)
    named = {
        name: p
        for index, (name, p) in enumerate(parameters.items())
        if p.kind is p.KEYWORD_ONLY or (p.kind is p.POSITIONAL_OR_KEYWORD and index >= positional)
    }
    options = {name: value for name, value in (offered or {}).items() if name in named}
    options |= component.options
    types = {}
    for name in [name for name in component.options if name in named]:
        if mentions(named[name].annotation, Path):
            options[name] = _paths(component, name, options[name])
        if _is_ours(component, factory) and named[name].annotation is not Parameter.empty:
            types[name] = named[name].annotation
        else:
            options[name] = _adapt(component, factory, named[name], options[name])
    arguments = ArgsKwargs((None,) * positional, options)
    try:
        checked = _checker(parameters, types).validate_python(arguments)
    except ValidationError as error:
        raise _explain(error, component, list(named), positional) from None
    for name in types:
        _require_true_numbers(component, name, checked[name])
    return {name: checked[name] for name in options}


def _with_secrets(component: Component) -> Component:
    options = {}
    for name, value in component.options.items():
        try:
            options[name] = revealed(value)
        except KeyError as error:
            raise component.error(
                f"set the environment variable {error.args[0]}, on every rank. It stands for a "
                f"secret in {show(value)}.",
                name,
            ) from None
    return replace(component, options=options)


def _checker(parameters: dict[str, Parameter], types: dict[str, Any]) -> TypeAdapter[Any]:
    """pydantic calls the function that it checks, so it gets a stand-in with these parameters."""
    # The real defaults stay behind, because pydantic would copy them and act on a Field().
    optional = [p if p.default is p.empty else p.replace(default=None) for p in parameters.values()]
    typed = [p.replace(annotation=types.get(p.name, Any)) for p in optional]
    stand_in: Any = lambda *arguments, **options: options  # noqa: E731
    stand_in.__annotations__ = {p.name: p.annotation for p in typed}
    stand_in.__signature__ = Signature(typed)
    return TypeAdapter(stand_in, config=_RULES)


def _explain(
    failure: ValidationError, component: Component, names: list[str], positional: int
) -> InputError:
    errors = failure.errors()
    if any(error["type"] == "unexpected_positional_argument" for error in errors):
        return component.error(f"{component.name} must take {positional} positional argument(s).")
    for name, value in component.options.items():
        if not (own := [error for error in errors if error["loc"][0] == name]):
            continue
        if own[0]["type"] == "multiple_argument_values":
            return component.error("dpar passes this argument itself. Remove it.", name)
        if own[0]["type"] == "unexpected_keyword_argument":
            hint = suggest(name, names, "options")
            return component.error(f"{component.name} has no such option. {hint}", name)
        return component.error(describe(own, value), name)
    places = [error["loc"][0] for error in errors]  # an index, for a positional-only parameter
    missing = ", ".join(p if isinstance(p, str) else f"argument {p + 1}" for p in places)
    return component.error(f"{component.name} needs a value for {missing}.")


def _is_ours(component: Component, factory: Factory) -> bool:
    is_builtin = ":" not in component.name and not comes_from(factory, "torch")
    return is_builtin or comes_from(factory, "dpar")


def _adapt(component: Component, factory: Factory, parameter: Parameter, value: Any) -> Any:
    """An option of torch's or a user's callable, changed only where YAML lacks the type.

    Their annotations are often loose, so pydantic would refuse or change values that work.
    """
    name, annotation = parameter.name, parameter.annotation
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


def _require_true_numbers(component: Component, name: str, checked: Any) -> None:
    """pydantic reads true as 1 and "5" as 5. Its strict mode would also refuse 1e3 as a count."""
    value = component.options[name]
    items = zip(value, checked, strict=False) if isinstance(value, list) else [(value, checked)]
    for given, made in items:
        if isinstance(given, bool | str) and type(made) in (int, float):
            raise component.error(f"should be a number, not {show(given)}.{text_hint(given)}", name)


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
