"""Files that can be read in two ways. They are refused, unless a stored run has settled the way."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from dpar import InputError

_is_settled = ContextVar("is_settled", default=False)


def refuse_as_ambiguous(message: str) -> None:
    """Raise InputError, or return if the caller may go on with the likelier reading."""
    if not _is_settled.get():
        raise InputError(message)


@contextmanager
def ambiguity_settled(is_settled: bool) -> Iterator[None]:
    """For a caller that will compare what is read with what a stored run was trained on."""
    token = _is_settled.set(is_settled)
    try:
        yield
    finally:
        _is_settled.reset(token)
