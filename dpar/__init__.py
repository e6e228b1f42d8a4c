"""Exact, fault-tolerant data-parallel training. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dpar.comm.watch import start_up as _start_up

if TYPE_CHECKING:
    from dpar.checkpoint.checkpointer import Checkpointer
    from dpar.comm.create import create_communicator
    from dpar.data.loader import create_loader
    from dpar.nn.batch_norm import MultiNodeBatchNormalization
    from dpar.nn.convert import convert_batchnorm
    from dpar.nn.mean import global_mean
    from dpar.nn.optimizer import create_multi_node_optimizer

__all__ = [
    "Checkpointer",
    "MultiNodeBatchNormalization",
    "convert_batchnorm",
    "create_communicator",
    "create_loader",
    "create_multi_node_optimizer",
    "global_mean",
]

# Imported on first use, so that a NumPy or CuPy program never loads torch.
_MODULES = {
    "Checkpointer": "dpar.checkpoint.checkpointer",
    "MultiNodeBatchNormalization": "dpar.nn.batch_norm",
    "convert_batchnorm": "dpar.nn.convert",
    "create_communicator": "dpar.comm.create",
    "create_loader": "dpar.data.loader",
    "create_multi_node_optimizer": "dpar.nn.optimizer",
    "global_mean": "dpar.nn.mean",
}

_start_up.guard_exits()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dpar' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
