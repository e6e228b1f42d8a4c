"""Importing a user's .py file so that a spawned process can import it too.

Pickle stores a class as its module's name. A file is imported under its stem where that name is
free, which works in a spawned process because it inherits `sys.path`. Otherwise it becomes a
submodule of `dpar_user_files`, named after its whole path.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from dpar.train.config import search_path

_PARENT = "dpar_user_files"
_PARENTS_FOLDER = str(Path(__file__).with_name("importable"))


def import_file(path: Path) -> ModuleType:
    """Import `path`, once, with its folder on `sys.path` so that it can import its siblings."""
    search_path.add_folder_of(path)
    importlib.invalidate_caches()
    if _found_by_stem(path):
        return importlib.import_module(path.stem)
    if _PARENTS_FOLDER not in sys.path:
        sys.path.append(_PARENTS_FOLDER)
    return importlib.import_module(f"{_PARENT}.{os.fsencode(path).hex()}")


def _found_by_stem(path: Path) -> bool:
    if "." in path.stem:
        return False
    if path.stem in sys.modules:
        origin = getattr(sys.modules[path.stem], "__file__", None)
    else:
        origin = getattr(importlib.util.find_spec(path.stem), "origin", None)
    return origin is not None and Path(origin).resolve() == path.resolve()


class _EncodedPathFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent, _, encoded = name.rpartition(".")
        if parent != _PARENT:
            return None
        try:
            file = os.fsdecode(bytes.fromhex(encoded))
        except ValueError:
            return None
        return importlib.util.spec_from_file_location(name, file)


sys.meta_path.append(_EncodedPathFinder)
