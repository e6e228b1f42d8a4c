"""The Python time of a step's headers at up to 1,024 ranks, on a transport that takes no time.

A real step with ResNet-50's number of batch-norm layers runs once, and its checks are recorded.
They are then replayed through the same `Group` methods, in a group that pretends to be larger.
"""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn

import dpar
from benchmarks.timing import Row, interleave, summarise
from dpar import Communicator
from dpar.comm.arrays import Buffer
from dpar.comm.backends.alone import AloneBackend
from dpar.comm.backends.base import HEADER, Header
from dpar.comm.group import Group
from dpar.communicator import group_of

_RANKS = (2, 64, 1024)
_LAYERS = 53


class _Recording(NamedTuple):
    calls: list[Any]  # Of `begin` and `gather_notes`, in order.
    replies: list[Header]


class _Stub(AloneBackend):
    """Packs and unpacks each header as the MPI back end does, but sends nothing."""

    def __init__(self, replies: list[Header]) -> None:
        self._replies = cycle([HEADER.pack(*reply) for reply in replies])
        self._sent = bytearray(HEADER.size)

    def combine(self, header: Header) -> Header:
        HEADER.pack_into(self._sent, 0, *header)
        return HEADER.unpack(next(self._replies))

    def allgather(self, mine: Buffer, everyones: Buffer) -> None:
        everyones.host()[:] = mine.host()


def measure(comm: Communicator, rounds: int, only: list[str]) -> Iterator[Row]:
    cases = {"equal": 4, "unequal": 4 + comm.rank % 2} if comm.size > 1 else {"equal": 4}
    for batches, samples in cases.items():
        recording = _record(comm, samples)
        replays = {
            str(ranks): partial(_replay, _group_of_size(int(ranks), recording), recording)
            for ranks in only or _RANKS
        }
        for ranks, times in interleave(comm, replays, 3 * rounds, calls=10).items():
            yield {
                "batches": batches,
                "ranks": int(ranks),
                "headers": len(recording.replies),
                "gathers": len(recording.calls) - len(recording.replies),
                **summarise(times),
                "us_a_header": 1000 * float(np.median(times)) / len(recording.replies),
            }


def _record(comm: Communicator, samples: int) -> _Recording:
    """The checks of a step in which this rank has `samples`."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 1), *(nn.BatchNorm2d(8) for _ in range(_LAYERS))]
    model = dpar.convert_batchnorm(nn.Sequential(*layers), comm)
    optimizer = dpar.create_multi_node_optimizer(torch.optim.SGD(model.parameters(), 0.0), comm)
    group, replies, spies = group_of(comm), [], mock.Mock()
    combine = group.host.combine

    def step() -> None:
        optimizer.zero_grad()
        dpar.global_mean(model(torch.randn(samples, 3, 14, 14)).sum(), samples, comm).backward()
        optimizer.step()
        group.check("looking for a stop signal")

    def combine_and_note(header: Header) -> Header:
        replies.append(combine(header))
        return replies[-1]

    step()  # The first step also lays out the buckets.
    spies.begin.side_effect, spies.gather_notes.side_effect = group.begin, group.gather_notes
    with (
        mock.patch.multiple(group, begin=spies.begin, gather_notes=spies.gather_notes),
        mock.patch.object(group.host, "combine", combine_and_note),
    ):
        step()
    return _Recording([tuple(call)[:2] for call in spies.mock_calls], replies)


def _group_of_size(ranks: int, recording: _Recording) -> Group:
    group = Group(None, timeout_s=60, shared_memory=False)
    group.size, group.host = ranks, _Stub(recording.replies)
    return group


def _replay(group: Group, recording: _Recording) -> None:
    for name, arguments in recording.calls:
        if name == "begin":
            with group.guard:
                group.begin(*arguments)
        else:
            sum(group.gather_notes(*arguments))
