"""Writes to the views that `chunk`, `split` or `unbind` makes, which autograd forbids."""

# ruff: noqa: SLF001
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def allow_writes(tensor: torch.Tensor) -> Any:
    """Make a view from `chunk` or `unbind` an ordinary one. Returns its old kind, if it had one."""
    autograd: Any = torch._C._autograd
    if tensor._base is None:
        return None
    kind = autograd._get_creation_meta(tensor)
    autograd._set_creation_meta(tensor, autograd.CreationMeta.DEFAULT)
    return None if kind == autograd.CreationMeta.DEFAULT else kind


@contextmanager
def sparing_siblings(view: torch.Tensor) -> Iterator[None]:
    """For a write to one result of `chunk` or `unbind`, which would make the others unusable."""
    if (kind := allow_writes(view)) is None:
        yield
        return
    autograd: Any = torch._C._autograd
    with torch.autograd.grad_mode._unsafe_preserve_version_counter(view):
        yield
    _ = view.grad_fn  # Reading it brings it up to date, which the old kind would refuse.
    autograd._set_creation_meta(view, kind)
