"""The collective in which every rank has an array of its own for every other."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from dpar.comm.arrays import buffer_of, contiguous, copy_back, is_tensor, on_host
from dpar.comm.autograd import gradients, needs_gradient
from dpar.comm.group import Group
from dpar.comm.messages import ALL_TO_ALL_TAG, Transfer
from dpar.errors import MismatchError


def all_to_all(group: Group, outgoing: Sequence[Any], incoming: Sequence[Any]) -> None:
    """See `Communicator.all_to_all`. The caller holds the group's guard."""
    sources = [contiguous(array) for array in outgoing]
    targets = [contiguous(array, writable=True) for array in incoming]
    gpus = {buffer_of(array).gpu for array in (*sources, *targets)}
    if len(gpus) > 1:
        raise ValueError("all_to_all takes arrays that are all on one device")
    gpu = gpus.pop()
    with group.scope(gpu, torch_stream=is_tensor(sources[0])):
        label = "all_to_all" if gpu is None else "all_to_all on the GPU"
        in_graph = group.begin(label, any(map(needs_gradient, outgoing))).high
        _require_matching_parts(group, sources, targets)
        exchange_parts(group, sources, targets, gpu)
    for array, working_copy in zip(incoming, targets, strict=True):
        copy_back(array, working_copy)
    if in_graph and is_tensor(incoming[0]):
        gradients().refuse_backward("all_to_all", outgoing, incoming)


def exchange_parts(
    group: Group, sources: Sequence[Any], targets: Sequence[Any], gpu: int | None
) -> None:
    """The transfer alone, of contiguous arrays whose sizes the ranks have agreed."""
    if gpu is not None and group.nccl is not None:
        group.nccl.all_to_all(list(map(buffer_of, sources)), list(map(buffer_of, targets)))
        return
    staged = list(map(on_host, targets))
    _exchange_on_host(group, list(map(on_host, sources)), staged)
    for target, working_copy in zip(targets, staged, strict=True):
        copy_back(target, working_copy)


def _require_matching_parts(group: Group, sources: Sequence[Any], targets: Sequence[Any]) -> None:
    """Each part's checksum is added by its sender and taken away by its receiver."""
    sent, expected = (
        [f"{each.elements} of {each.dtype}" if each.elements else "nothing" for each in buffers]
        for buffers in (map(buffer_of, sources), map(buffer_of, targets))
    )
    balance = np.zeros(1, np.int64)
    for peer in range(group.size):
        balance += zlib.crc32(f"{group.rank} to {peer}: {sent[peer]}".encode())
        balance -= zlib.crc32(f"{peer} to {group.rank}: {expected[peer]}".encode())
    group.host.allreduce(buffer_of(balance), "sum")
    if not balance[0]:
        return
    everyone = group.allgather_object((sent, expected), "all_to_all, sizes")
    for sender, (parts, _) in enumerate(everyone):
        for receiver, part in enumerate(parts):
            if part != (room := everyone[receiver][1][sender]):
                raise MismatchError(
                    f"the ranks disagree on a size: rank {sender} sends {part} to rank "
                    f"{receiver}, which expects {room}. Exchange the sizes first."
                )


def _exchange_on_host(group: Group, sources: Sequence[Any], targets: Sequence[Any]) -> None:
    transfers = [
        Transfer(group, array, peer, ALL_TO_ALL_TAG, "all_to_all", sends=sends)
        for arrays, sends in ((targets, False), (sources, True))
        for peer, array in enumerate(arrays)
        if peer != group.rank and buffer_of(array).elements
    ]
    buffer_of(targets[group.rank]).host()[:] = buffer_of(sources[group.rank]).host()
    for transfer in transfers:
        transfer.wait()
