"""The parameters of a callable, with their annotations evaluated."""

import inspect
import sys
import types
import typing
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import typing_extensions


def parameters_of(function: Callable[..., Any]) -> dict[str, Parameter]:
    """Its parameters by name, with `**options: Unpack[TypedDict]` spelt out."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # written in C
        signature = inspect.signature(lambda *arguments, **options: None)
    module = sys.modules.get(getattr(function, "__module__", ""))
    namespace = vars(module) if module else {}
    parameters: dict[str, Parameter] = {}
    for name, parameter in signature.parameters.items():
        annotation = _evaluate(parameter.annotation, namespace)
        if typing.get_origin(annotation) in (typing.Unpack, typing_extensions.Unpack):
            parameters |= _keys_of(typing.get_args(annotation)[0])
        else:
            parameters[name] = parameter.replace(annotation=annotation)
    return parameters


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, without `Annotated` and the arguments of generics."""
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        return alternatives(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return [kind for member in typing.get_args(annotation) for kind in alternatives(member)]
    return [origin or annotation]


def mentions(annotation: Any, kind: type) -> bool:
    """Whether `kind` occurs anywhere in the annotation, as Path does in `list[Path] | None`."""
    return annotation is kind or any(mentions(part, kind) for part in typing.get_args(annotation))


def _evaluate(annotation: Any, namespace: dict[str, Any]) -> Any:
    # One at a time: a name imported only for type checkers must not hide the other annotations.
    if not isinstance(annotation, str):
        return annotation
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, namespace, include_extras=True)["value"]
    except (AttributeError, NameError, SyntaxError, TypeError):
        return Parameter.empty


def _keys_of(typed_dict: Any) -> dict[str, Parameter]:
    parameters = {}
    for name, annotation in typing.get_type_hints(typed_dict, include_extras=True).items():
        required = name in typed_dict.__required_keys__
        if (origin := typing.get_origin(annotation)) in (typing.Required, typing.NotRequired):
            required, annotation = origin is typing.Required, typing.get_args(annotation)[0]
        default = Parameter.empty if required else ...
        parameters[name] = Parameter(
            name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation
        )
    return parameters
