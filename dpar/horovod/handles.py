"""Horovod's collectives that return a handle, and those that are not differentiable."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpar import Communicator
from dpar.adapters.collectives import writing_to
from dpar.horovod import operations
from dpar.horovod.choices import Average, Op, global_process_set, operation, require_all_ranks
from dpar.horovod.session import session, size
from dpar.util.current_gpu import has_finished

Tensors = Tensor | list[Tensor]


class _Handle(NamedTuple):
    is_done: Callable[[], bool]
    result: Callable[[], Any]


_handles: dict[int, _Handle] = {}
_numbers = itertools.count(1)


def poll(handle: int) -> bool:
    """Whether `synchronize` would return at once."""
    return _find(handle).is_done()


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous call, and return its result. That uses the handle up."""
    _find(handle)
    return _handles.pop(handle).result()


def allreduce_async_(
    tensor: Tensors,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
) -> int:
    """Start combining `tensor` over the ranks, in place. The default is to average."""
    options = operation(op, average), prescale_factor, postscale_factor
    return _start(operations.allreduce, name, process_set, tensor, *options)


def allreduce_async(tensor: Tensors, *args: Any, **kwargs: Any) -> int:
    """As `allreduce_async_`, into a new tensor."""
    return allreduce_async_(_copy(tensor), *args, **kwargs)


def allreduce_(tensor: Tensors, *args: Any, **kwargs: Any) -> Any:
    """As `allreduce_async_`, but it waits."""
    return synchronize(allreduce_async_(tensor, *args, **kwargs))


def broadcast_async_(
    tensor: Tensors,
    root_rank: int,
    name: str | None = None,
    process_set: object = global_process_set,
) -> int:
    """Start overwriting `tensor` with that of `root_rank`."""
    return _start(operations.broadcast, name, process_set, tensor, operator.index(root_rank))


def broadcast_async(tensor: Tensor, *args: Any, **kwargs: Any) -> int:
    """As `broadcast_async_`, into a new tensor."""
    return broadcast_async_(_copy(tensor), *args, **kwargs)


def broadcast_(tensor: Tensors, *args: Any, **kwargs: Any) -> Any:
    """As `broadcast_async_`, but it waits."""
    return synchronize(broadcast_async_(tensor, *args, **kwargs))


def allgather_async(
    tensor: Tensors, name: str | None = None, process_set: object = global_process_set
) -> int:
    """Start concatenating the ranks' tensors, whose first dimensions may differ."""
    return _start(operations.allgather, name, process_set, tensor)


def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: object = global_process_set,
) -> int:
    """Start sending `splits[r]` rows to each rank r. The result is the rows, and their splits."""
    if splits is None and len(tensor) % size():
        raise ValueError(f"{len(tensor)} rows do not divide among {size()} ranks; pass splits")
    counts = [len(tensor) // size()] * size() if splits is None else list(map(int, splits))
    if len(counts) != size() or min(counts) < 0 or sum(counts) > len(tensor):
        raise ValueError(
            f"splits must share the tensor's {len(tensor)} rows among {size()} ranks, "
            f"but is {counts}"
        )
    return _start(operations.alltoall, name, process_set, tensor, counts)


def reducescatter_async(
    tensor: Tensors,
    name: str | None = None,
    op: Op = Average,
    process_set: object = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> int:
    """Start combining `tensor` over the ranks, each of which gets its share of the rows."""
    if not all(each.ndim for each in listed(tensor)):
        raise ValueError("reducescatter shares out rows, so it cannot take a scalar")
    options = operation(op), prescale_factor, postscale_factor
    return _start(operations.reducescatter, name, process_set, tensor, *options)


def grouped(single: Callable[..., Any]) -> Callable[..., Any]:
    """The form of a collective whose first argument is `tensors`. All of them take a list."""

    def call(tensors: Iterable[Tensor], *args: Any, **kwargs: Any) -> Any:
        return single(list(tensors), *args, **kwargs)

    call.__name__ = call.__qualname__ = f"grouped_{single.__name__}"
    call.__doc__ = f"As `{single.__name__}`, for a list of tensors."
    return call


grouped_allreduce_async_ = grouped(allreduce_async_)
grouped_allreduce_async = grouped(allreduce_async)
grouped_allreduce_ = grouped(allreduce_)
grouped_allgather_async = grouped(allgather_async)
grouped_reducescatter_async = grouped(reducescatter_async)


def barrier(process_set: object = global_process_set) -> None:
    """Wait until every rank has called this."""
    _on_host("barrier", None, process_set, Communicator.barrier)


def broadcast_object(
    obj: Any, root_rank: int = 0, name: str | None = None, process_set: object = global_process_set
) -> Any:
    """A copy of the `obj` of `root_rank`, which may be anything that pickles."""
    action = partial(Communicator.broadcast_object, value=obj, root=root_rank)
    return _on_host("broadcast_object", name, process_set, action)


def allgather_object(
    obj: Any, name: str | None = None, process_set: object = global_process_set
) -> list[Any]:
    """Every rank's `obj`, in rank order."""
    action = partial(Communicator.allgather_object, value=obj)
    return _on_host("allgather_object", name, process_set, action)


def listed(tensor: Tensors) -> list[Tensor]:
    """The tensors of a grouped call, or the one of a plain call."""
    tensors = tensor if isinstance(tensor, list) else [tensor]
    for each in tensors:
        if not isinstance(each, Tensor):
            raise TypeError(f"expected a tensor, not {type(each).__name__}; use torch.as_tensor")
    return tensors


def _copy(tensor: Tensors) -> Tensors:
    copies = [each.detach().clone() for each in listed(tensor)]
    return copies if isinstance(tensor, list) else copies[0]


def _find(handle: int) -> _Handle:
    if handle not in _handles:
        raise ValueError(f"handle {handle!r} does not exist, or was already synchronized")
    return _handles[handle]


def _label(kind: str, name: str | None, process_set: object) -> str:
    require_all_ranks(process_set)
    if name:
        return f"{kind} {name!r}"
    session().unnamed_calls[kind] += 1
    return f"unnamed {kind} number {session().unnamed_calls[kind]}"


def _on_host(
    kind: str, name: str | None, process_set: object, action: Callable[[Communicator], Any]
) -> Any:
    matcher = session().matcher
    return matcher.wait(matcher.submit(_label(kind, name, process_set), action))


def _start(
    collective: Callable[..., Any],
    name: str | None,
    process_set: object,
    tensor: Tensors,
    *options: object,
) -> int:
    """A handle for `collective(comm, tensor, *options)`, or for a list of those."""
    tensors, label = listed(tensor), _label(collective.__name__, name, process_set)
    if isinstance(tensor, list):
        label += f" of {len(tensors)} tensors"

    def action(comm: Communicator) -> Any:
        with writing_to(tensors):
            results = [collective(comm, each, *options) for each in tensors]
        return results if isinstance(tensor, list) else results[0]

    comm, matcher = session().comm_for(tensors), session().matcher
    if comm.device == "cpu":
        outcome = matcher.submit(label, action)
        handle = _Handle(outcome.is_set, partial(matcher.wait, outcome))
    else:  # NCCL needs one order on all ranks, which the optimizer's calls share.
        fix = "On GPU tensors, every rank must make its calls in the same order."
        comm.require_same("the next call", [label], fix)
        result, ended = action(comm), torch.cuda.current_stream(comm.device).record_event()

        def wait() -> Any:
            torch.cuda.current_stream(comm.device).wait_event(ended)
            return result

        handle = _Handle(partial(has_finished, ended, comm.device), wait)
    number = next(_numbers)
    _handles[number] = handle
    return number
