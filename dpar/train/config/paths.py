"""Which options of a component are paths, decided without running the user's code."""

import ast
import os
import re
from importlib.machinery import PathFinder
from pathlib import Path

from dpar.train.config.messages import Place


def absolute(text: str, place: Place) -> str:
    """The path that `text` means where it was written. URLs stay as they are."""
    if re.match(r"[A-Za-z][\w+.-]+://", text):
        return text
    return os.path.abspath(os.path.join(place.directory, os.path.expanduser(text)))


def absolute_name(name: str, place: Place) -> str:
    """A component's name, with the file of `file.py:callable` made absolute."""
    file, _, attribute = name.rpartition(":")
    return f"{absolute(file, place)}:{attribute}" if file.endswith(".py") else name


def is_path_key(option: str, text: str, place: Place) -> bool:
    """Whether the name of a user's option, whose value is `text`, marks it as a path."""
    if option.endswith("_or_path"):  # a model hub's name, unless such a file exists
        return os.path.exists(absolute(text, place))
    return option == "path" or option.endswith(("_path", "_dir"))


def annotated_paths(name: str) -> set[str]:
    """The parameters annotated Path in the source of a user's function or class.

    What the source does not show (a re-exported or inherited signature) is resolved when the
    component is built. So is every error in it.
    """
    module, _, attribute = name.rpartition(":")
    source = module if module.endswith(".py") else _module_source(module)
    try:
        body = ast.parse(Path(source).read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return set()
    for part in (*attribute.split("."), "__init__"):
        definitions = [
            node
            for node in body
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == part
        ]
        if not definitions:
            break
        if isinstance(found := definitions[-1], ast.FunctionDef):
            return {
                argument.arg
                for argument in found.args.args + found.args.kwonlyargs
                if argument.annotation and re.search(r"\bPath\b", ast.unparse(argument.annotation))
            }
        body = found.body
    return set()


def _module_source(module: str) -> str:
    # importlib.util.find_spec would import the parent packages.
    folders, origin = None, ""
    for part in module.split("."):
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return ""
        folders, origin = list(spec.submodule_search_locations or []), spec.origin or ""
    return origin if origin.endswith(".py") else ""
