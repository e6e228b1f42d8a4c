"""What lies under a communicator: its back ends, and the check that opens every collective."""

import pickle
import socket
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from dpar.comm.arrays import BYTE, buffer_of
from dpar.comm.backends.alone import AloneBackend
from dpar.comm.backends.base import Backend, HostBackend
from dpar.comm.backends.nccl import NcclBackend
from dpar.comm.backends.staged import StagedBackend
from dpar.comm.gpu import Gpu
from dpar.comm.lanes import AlternatingLane, DirectLane, Lane, StreamLane, ThreadLane
from dpar.comm.watch import report
from dpar.comm.watch.group import Group, Wait
from dpar.comm.watch.journal import Journal
from dpar.errors import InputError, JobError, MismatchError, on_every_rank

if TYPE_CHECKING:
    from mpi4py import MPI

    from dpar.comm.backends.shm import ShmBackend

Result = TypeVar("Result")

_NO_SCOPE = nullcontext()


class Pipeline(Protocol):
    """Allreduces that ranks start on their own, as their gradients become ready."""

    @property
    def started(self) -> int: ...

    def catch_up(self, started: int) -> None: ...


class Channel:
    """The modules of dpar build on this; users see only `Communicator`."""

    def __init__(self, mpi: "MPI.Intracomm | None", timeout_s: float, shared_memory: bool) -> None:
        """Collective. `mpi` is None for a lone rank."""
        self.mpi, self.shared_memory = mpi, shared_memory
        self.rank, self.size = (0, 1) if mpi is None else (mpi.rank, mpi.size)
        self.local_ranks = [0]
        # One rank is plain PyTorch, bit for bit. Tests and benchmarks on one GPU turn this off.
        self.takes_shortcuts = self.size == 1
        self.names = [f"rank 0 on {socket.gethostname()}"]
        self.group = Group(0, [0], timeout_s)
        self.host: HostBackend = AloneBackend()
        # The back end, if all ranks share memory and tensors can stream through it.
        self.streaming: ShmBackend | None = None
        self.window_bytes = 512 << 10
        self.gpu: Gpu | None = None
        self.nccl: NcclBackend | None = None
        self.pipeline: Pipeline | None = None
        # The loader's current batch. Ranks that average gradients must agree on it.
        self.batch = ""
        # Set while this rank runs a sample only to take part in collectives; it must not count.
        self.standing_in = False
        self._lanes: dict[bool, Lane] = {}
        if mpi is None:
            self.journal = Journal(self.names[0])
        else:
            self._connect(mpi, timeout_s)

    def _connect(self, mpi: "MPI.Intracomm", timeout_s: float) -> None:
        # These import mpi4py, which starts MPI.
        from dpar.comm.backends import host, segment, shm
        from dpar.comm.backends import mpi as plain
        from dpar.comm.watch.supervisor import split_by_host, supervisor

        self.journal = supervisor().journal
        self.group, self.names = supervisor().watch(mpi, timeout_s)
        with self.group.blocking():
            local = split_by_host(mpi)
            self.local_ranks = local.allgather(self.rank)
            local.Free()
            self.host = host.connect_host_backend(
                mpi, self.group.wait, shared_memory=self.shared_memory
            )
        self.shared_memory = not isinstance(self.host, plain.MpiBackend)
        if isinstance(self.host, shm.ShmBackend):
            self.streaming, self.window_bytes = self.host, segment.SLOT_BYTES

    def attach_gpu(self, gpu: Gpu, *, nccl: bool) -> None:
        """Collective."""
        self.gpu = gpu
        if nccl:
            self.nccl = NcclBackend(gpu, self.rank, self.size, self.group, self.broadcast_object)

    def begin(self, collective: str, note: int = 0) -> list[int]:
        """Check that every rank is about to do the same thing, and return each rank's `note`."""
        group, encoded = self.group, collective.encode(errors="replace")
        group.collective = collective
        group.sequence += 1
        self.journal.record(group.sequence, collective, encoded)

        pipeline, digest = self.pipeline, zlib.crc32(encoded)
        started = pipeline.started if pipeline else 0
        digests, starts, notes = zip(*self.host.exchange((digest, started, note)), strict=True)
        if digests.count(digest) != self.size:
            raise self.mismatch(
                f"collective {group.sequence}",
                self._allgather_unchecked(collective),
                "Every rank must run the same collectives in the same order.",
            )
        # NCCL needs one order of calls on all ranks, however their backward passes differ.
        if pipeline and max(starts) > started:
            pipeline.catch_up(max(starts))
        return list(notes)

    def mismatch(self, subject: str, texts: list[str], fix: str) -> MismatchError:
        sides = report.sides(dict(zip(self.names, texts, strict=True)))
        return MismatchError(f"the ranks disagree on {subject}:\n{sides}\n{fix}")

    def together(self, label: str, action: Callable[[], Result]) -> Result:
        """Run `action` on every rank. If it meets bad input or a trap on any, raise on all."""
        problem: tuple[Any, str] | None = None
        try:
            result = action()
        except (InputError, JobError) as error:
            if type(error) not in (InputError, JobError):
                raise
            problem = (type(error), str(error))
        problems = self.allgather_object(problem, label)
        for name, found in zip(self.names, problems, strict=True):
            if found is not None:
                kind, text = found
                raise on_every_rank(kind(text if len(set(problems)) == 1 else f"{name}: {text}"))
        return result

    def on_rank_0(self, label: str, action: Callable[[], Result]) -> Result | None:
        return self.together(label, action if self.rank == 0 else lambda: None)

    def broadcast_object(self, value: Any, root: int = 0, label: str = "broadcast_object") -> Any:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if self.rank == root else b""
        length = self.begin(f"{label} from rank {root}", len(data))[root]
        payload = np.frombuffer(data, BYTE) if self.rank == root else np.empty(length, BYTE)
        self.host.broadcast(buffer_of(payload), root)
        return value if self.rank == root else pickle.loads(payload.data)

    def allgather_object(self, value: Any, label: str = "allgather_object") -> list[Any]:
        return self._allgather_pickled(value, lambda length: self.begin(label, length))

    def _allgather_unchecked(self, value: Any) -> list[Any]:
        return self._allgather_pickled(
            value, lambda length: [row[2] for row in self.host.exchange((0, 0, length))]
        )

    def _allgather_pickled(self, value: Any, lengths: Callable[[int], list[int]]) -> list[Any]:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        longest = max(lengths(len(data)))
        mine, rows = np.zeros(longest, BYTE), np.empty((self.size, longest), BYTE)
        mine[: len(data)] = np.frombuffer(data, BYTE)
        self.host.allgather(buffer_of(mine), buffer_of(rows))
        return [pickle.loads(row.data) for row in rows]

    def gpu_at(self, index: int) -> Gpu:
        if self.gpu is None or self.gpu.index != index:
            device = "cpu" if self.gpu is None else f"cuda:{self.gpu.index}"
            raise ValueError(
                f"the array is on cuda:{index}, but this rank's device is {device}; "
                "move the model and the data to comm.device"
            )
        return self.gpu

    def scope(self, gpu: int | None, array: Any) -> AbstractContextManager[None]:
        return _NO_SCOPE if gpu is None else self.gpu_at(gpu).scope(array)

    def backend_for(self, gpu: int | None) -> Backend:
        if gpu is None:
            return self.host
        return self.nccl or StagedBackend(self.gpu_at(gpu), self.host)

    def lane_for(self, gpu: int | None) -> Lane:
        """Collective the first time."""
        on_gpu = gpu is not None
        if on_gpu not in self._lanes:
            if gpu is not None and self.nccl is not None:
                self._lanes[on_gpu] = StreamLane(self.gpu_at(gpu), self.nccl)
            elif gpu is None and self.mpi is not None and (lane := self._thread_lane(self.mpi)):
                self._lanes[on_gpu] = lane
            else:
                self._lanes[on_gpu] = DirectLane(self.backend_for(gpu))
        return self._lanes[on_gpu]

    def _thread_lane(self, mpi: "MPI.Intracomm") -> Lane | None:
        from mpi4py import MPI

        from dpar.comm.backends.host import connect_host_backend
        from dpar.comm.watch.supervisor import supervisor

        def connect(wait: Wait) -> Backend:
            return connect_host_backend(mpi.Dup(), wait, shared_memory=self.shared_memory)

        if min(self.begin("background set-up", MPI.Query_thread())) < MPI.THREAD_MULTIPLE:
            return None
        with self.group.blocking():
            lanes = [ThreadLane(connect, self.group) for _ in range(1 if self.streaming else 2)]
        supervisor().before_finalize += [lane.close for lane in lanes]
        return AlternatingLane(lanes)
