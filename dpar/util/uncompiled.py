"""torch.compiler.disable, for code that must not import torch, or its slow-loading compiler."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Tracing would replace NumPy arrays by copies, and leave their raw addresses dangling."""
    disabled: Callable[Arguments, Result] | None = None

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        nonlocal disabled
        if disabled is None:
            if "torch._dynamo" not in sys.modules:
                return function(*args, **kwargs)
            disabled = sys.modules["torch"].compiler.disable(function)
        return disabled(*args, **kwargs)

    return call
