"""create_multi_node_optimizer."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import torch
from torch.optim import LBFGS, Optimizer

from dpar.comm.arrays import numpy_dtype
from dpar.comm.group import Group
from dpar.comm.label import StepLabel
from dpar.communicator import Communicator, group_of
from dpar.errors import JobError
from dpar.nn.local_buffers import LocalBuffers
from dpar.nn.logical.ranks import LogicalRanks
from dpar.optim.replicas import require_supported_layers
from dpar.optim.sharding import ELEMENT_WISE, TENSOR_WISE
from dpar.optim.wrapper import Options, Wrapper
from dpar.util.text import warn
from dpar.util.torch_private import HANDLES_LOSS_SCALING, finish_optimizer_init

if TYPE_CHECKING:

    class MultiNodeOptimizer(Optimizer):
        """For type checkers: a wrapped optimizer keeps its class, and gains these methods."""

        def no_sync(self) -> AbstractContextManager[None]: ...

        def prepare_gradients(self) -> None: ...

        def gradient_shard(self) -> list[torch.Tensor]: ...

        def wait_for_parameters(self) -> None: ...

        def check_drift(self) -> None: ...


_ADDED_METHODS = (
    "no_sync",
    "prepare_gradients",
    "gradient_shard",
    "wait_for_parameters",
    "check_drift",
)
_WIRE_DTYPES = {
    "fp16": torch.float16,
    "float16": torch.float16,
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
}


class WrappedOptimizers:
    """Those of one group. Get it with `group.shared`."""

    def __init__(self, group: Group) -> None:
        self.alive: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.count = 0  # Dropped ones too.


def create_multi_node_optimizer(
    optimizer: Optimizer,
    comm: Communicator,
    *,
    model: torch.nn.Module | None = None,
    wire_dtype: torch.dtype | str | None = None,
    shard: bool | Literal["tensors"] = False,
    shard_gradients: bool = False,
    double_buffering: bool = False,
    drift_every_steps: int = 200,
    local_buffers: Sequence[str] = (),
) -> "MultiNodeOptimizer":
    """Make `optimizer` data-parallel, in place, and return it. Collective.

    Every rank starts from rank 0's parameters and optimizer state. Gradients are then the mean over
    the ranks when `backward()` returns, except inside `optimizer.no_sync()`. The optimizer stays
    the same object, so schedulers, scalers and hooks need not know of dpar.

    Args:
        optimizer: Any torch optimizer, built in the same way on every rank.
        comm: The ranks.
        model: Its buffers and other parameters are copied from rank 0 too, and messages name them.
        wire_dtype: "fp16" or "bf16" sends gradients in 16 bits.
        shard: Each rank keeps the state of, and updates, its share of the parameters. "tensors"
            does so for a class that dpar does not know, and vouches that it treats each alone.
        shard_gradients: With `shard`, each rank gets the mean only where `gradient_shard()` points,
            and the updated parameters arrive during the next forward pass.
        double_buffering: `step()` applies the previous step's gradient, while this one's travels.
        drift_every_steps: Steps between checks that the ranks hold the same parameters, buffers
            and gradients. The first steps are checked more often. 0 turns the checks off.
        local_buffers: Globs for the names of `model`'s buffers that are meant to differ between
            ranks. Those are neither copied from rank 0 nor compared.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if "no_sync" in vars(optimizer):
        raise ValueError("this optimizer is already wrapped")
    if shard not in (True, False, "tensors"):
        raise ValueError(f'shard must be True, False or "tensors", not {shard!r}')
    if double_buffering and isinstance(optimizer, LBFGS):
        raise ValueError("LBFGS needs current gradients; turn double_buffering off")
    if shard_gradients and (not shard or double_buffering):
        raise ValueError("shard_gradients needs shard, and cannot go with double_buffering")
    if not (isinstance(drift_every_steps, int | np.integer) and drift_every_steps >= 0):
        raise ValueError(f"drift_every_steps must be 0 or more, not {drift_every_steps!r}")
    wire = _parse_wire_dtype(wire_dtype)
    if globs := [local_buffers] if isinstance(local_buffers, str) else list(local_buffers or ()):
        if model is None:
            raise ValueError("local_buffers names buffers of the model, so pass model= too")
        group_of(comm).shared(LocalBuffers).add(model, globs)
    if group_of(comm).logical_ranks:
        _adopt_for_logical_ranks(optimizer, comm, model, wire, shard_gradients, double_buffering)
    finish_optimizer_init(optimizer)
    group_of(comm).shared(StepLabel).has_optimizer = True

    if group_of(comm).is_plain and not double_buffering:
        vars(optimizer).update(
            dict.fromkeys(_ADDED_METHODS, _do_nothing),
            no_sync=nullcontext,
            gradient_shard=MethodType(_all_gradients, optimizer),
        )
        return _finished(optimizer, comm)

    sharded = comm.size > 1 and _can_shard(optimizer, shard, warns=comm.rank == 0)
    scatters = sharded and bool(shard_gradients)
    options = Options(wire, sharded, scatters, bool(double_buffering), int(drift_every_steps))
    wrapper = Wrapper(optimizer, comm, model, options)
    for name in ("step", "zero_grad", "add_param_group", "state_dict", "load_state_dict"):
        _replace_method(optimizer, name, getattr(wrapper, name))
    for name in _own_methods(type(optimizer)) if sharded else ():
        _replace_method(optimizer, name, functools.partial(wrapper.other_method, name))
    for name in _ADDED_METHODS:
        vars(optimizer)[name] = getattr(wrapper, name)
    vars(optimizer)["__deepcopy__"] = functools.partial(_copy_unwrapped, optimizer, sharded)
    if double_buffering or scatters:
        # Makes GradScaler call step() even on an overflow, so that it is refused on every rank.
        vars(optimizer).update(HANDLES_LOSS_SCALING)
    return _finished(optimizer, comm)


