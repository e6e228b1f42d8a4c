"""A double of cupy.cuda.nccl that moves real bytes over MPI.

Like NCCL, it runs a communicator's calls in order, and needs that order to be the same on all
ranks. A call on a side stream runs only once something waits for it, so that a missing wait shows.
"""

import itertools
import sys
from collections import deque
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

import numpy as np

from dpar.comm.backends.nccl import NcclBackend
from dpar.comm.gpu import Gpu
from dpar.kernels.cpu import host_array
from dpar.kernels.table import BFLOAT16
from tests.support import fake_cupy

CONSTANTS = {
    **{"NCCL_SUM": 0, "NCCL_PROD": 1, "NCCL_MAX": 2, "NCCL_MIN": 3},
    **{"NCCL_INT8": 0, "NCCL_UINT8": 1, "NCCL_INT32": 2, "NCCL_UINT32": 3, "NCCL_INT64": 4},
    **{"NCCL_UINT64": 5, "NCCL_FLOAT16": 6, "NCCL_FLOAT32": 7, "NCCL_FLOAT64": 8},
    "NCCL_BFLOAT16": 9,
}
_DTYPES = [*map(np.dtype, ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]), BFLOAT16]
_OPERATIONS = [np.add, np.multiply, np.maximum, np.minimum]
_tags = itertools.count(1)
_communicators = []


class NcclError(RuntimeError):
    pass


def get_unique_id():
    from mpi4py import MPI

    return f"{MPI.COMM_WORLD.rank} {next(_tags)}".encode().ljust(128)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank, config=None):
        from mpi4py import MPI

        world, (root, tag) = MPI.COMM_WORLD, map(int, commId.split())
        if rank == 0:
            others = sorted(world.recv(tag=tag) for _ in range(ndev - 1))
            members = [root, *(member for _, member in others)]
            for member in members[1:]:
                world.send(members, member, tag)
        else:
            members = world.sendrecv((rank, world.rank), root, tag, source=root, recvtag=tag)
        self._mpi = world.Create_group(world.group.Incl(members), tag)
        self._queue = deque()
        self.side_stream_calls = 0
        self.async_error = None
        _communicators.append(self)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        def result(rows):
            return _OPERATIONS[op].reduce(rows, dtype=rows.dtype)

        self._issue(("allReduce", op), sendbuf, recvbuf, count, datatype, stream, result)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self._issue(
            ("broadcast", root),
            sendbuff,
            recvbuff,
            count,
            datatype,
            stream,
            lambda rows: rows[root],
        )

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        self._issue(("allGather",), sendbuf, recvbuf, count, datatype, stream, np.ravel)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        def result(rows):
            total = _OPERATIONS[op].reduce(rows, dtype=rows.dtype)
            return total.reshape(-1, recvcount)[self._mpi.rank]

        count = recvcount * self._mpi.size
        self._issue(("reduceScatter", op), sendbuf, recvbuf, count, datatype, stream, result)

    def check_async_error(self):
        if self.async_error:
            raise NcclError(self.async_error)

    def _issue(self, call, source, target, count, datatype, stream, result):
        assert all(type(value) is int for value in (source, target, count, datatype, stream))
        self._queue.append(((*call, count, datatype), source, target, result))
        if stream == fake_cupy.Stream.null.ptr:
            self._flush()
        else:
            self.side_stream_calls += 1

    def _flush(self):
        from dpar.comm.watch.group import wait_until

        while self._queue:
            call, source, target, result = self._queue.popleft()
            wait_until(self._mpi.Ibarrier().Test)
            mine = host_array(source, call[-2], _DTYPES[call[-1]])
            calls, payloads = zip(*self._mpi.allgather((call, mine.tobytes())), strict=True)
            assert len(set(calls)) == 1, f"the ranks' NCCL calls are out of order: {calls}"
            with np.errstate(all="ignore"):
                values = result(np.stack([np.frombuffer(data, mine.dtype) for data in payloads]))
            host_array(target, len(values), mine.dtype)[:] = values


def install():
    """Put the fake CuPy and this NCCL in place of the real ones, for the rest of the process."""
    cupy, nccl = fake_cupy.install(), ModuleType("cupy.cuda.nccl")
    vars(nccl).update(
        CONSTANTS, available=True, get_unique_id=get_unique_id, NcclCommunicator=NcclCommunicator
    )
    cupy.cuda.nccl = sys.modules[nccl.__name__] = nccl

    def record(event, stream):
        event.stream = stream

    def wait_event(stream, event):
        if stream == fake_cupy.Stream.null and event.stream != stream:
            for communicator in _communicators:
                communicator._flush()

    fake_cupy.Event.record, fake_cupy.Stream.wait_event = record, wait_event
    return cupy


@contextmanager
def tensors_on_a_fake_gpu():
    """Send torch's CPU tensors down the GPU path. Yields a function that adds the GPU to a comm."""
    install()

    def attach(comm, *, nccl):
        if comm is not None:
            comm._channel.attach_gpu(Gpu(0), nccl=nccl)
        return comm

    with (
        mock.patch("dpar.comm.arrays.gpu_of", lambda tensor: 0),
        mock.patch("dpar.nn.gradients.tracked.gpu_of", lambda tensor: 0),
        mock.patch.object(Gpu, "_torch_stream", lambda gpu: fake_cupy.Stream.null),
        # Communicators that earlier cases split off are idle, and should not switch overlap off.
        mock.patch.object(NcclBackend, "is_alone_on_gpu", True),
    ):
        yield attach
