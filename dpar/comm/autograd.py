"""How the communicator, which works without torch, keeps a gradient from vanishing in a call."""

import io
import pickle
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from dpar.comm.arrays import is_tensor


def needs_gradient(array: Any) -> bool:
    """Whether autograd would record an operation on `array`."""
    return is_tensor(array) and array.requires_grad and sys.modules["torch"].is_grad_enabled()


def has_history(array: Any) -> bool:
    """The same for a change in place. A parameter may be overwritten, and loses nothing."""
    return needs_gradient(array) and array.grad_fn is not None


def gradients() -> ModuleType:
    """The autograd functions. They need torch, so they load when a tensor first needs them."""
    return import_module("dpar.nn.collective_gradients")


def pickled_for_allgather(value: Any) -> bytes:
    """A tensor that was computed with autograd comes out as one that refuses backward."""
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (gradients().unpickled, (value.detach(),)) if has_history(value) else NotImplemented
