"""Exact, fault-tolerant data-parallel training. Public: `__all__`, here and in `dpar.host`."""

import sys

if sys.argv[:1] == ["-m"]:  # Before any import that a file in the working directory could hide.
    from dpar.util.working_directory import set_working_directory_aside as _set_aside

    _set_aside()

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dpar.errors import InputError, JobError, MismatchError
from dpar.monitor import early_exit as _early_exit
from dpar.util.stop_signals import catch_stop_signals

if TYPE_CHECKING:
    from dpar.checkpoint.checkpointer import Checkpointer
    from dpar.communicator import Communicator, create_communicator
    from dpar.data.loader import Loader, create_loader
    from dpar.graphs.step import graphed
    from dpar.nn.batch_norm import MultiNodeBatchNormalization, excluded_from_batchnorm
    from dpar.nn.cat import global_cat
    from dpar.nn.convert import convert_batchnorm
    from dpar.nn.logical.parts import Parts
    from dpar.nn.mean import global_mean
    from dpar.optim.optimizer import create_multi_node_optimizer
    from dpar.optim.replicas import copy_from_rank_0

__version__ = "0.1.0"

__all__ = [
    "Checkpointer",
    "Communicator",
    "InputError",
    "JobError",
    "Loader",
    "MismatchError",
    "MultiNodeBatchNormalization",
    "Parts",
    "catch_stop_signals",
    "convert_batchnorm",
    "copy_from_rank_0",
    "create_communicator",
    "create_loader",
    "create_multi_node_optimizer",
    "excluded_from_batchnorm",
    "global_cat",
    "global_mean",
    "graphed",
]

# Imported on first use, so that a NumPy or CuPy program never loads torch.
_MODULES = {
    "Checkpointer": "dpar.checkpoint.checkpointer",
    "Communicator": "dpar.communicator",
    "Loader": "dpar.data.loader",
    "MultiNodeBatchNormalization": "dpar.nn.batch_norm",
    "Parts": "dpar.nn.logical.parts",
    "convert_batchnorm": "dpar.nn.convert",
    "copy_from_rank_0": "dpar.optim.replicas",
    "create_communicator": "dpar.communicator",
    "create_loader": "dpar.data.loader",
    "create_multi_node_optimizer": "dpar.optim.optimizer",
    "excluded_from_batchnorm": "dpar.nn.batch_norm",
    "global_cat": "dpar.nn.cat",
    "global_mean": "dpar.nn.mean",
    "graphed": "dpar.graphs.step",
}

_early_exit.report_failure_before_mpi()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'dpar' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
