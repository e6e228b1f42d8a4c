"""The form of dpar's messages."""

import sys
from collections.abc import Sequence

_NAMES_SHOWN = 8


def say(text: str) -> None:
    """Print a warning or an error, in one write so that ranks do not interleave."""
    sys.stderr.write(f"dpar: {text.rstrip()}\n")
    sys.stderr.flush()


def listing(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(names[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"
