"""A config file and its overrides to a Config, and back to YAML."""

import re
import typing
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dpar import InputError
from dpar.train.config.component import Component
from dpar.train.config.document import Node, parse, read_document, to_yaml
from dpar.train.config.messages import Place, describe, show, suggest
from dpar.train.config.parser import MAX_DEPTH
from dpar.train.config.paths import absolute, absolute_name, annotated_paths, is_path_key
from dpar.train.config.schema import Config, Section
from dpar.train.config.secrets import REFERENCE, hidden
from dpar.train.config.signatures import mentions, parameters_of

Keys = tuple[Any, ...]  # the way from the root to a value

_COMPONENTS = {
    *((key,) for key in ("model", "data", "optimizer", "loss", "schedule", "inputs")),
    ("loader", "sampler"),
    ("loader", "batch_sampler"),
}
_PATH_KEYS = ("output", "init_weights")


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Read a YAML file, apply `dotted.key=value` overrides and make every path absolute."""
    path = Path(path)
    root = read_document(path)
    if not isinstance(root.value, dict):
        found = "is empty" if root.value is None else "has none"
        raise root.place.error(f"a config is made of `key: value` lines, but this one {found}.")
    root = replace(root, place=replace(root.place, line=None))
    hidden(root.plain())  # So that no message below shows a secret.
    for override in overrides:
        root = _apply_override(root, override)

    settings = {key: _setting((key,), node) for key, node in root.value.items()}
    if settings.get("output") is None:
        settings["output"] = Path.cwd() / "runs" / path.stem
    nodes = dict(_walk((), root))
    places = {tuple(map(str, keys)): node.place for keys, node in nodes.items()}
    try:
        return Config.model_validate(settings, context={"places": places})
    except ValidationError as error:
        raise _explain(error, nodes) from None


def dump_config(config: Config) -> str:
    """YAML with every setting but the secrets, which `load_config` reads back from any folder."""
    return to_yaml(config.model_dump())


def _apply_override(root: Node, override: str) -> Node:
    start = re.split(r"[^\w.]", override)[0]  # The rest may be a secret.
    place = Place(f"override {show(start + '...' * (start != override))}", Path.cwd())
    dotted, equals, text = override.partition("=")
    keys = dotted.strip().split(".")
    if not equals or not all(keys) or len(keys) > MAX_DEPTH:
        raise place.error("write it as dotted.key=value, for example optimizer.lr=0.01.")
    if hidden(value := parse(text, place).plain(), keys) == value:
        place = replace(place, source=f"override {show(override)}")
    if keys[0] == "loss" and "loss" not in root.value:
        root = _assign(root, ["loss"], Node(Config.model_fields["loss"].default.name, place))
    return _assign(root, keys, parse(text, place))


def _assign(node: Node, keys: list[str], value: Node, parents: tuple[str, ...] = ()) -> Node:
    """A copy of `node` with one value set. Aliases share nodes, so none is changed in place."""
    if not keys:
        return value
    if isinstance(node.value, list) and parents == ("callbacks",):
        items = {str(index): item for index, item in enumerate(node.value)}
        if keys[0] not in items:
            raise value.place.error(
                f"callbacks has no item {keys[0]}. Its {len(items)} items are numbered from 0."
            )
        items[keys[0]] = _assign(items[keys[0]], keys[1:], value, (*parents, keys[0]))
        return replace(node, value=list(items.values()))
    if isinstance(node.value, dict):
        children = dict(node.value)
    elif node.value is None or (parents == ("compile",) and isinstance(node.value, bool)):
        children = {}
    elif _is_component(parents):
        children = {"name": node}
    else:
        dotted = ".".join(parents)
        raise value.place.error(f"{dotted} is {show(node.plain())} and has no keys. Set it whole.")
    key: Any = next((key for key in children if str(key) == keys[0]), keys[0])
    child = children.get(key, Node(None, value.place))
    children[key] = _assign(child, keys[1:], value, (*parents, keys[0]))
    return replace(node, value=children)


def _is_component(keys: Keys) -> bool:
    return keys in _COMPONENTS or (len(keys) == 2 and keys[0] in ("metrics", "callbacks"))


def _setting(keys: Keys, node: Node) -> Any:
    key = ".".join(map(str, keys))
    if key in _PATH_KEYS:
        if isinstance(node.value, list | dict) or node.value == "" or "://" in node.text:
            raise node.place.error(f"{key}: should be a path, not {show(node.plain())}.")
        if reference := REFERENCE.search(node.text):
            raise node.place.error(
                f"{key}: only a component's options can hold {reference[0]}. Write the path out, "
                f'or let the shell fill it in on the command line: {key}="${reference[1]}/...".'
            )
        return _path(node)
    if _is_component(keys):
        return _component(key, node)
    if key == "callbacks" and node.value is None:  # All its items are commented out.
        return []
    if key == "callbacks" and isinstance(node.value, list):
        return [_setting((key, index), item) for index, item in enumerate(node.value)]
    if key in ("loader", "metrics") and isinstance(node.value, dict):
        return {str(name): _setting((key, name), item) for name, item in node.value.items()}
    return node.plain()


def _path(node: Node) -> Any:
    if isinstance(node.value, list):
        return [_path(item) for item in node.value]
    if node.value is None or isinstance(node.value, dict | bool) or not node.text:
        return node.plain()
    if REFERENCE.match(node.text):  # Its variable may hold a whole path, or a URL.
        return node.text
    return absolute(node.text, node.place)  # the text, since a folder may be called 007


def _component(key: str, node: Node) -> Any:
    is_mapping = isinstance(node.value, dict)
    nodes = {str(k): v for k, v in node.value.items()} if is_mapping else {"name": node}
    if "name" not in nodes:
        for option, child in nodes.items():
            if not (hint := suggest(option, ["name"])).startswith("The"):
                raise child.place.error(f"unknown key '{key}.{option}'. {hint}")
    try:
        component = Component.parse(node.plain())
    except ValueError:
        return node.plain()  # the schema reports it
    name = absolute_name(component.name, nodes["name"].place)
    options = dict(component.options)
    annotated = _annotated_paths(key, name) if options else set()
    for option in options:
        child = nodes[option]
        if option in annotated or (":" in name and is_path_key(option, child.text, child.place)):
            options[option] = _path(child)
    return Component(name, options, key, {option: child.place for option, child in nodes.items()})


def _annotated_paths(key: str, name: str) -> set[str]:
    if ":" in name:
        return annotated_paths(name)
    if key != "data":
        return set()
    from dpar.readers import READERS  # imports torch, so only when it is needed

    if (reader := READERS.get(name.lower())) is None:
        return set()
    return {name for name, p in parameters_of(reader).items() if mentions(p.annotation, Path)}


def _walk(keys: Keys, node: Node) -> Iterator[tuple[Keys, Node]]:
    yield keys, node
    children = dict(enumerate(node.value)) if isinstance(node.value, list) else node.value
    if isinstance(children, dict):
        for key, child in children.items():
            yield from _walk((*keys, key), child)


def _explain(failure: ValidationError, nodes: dict[Keys, Node]) -> InputError:
    errors = failure.errors(include_url=False)
    # A misspelt key also leaves the real one missing, so it is the one to report.
    unknown = ("extra_forbidden", "invalid_key")
    error = min(errors, key=lambda e: (e["type"] not in unknown, e["type"] == "missing"))
    if isinstance(cause := error.get("ctx", {}).get("error"), InputError):
        return cause
    keys = error["loc"]
    while keys not in nodes:  # it may end in a missing key, or in a branch of a union
        keys = keys[:-1]
    node, dotted = nodes[keys], ".".join(map(str, keys))
    if error["type"] in unknown:
        return node.place.error(f"unknown key '{dotted}'. {_suggest_key(keys)}")
    if error["type"] == "missing":
        missing = [".".join(map(str, e["loc"])) for e in errors if e["loc"][:-1] == keys]
        return node.place.error(
            f"add the required key{'s' * (len(missing) > 1)} {', '.join(missing)}."
        )
    same_value = [e for e in errors if e["loc"][: len(keys)] == keys]
    return node.place.error(f"{dotted}: {describe(same_value, node.plain())}")


def _suggest_key(keys: Keys) -> str:
    sections = {"": list(Config.model_fields)}
    for name, field in Config.model_fields.items():
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                sections[name] = list(kind.model_fields)
    word, parent = str(keys[-1]), keys[0] if len(keys) > 1 else ""
    for section, names in (sections | {"optimizer": ["lr", "weight_decay"]}).items():
        if word in names:
            return f"It belongs {f'under `{section}`' if section else 'at the top level'}."
    if word.partition(".")[0] in sections[parent]:
        return "Dotted keys are for overrides. In a file, nest the keys."
    return suggest(word, sections[parent])
