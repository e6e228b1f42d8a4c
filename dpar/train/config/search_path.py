"""Where the folders of users' files stand in `sys.path`.

A file's folder joins `sys.path` before the installed packages. If one of its files would then
hide a module from dpar or torch, it goes last, and stays first for the user's own imports alone.
"""

import inspect
import os
import re
import sys
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from dpar.util.working_directory import directory_set_aside

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_INSTALLED = re.compile(r"/(site|dist)-packages(/|$)")
# What dpar and its dependencies may import after the user's files.
_IMPORTED_LATE = {
    *("PIL", "charset_normalizer", "contourpy", "cupy", "cycler", "dateutil", "filelock"),
    *("fontTools", "fsspec", "google", "jinja2", "joblib", "kiwisolver", "matplotlib"),
    *("ml_dtypes", "mlflow", "mpi4py", "mpmath", "networkx", "numpy", "packaging", "pandas"),
    *("prometheus_client", "psutil", "pyarrow", "pydantic", "pyparsing", "ruamel", "safetensors"),
    *("scipy", "six", "sklearn", "sympy", "tensorboardX", "threadpoolctl", "torch", "tqdm"),
    "triton",
}


def add_folder_of(path: Path) -> None:
    """So that the file at `path` can import its siblings."""
    folder = str(path.parent)
    if _hides_a_package(folder) or _imports_its_namesake(path):
        _put_last(folder, is_working_directory=False)
    elif folder not in sys.path:
        sys.path.insert(_after_standard_library(), folder)


def _restore_working_directory(folder: str) -> None:
    """As early as is safe, since spawned workers and unpickling go by `sys.path` alone."""
    if _hides_a_package(folder):
        _put_last(folder, is_working_directory=True)
    elif _stems(folder) & sys.stdlib_module_names:
        sys.path.insert(_after_standard_library(), folder)
        _add_finder(_FirstForUser(folder, is_working_directory=True))
    else:
        sys.path.insert(0, folder)


def _put_last(folder: str, *, is_working_directory: bool) -> None:
    real = os.path.realpath(folder)
    sys.path[:] = [*(entry for entry in sys.path if os.path.realpath(entry) != real), folder]
    _add_finder(_FirstForUser(real, is_working_directory))


def _add_finder(finder: "_FirstForUser") -> None:
    if finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)


def _after_standard_library() -> int:
    start = sys.path.index(_STANDARD_LIBRARY) if _STANDARD_LIBRARY in sys.path else 0
    packages = (i for i in range(start, len(sys.path)) if _INSTALLED.search(str(sys.path[i])))
    return next(packages, len(sys.path))


def _stems(folder: str) -> set[str]:
    return {file.stem for file in Path(folder).glob("*.py")}


def _hides_a_package(folder: str) -> bool:
    """Whether a file is named like an installed package that this job needs, as torch.py is."""
    for stem in _stems(folder) - sys.stdlib_module_names:
        origin = getattr(sys.modules.get(stem), "__file__", None) or ""
        if stem in _IMPORTED_LATE or stem == "dpar" or _INSTALLED.search(origin):
            return True
    return False


def _imports_its_namesake(path: Path) -> bool:
    """As a file called timm.py does with `import timm`."""
    stem = re.escape(os.fsencode(path.stem))
    return bool(re.search(rb"(?m)^[ \t]*(from|import) +%b\b" % stem, path.read_bytes()))


@dataclass(frozen=True)
class _FirstForUser:
    """Answers the user's own imports from `folder`, as if it had its usual place in the path."""

    folder: str
    is_working_directory: bool = field(compare=False)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, [self.folder]) if path is None else None
        if spec is None or spec.origin is None:
            return None
        earlier = [] if self.is_working_directory else sys.path[: _after_standard_library()]
        if PathFinder.find_spec(name, earlier):
            return None
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            importer, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
            if importer.partition(".")[0] != "importlib":
                itself = os.path.realpath(file) == os.path.realpath(spec.origin)
                return spec if _imports_for_user(importer, file) and not itself else None
        return None


def _imports_for_user(module: str, file: str) -> bool:
    if module.partition(".")[0] == "dpar":
        return module == "dpar.train.config.lookup"
    return not file.startswith((_STANDARD_LIBRARY, "<frozen")) and not _INSTALLED.search(file)


if _working_directory := directory_set_aside():
    _restore_working_directory(_working_directory)
