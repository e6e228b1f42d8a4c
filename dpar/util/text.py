"""The form of dpar's messages."""

import inspect
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

_NAMES_SHOWN = 8
_WRITE_S = 1


def say(text: str) -> None:
    """Print a warning or an error, in one write so that ranks do not interleave."""
    if sys.stderr is not None:
        with suppress(OSError, ValueError):  # The terminal has gone, or the program closed it.
            sys.stderr.write(f"dpar: {text.rstrip()}\n")
            sys.stderr.flush()


def say_without_blocking(text: str) -> None:
    """As `say`, in a failing job: its log may be blocked, and `sys.stderr` replaced or locked."""

    def write() -> None:
        with suppress(OSError), open(2, "wb", closefd=False) as stderr:
            stderr.write(f"dpar: {text.rstrip()}\n".encode(errors="backslashreplace"))

    writer = threading.Thread(target=write, daemon=True)
    try:
        writer.start()
    except RuntimeError:  # No thread can start while Python shuts down.
        write()
    else:
        writer.join(_WRITE_S)


def warn(text: str) -> None:
    """A UserWarning at the user's line, under however many of dpar's and torch's wrappers."""
    frame, level = inspect.currentframe(), 1
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("dpar", "torch"):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)


def listing(names: Sequence[str], most: int = _NAMES_SHOWN) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def sides(texts: Mapping[str, str]) -> str:
    """One entry for each distinct text, after the names of the ranks that hold it."""
    holders = defaultdict(list)
    for name, text in texts.items():
        holders[text].append(name)
    return "\n".join(
        f"  {listing(names)}: {text}".replace(" \n", "\n") for text, names in holders.items()
    )
