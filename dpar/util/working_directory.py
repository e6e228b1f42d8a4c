"""Keeps files in the working directory from hiding the modules that the commands need."""

# Only modules that Python has loaded already: this file runs before the rest of dpar.
import os
import sys
from importlib.machinery import PathFinder

_OPTION = "dpar_working_directory"
_OPTIONS = sys._xoptions  # noqa: SLF001  # Documented in the standard library.


def set_working_directory_aside() -> None:
    """Take the working directory off `sys.path` if a file in it hides a module, as random.py does.

    This acts only while `python -m` starts one of dpar's commands. `train.config.search_path`
    puts the directory back, in a safe place.
    """
    start = len(sys.orig_argv) - len(sys.argv)
    module = sys.orig_argv[max(start, 0)]
    if module.startswith("-"):  # -mdpar.train
        module = module.partition("m")[2]
    restarted = _OPTION in _OPTIONS
    if not module.startswith("dpar.") or (sys.flags.safe_path and not restarted):
        return
    try:
        folder = os.getcwd()
        stems = {name[:-3] for name in os.listdir(folder) if name.endswith(".py")}
    except OSError:
        return
    others = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    standard = stems & sys.stdlib_module_names
    holds_dpar = os.path.realpath(__file__).startswith(os.path.join(folder, "dpar", ""))
    if standard and not restarted and not holds_dpar:
        # A spawned worker starts with the directory first again, unless it inherits -P.
        flags = ["-P", "-X", f"{_OPTION}={folder}"]
        os.execv(sys.executable, [sys.executable, *flags, *sys.orig_argv[1:]])
    if standard or any(PathFinder.find_spec(stem, others) for stem in stems):
        sys.path[:] = others
        _OPTIONS[_OPTION] = folder


def directory_set_aside() -> str | None:
    """The working directory, if it was taken off `sys.path`."""
    return _OPTIONS.get(_OPTION)