def _adopt_for_logical_ranks(
    optimizer: Optimizer,
    comm: Communicator,
    model: torch.nn.Module | None,
    wire: np.dtype | None,
    shard_gradients: bool,
    double_buffering: bool,
) -> None:
    if model is None:
        raise ValueError("with logical_ranks, pass model=, so that dpar can merge its buffers")
    if wire is not None or shard_gradients or double_buffering:
        raise ValueError(
            "logical_ranks has a gradient exchange of its own, so leave out wire_dtype, "
            "shard_gradients and double_buffering"
        )
    require_supported_layers(model)  # On one rank too, or the job could never grow.
    group_of(comm).shared(LogicalRanks).adopt(optimizer, model)


def _finished(optimizer: Optimizer, comm: Communicator) -> "MultiNodeOptimizer":
    wrapped = group_of(comm).shared(WrappedOptimizers)
    wrapped.alive.add(optimizer)
    wrapped.count += 1
    # The checks of logical ranks go outermost, on one rank as on many.
    for name in ("step", "zero_grad") if comm.logical_ranks else ():
        _replace_method(optimizer, name, getattr(group_of(comm).shared(LogicalRanks), name))
    return cast("MultiNodeOptimizer", optimizer)


def _do_nothing() -> None:
    """One rank's gradients and parameters are always ready, and cannot drift."""


def _all_gradients(optimizer: Optimizer) -> list[torch.Tensor]:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return [each.grad for each in parameters if each.grad is not None]


def _copy_unwrapped(optimizer: Optimizer, sharded: bool, memo: dict[int, Any]) -> Optimizer:
    """A copy may be kept or read, but stepping it would let the ranks train apart."""

    def require_wrapping(twin: Optimizer, *_: Any) -> None:
        if "no_sync" not in vars(twin):
            raise JobError(
                "a copy of a wrapped optimizer is not wrapped. Pass it to "
                "create_multi_node_optimizer, or roll back with state_dict() instead."
            )

    if sharded:
        raise TypeError("a sharded optimizer cannot be copied; copy its state_dict() instead")
    twin = memo[id(optimizer)] = object.__new__(type(optimizer))
    twin.__setstate__(copy.deepcopy(optimizer.__getstate__(), memo))
    twin.register_step_pre_hook(require_wrapping)
    return twin


def _parse_wire_dtype(wire_dtype: torch.dtype | str | None) -> np.dtype | None:
    if wire_dtype is None:
        return None
    name = str(wire_dtype).removeprefix("torch.")
    if name not in _WIRE_DTYPES:
        raise ValueError(f'wire_dtype must be None, "fp16" or "bf16", not {wire_dtype!r}')
    return numpy_dtype(_WIRE_DTYPES[name])


def _can_shard(optimizer: Optimizer, shard: bool | str, *, warns: bool) -> bool:
    if not shard:
        return False
    if type(optimizer) in ELEMENT_WISE + TENSOR_WISE:
        return True
    if isinstance(optimizer, LBFGS):
        reason = "its update couples all the parameters"
    elif extra := _state_kept_elsewhere(optimizer):
        reason = f"its state_dict() holds {extra!r}, which dpar could not gather from the shards"
    elif shard == "tensors":
        return True
    else:
        reason = 'its update may couple parameters. If it treats each alone, pass shard="tensors"'
    if warns:
        warn(f"{type(optimizer).__name__} is not sharded: {reason}.")
    return False


def _state_kept_elsewhere(optimizer: Optimizer) -> str | None:
    """A key beside torch's own two that may hold state for each parameter, as slow weights are."""
    if type(optimizer).state_dict is Optimizer.state_dict:
        return None
    saved = optimizer.state_dict()
    extra = (key for key in saved if key not in ("state", "param_groups"))
    return next((key for key in extra if isinstance(saved[key], dict | list | tuple)), None)


def _own_methods(kind: type[Optimizer]) -> list[str]:
    """The public methods that the class adds, such as a schedule-free optimizer's `eval`."""
    added = (name for name in dir(kind) if not hasattr(Optimizer, name) and name[0] != "_")
    return [name for name in added if inspect.isfunction(inspect.getattr_static(kind, name))]


def _replace_method(optimizer: Optimizer, name: str, replacement: Callable[..., Any]) -> None:
    # On the instance, because a scheduler made earlier has put its own `step` there.
    original = getattr(optimizer, name)

    @functools.wraps(original)
    def method(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    method.__wrapped__ = getattr(type(optimizer), name)
    setattr(optimizer, name, MethodType(method, optimizer))
