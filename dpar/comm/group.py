"""The ranks of one communicator: their back ends, and the check that opens every collective."""

import pickle
import socket
import threading
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np

from dpar.comm import threads
from dpar.comm.arrays import BYTE, Buffer, buffer_of
from dpar.comm.backends.alone import AloneBackend
from dpar.comm.backends.base import HEADER, Backend, HostBackend
from dpar.comm.backends.mirror import MirrorBackend
from dpar.comm.backends.nccl import NcclBackend
from dpar.comm.backends.staged import StagedBackend
from dpar.comm.claims import MOST_CLAIMS, Claim, Claims, digest_of, in_conflict, require_two_values
from dpar.comm.gpu import Gpu
from dpar.comm.schedule import Schedule
from dpar.errors import InputError, JobError, MismatchError, RetryableError
from dpar.monitor.client import monitor_client
from dpar.monitor.membership import membership
from dpar.monitor.record import StatusRecord
from dpar.monitor.report import SAME_ORDER
from dpar.monitor.waiter import Waiter
from dpar.util.text import sides

if TYPE_CHECKING:
    from mpi4py import MPI

    from dpar.comm.backends.shm import ShmBackend

Result = TypeVar("Result")

# One rank is plain PyTorch, bit for bit. Tests and benchmarks on one GPU turn this off.
ONE_RANK_IS_PLAIN = True

NO_SCOPE = nullcontext()


# Below the complement of every checksum, so a rank that sends it has no say in the minimum.
_NO_SAY = -(1 << 32) - 1


class Notes(NamedTuple):
    """The least and the greatest of the numbers that the ranks sent with a check."""

    low: int
    high: int

    @property
    def differ(self) -> bool:
        return self.low != self.high


# A step repeats the same few checks, and a large model has hundreds of them.
_notes = lru_cache(maxsize=1024)(Notes)


@lru_cache(maxsize=4096)
def _encode(collective: str) -> tuple[bytes, int]:
    encoded = collective.encode("utf-8", "replace")
    return encoded, zlib.crc32(encoded)


class EarlyBuckets(Protocol):
    """Buckets that each rank starts on its own, as its gradients become ready."""

    started: int
    is_paused: bool  # Inside no_sync(), so that only another rank's word can start one.

    def count_ready(self) -> int: ...

    def catch_up(self, started: int) -> None: ...


class Group:
    """What the core builds on. Users see it through `Communicator`.

    Nothing outside changes its attributes. State that belongs to a higher layer lives in that
    layer's own class: see `shared`.
    """

    def __init__(
        self, mpi: "MPI.Intracomm | None", timeout_s: float, *, shared_memory: bool
    ) -> None:
        """Collective. The group owns `mpi` from here on; None makes a group of one rank."""
        self.mpi, self.uses_shared_memory = mpi, shared_memory
        self.rank, self.size = (0, 1) if mpi is None else (mpi.rank, mpi.size)
        self.is_plain = self.size == 1 and ONE_RANK_IS_PLAIN
        self.guard = threads.ThreadGuard()
        self.host: HostBackend = AloneBackend()
        self.shm: ShmBackend | None = None  # `host` again, if all the ranks share memory.
        self.gpu: Gpu | None = None
        self.nccl: NcclBackend | None = None
        self.capture: MirrorBackend | None = None  # `host` again, inside `capturing`.
        self.progress_timeout_s: float | None = None
        self.logical_ranks: int | None = None
        self.schedule = Schedule()
        self.end_checks: list[Callable[[], None]] = []  # Collective. They run at close or at exit.
        self._refusal = ""
        self._cleanup = ExitStack()
        self._shared: dict[Any, Any] = {}
        self._early_buckets: EarlyBuckets | None = None
        self._step_key: Hashable = None
        self._claims: dict[int | None, Claims] = {}  # By thread.
        self._few_values: dict[tuple[int, str], int] = {}  # See `count_values`.
        self.detours = 0  # Times that a check has gathered details, over any data sent with it.
        if mpi is None:
            self.hosts, self.local_ranks = [socket.gethostname()], [0]
            self._names = [f"rank 0 on {self.hosts[0]}"]
            self.status_record = StatusRecord(self._names[0], monitor_client().connection.record)
            self.waiter = Waiter("", [0], timeout_s)
        else:
            self._connect(mpi, timeout_s)

    def _connect(self, mpi: "MPI.Intracomm", timeout_s: float) -> None:
        # These import mpi4py, which starts MPI.
        from dpar.comm.backends.host import connect_host_backend, split_by_host
        from dpar.comm.backends.mpi import MpiBackend
        from dpar.comm.backends.shm import ShmBackend

        self.status_record, self.waiter = (
            membership().status_record,
            membership().watch(mpi, timeout_s),
        )
        self.on_close(lambda: monitor_client().waiters.pop(self.waiter.key, None))
        self.on_close(mpi.Free)
        self.waiter.end_checks, self.waiter.unchecked = self.end_checks, self.schedule.unchecked
        with self.waiter.blocking():
            everyone = mpi.allgather((self.status_record.name, socket.gethostname()))
            self._names, self.hosts = map(list, zip(*everyone, strict=True))
            local = split_by_host(mpi)
            self.local_ranks = local.allgather(self.rank)
            local.Free()
            self.host = connect_host_backend(
                mpi, self.waiter.wait, self.on_close, shared_memory=self.uses_shared_memory
            )
        self.uses_shared_memory = not isinstance(self.host, MpiBackend)
        self.shm = self.host if isinstance(self.host, ShmBackend) else None

    def watch_progress(self, limit_s: float | None) -> None:
        """Report a standstill while this group is open. See `progress_timeout` for `limit_s`."""
        self.progress_timeout_s = limit_s
        self.on_close(
            monitor_client().watch_progress(self.status_record, self.waiter.timeout_s, limit_s)
        )

    def set_logical_ranks(self, count: int | None) -> None:
        """See `create_communicator`."""
        self.logical_ranks = count

    @contextmanager
    def refusing(self, reason: str) -> Iterator[None]:
        """A block in which a collective raises JobError, with its name followed by `reason`."""
        self._refusal = reason
        try:
            yield
        finally:
            self._refusal = ""

    def require_allowed(self, collective: str) -> None:
        if self._refusal:
            raise JobError(f"{collective} {self._refusal}")

    @contextmanager
    def capturing(self) -> Iterator[MirrorBackend]:
        """A block for capturing a CUDA graph, in which the hosts never meet. It follows a check."""
        host, sequence = self.host, self.waiter.sequence
        self.host = self.capture = MirrorBackend(self.size)
        try:
            yield self.capture
            self.check("the end of a capture")  # It counts the calls since the last one.
        finally:  # The ranks may have stopped at different calls.
            self.host, self.capture, self.waiter.sequence = host, None, sequence
            self._few_values.clear()
            self.schedule.unchecked.clear()
            self.schedule.forget()
            self.begin_step()

    def attach_gpu(self, gpu: Gpu, *, nccl: bool) -> None:
        """Collective. Without `nccl`, GPU arrays are staged through the host."""
        self.gpu = gpu
        if nccl:
            self.nccl = NcclBackend(gpu, self.rank, self.size, self.waiter, self.broadcast_object)
            self.on_close(self.nccl.close)

    def shared(self, kind: Callable[["Group"], Result]) -> Result:
        """The one `kind(group)` that this group's users share, such as its gradient reducer."""
        if kind not in self._shared:
            self._shared[kind] = kind(self)
        return self._shared[kind]

    def begin_step(self, buckets: EarlyBuckets | None = None, key: Hashable = None) -> None:
        """After a gradient exchange: expect the calls that followed the last one with this `key`.

        NCCL needs one order of calls on all ranks, however their backward passes differ. So before
        each collective, a rank starts those of `buckets` that others have started.
        """
        if buckets is not None:
            self._early_buckets, self._step_key = buckets, key
        self.schedule.restart(self._step_key)

    def on_close(self, release: Callable[[], object]) -> None:
        """Have `close` call `release`, before those that were registered earlier."""
        self._cleanup.callback(release)

    def close(self) -> None:
        """Collective."""
        with self.guard:
            self.begin("close")
            for check in self.end_checks:
                check()
            self._cleanup.close()
            self.guard.is_open = False
        self._shared.clear()
        self.end_checks.clear()
        self.host, self.shm, self.nccl, self._early_buckets = AloneBackend(), None, None, None

    def check(self, collective: str, note: int = 0) -> Notes:
        """Raise on all ranks unless all are about to do what `collective` describes.

        A number can travel with the check at no cost: this returns the range of the ranks' `note`.
        """
        with self.guard:
            return self.begin(collective, note)

    def begin(self, collective: str, note: int = 0) -> Notes:
        """As `check`, for a caller that holds `guard` because it will go on to move data.

        The work is the same at any number of ranks: one maximum over a fixed header, in which the
        complement of a field gives its minimum. Details are gathered only after a mismatch.
        """
        if self._refusal:
            self.require_allowed(collective)
        waiter, (encoded, digest) = self.waiter, _encode(collective)
        caller = self.guard.caller_checksum()
        claims: Sequence[Claim] = ()
        if self._claims and (claims := self._take_claims(caller)):
            digest ^= digest_of(claims)
        few_values, self._few_values = self._few_values, {}
        if few_values and 1 in few_values.values():
            digest ^= zlib.crc32(ascii(few_values).encode())
        digest += len(self.schedule.unchecked) << 32
        waiter.collective = collective
        waiter.sequence += 1
        self.status_record.record(waiter.sequence, collective, encoded)

        early = self._early_buckets
        started = early.started if early else 0
        not_caller = _NO_SAY if caller == threads.AUTOGRAD_THREAD else ~caller
        note = int(note)
        digest, not_digest, caller, not_caller, most_started, high, not_low = self.host.combine(
            (digest, ~digest, caller, not_caller, started, note, ~note)
        )
        try:
            if digest != ~not_digest:
                self._explain_difference(collective, claims, few_values)
            elif few_values and self.size == 1:
                require_two_values([few_values])
            if caller > ~not_caller:
                self._check_threads(collective)
        finally:  # After a mismatch too, or the GPUs of the ranks that are ahead would be stuck.
            if self.schedule.unchecked:
                self.schedule.confirm()
            if early and most_started > early.started:
                early.catch_up(most_started)
        return _notes(~not_low, high)

    def sum_routinely(self, label: str, buffer: Buffer, stream: Any) -> None:
        """Sum GPU memory in place, on a CuPy stream. `label` must decide its size and dtype.

        It is for calls that every step repeats. Under NCCL those are checked only later, with the
        next collective, so the host waits for no other rank. See schedule.py.
        """
        with self.guard:
            schedule, early = self.schedule, self._early_buckets
            call = schedule.latest.expected
            started = early.started if early else 0
            if call is not None and call.label != label:
                call = None
            if call is not None and early and started < call.buckets and not early.is_paused:
                early.catch_up(started := call.buckets)
            if call is not None and started == call.buckets:
                schedule.latest, schedule.is_learning, waiter = call, False, self.waiter
                waiter.sequence += 1
                waiter.collective = schedule.unchecked[waiter.sequence] = label
                self.status_record.record(waiter.sequence, label, _encode(label)[0])
            else:
                ready = self.begin(label, early.count_ready() if early else 0).high
                if self.nccl is not None:
                    schedule.learn(label, *buffer[1:3], max(ready, early.started if early else 0))
            self.sum_on_gpu(buffer, stream)

    def sum_on_gpu(self, buffer: Buffer, stream: Any) -> None:
        """Of floats, in place, on a CuPy stream. The caller has called `begin`."""
        if self.nccl is not None:
            self.nccl.sum(buffer, stream)
        else:
            with stream:
                self.backend_for(buffer.gpu).allreduce(buffer, "sum")

    def count_values(self, label: str, count: int) -> None:
        """This rank has 0 or 1 values for its next call, which all together must not have just 1.

        The next check tells. Where exactly one rank has one, that rank's header differs.
        """
        self._few_values[self.waiter.sequence, label] = count

    def claim(self, subject: Hashable, claim: Claim) -> None:
        """Have this thread's next collective compare `claim`, in place of any on that `subject`.

        Do not use an `id` as the subject: the ranks reuse those of freed objects differently.
        """
        claims = self._claims.setdefault(threading.get_ident(), {})
        if len(claims) < MOST_CLAIMS:
            claims[subject] = claim

    def _take_claims(self, caller: int) -> list[Claim]:
        """On a GPU, a step's only check may run in autograd's thread, which acts for the loop's."""
        is_autograds = caller == threads.AUTOGRAD_THREAD
        thread = threading.main_thread() if is_autograds else threading.current_thread()
        claims = self._claims.pop(thread.ident, {})
        return sorted(claims.values(), key=ascii) if len(claims) < MOST_CLAIMS else []

    def _explain_difference(
        self, collective: str, claims: Sequence[Claim], few_values: dict[tuple[int, str], int]
    ) -> None:
        """Returns if the ranks differ only in ways that need not end the job."""
        mine = collective, len(self.schedule.unchecked), self.status_record.hint, claims, few_values
        calls, unchecked, hints, all_claims, all_values = zip(
            *self._allgather_unchecked(mine), strict=True
        )
        number = self.waiter.sequence - len(self.schedule.unchecked) + min(unchecked)
        if min(unchecked) < max(unchecked):
            skipped = self._join_unchecked_calls(max(unchecked))[min(unchecked)]
            pairs = zip(calls, unchecked, strict=True)
            calls = tuple(call if count == min(unchecked) else skipped for call, count in pairs)
        conflicts = in_conflict(all_claims)
        texts = ["; ".join(str(claim.fact) for claim in each) or "none" for each in conflicts]
        if len(set(calls)) > 1 or min(unchecked) < max(unchecked):
            if conflicts:
                calls = tuple(map("{}, after {}".format, calls, texts))
            fix = [SAME_ORDER]
            fix += filter(None, dict.fromkeys(hints))
            raise self.mismatch(f"collective {number}", calls, "\n".join(fix[:3]))
        require_two_values(all_values)
        if conflicts:
            fixes = dict.fromkeys(claim.fix for each in conflicts for claim in each if claim.fix)
            raise self.mismatch(f"what came before {collective}", texts, "\n".join(fixes))

    def _join_unchecked_calls(self, count: int) -> list[str]:
        """Send zeros in those that only other ranks have queued, so that every GPU comes free."""
        assert self.gpu is not None and self.nccl is not None
        calls = list(self.schedule.since_the_check(count))
        with self.gpu.scope(torch_stream=True):
            for call in calls[len(self.schedule.unchecked) :]:
                if self._early_buckets is not None:
                    self._early_buckets.catch_up(call.buckets)
                zeros, _owner = self.gpu.zeros(call.elements, call.dtype)
                self.nccl.allreduce(zeros, "sum")
                self.waiter.sequence += 1
        self.schedule.forget()
        return [call.label for call in calls]

    def gather_notes(self, note: int) -> list[int]:
        """Every rank's `note`, where their range is not enough. The caller has called `begin`."""
        mine, notes = np.array([note], np.int64), np.empty(self.size, np.int64)
        self.host.allgather(buffer_of(mine), buffer_of(notes))
        return notes.tolist()

    def _check_threads(self, collective: str) -> None:
        everyone = self._allgather_unchecked(self.guard.caller())
        if threads.have_crossed(everyone):
            callers = [caller.name for caller in everyone]
            fix = f"Two threads are using one communicator. {threads.FIX}"
            raise self.mismatch(f"the thread that runs {collective}", callers, fix)

    def mismatch(self, subject: str, texts: Sequence[str], fix: str) -> MismatchError:
        """An error that shows each rank's side, given as `texts` in rank order."""
        shown = sides(dict(zip(self._names, texts, strict=True)))
        return MismatchError(f"the ranks disagree on {subject}:\n{shown}\n{fix}")

    def require_same(self, subject: str, items: list[str], fix: str) -> None:
        """See `Communicator.require_same`."""
        if self.check(f"comparing {subject}", zlib.crc32(repr(items).encode())).differ:
            columns = zip_longest(*self.allgather_object(items), fillvalue="nothing more")
            raise self.mismatch(subject, next(each for each in columns if len(set(each)) > 1), fix)

    def together(self, label: str, action: Callable[[], Result]) -> Result:
        """See `Communicator.together`."""
        problem: tuple[Any, str] | None = None
        try:
            result = action()
        except MismatchError:
            raise
        except (InputError, JobError) as error:
            kinds = (RetryableError, InputError, JobError)
            problem = (next(kind for kind in kinds if isinstance(error, kind)), str(error))
        problems = self.allgather_object(problem, label)
        for name, found in zip(self._names, problems, strict=True):
            if found is not None:
                kind, text = found
                same_everywhere = len(set(problems)) == 1
                raise kind(text if same_everywhere else f"{name}: {text}", on_every_rank=True)
        return result

    def broadcast_object(self, value: Any, root: int = 0) -> Any:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if self.rank == root else b""
        with self.guard:
            length = self.begin(f"broadcast_object from rank {root}", len(data)).high
            payload = np.frombuffer(data, BYTE) if self.rank == root else np.empty(length, BYTE)
            self.host.broadcast(buffer_of(payload), root)
        return value if self.rank == root else pickle.loads(payload.data)

    def allgather_object(self, value: Any, label: str = "allgather_object") -> list[Any]:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        with self.guard:
            return self._allgather_pickles(data, self.begin(label, len(data)).high)

    def _allgather_unchecked(self, value: Any) -> list[Any]:
        self.detours += 1
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        longest, *_ = self.host.combine((len(data),) * (HEADER.size // 8))
        return self._allgather_pickles(data, longest)

    def _allgather_pickles(self, data: bytes, longest: int) -> list[Any]:
        mine, rows = np.zeros(longest, BYTE), np.empty((self.size, longest), BYTE)
        mine[: len(data)] = np.frombuffer(data, BYTE)
        self.host.allgather(buffer_of(mine), buffer_of(rows))
        return [pickle.loads(row.data) for row in rows]

    def gpu_at(self, index: int) -> Gpu:
        """This rank's GPU, which must be number `index`."""
        if self.gpu is None or self.gpu.index != index:
            device = "cpu" if self.gpu is None else f"cuda:{self.gpu.index}"
            raise ValueError(
                f"the array is on cuda:{index}, but this rank's device is {device}; "
                "move the model and the data to comm.device"
            )
        return self.gpu

    def selected(self) -> AbstractContextManager[None]:
        """A block in which this rank's GPU, if it has one, is the current device."""
        return NO_SCOPE if self.gpu is None else self.gpu.selected()

    def scope(self, gpu: int | None, *, torch_stream: bool) -> AbstractContextManager[None]:
        """Where to call kernels and back ends for memory on `gpu`, which is None for the host."""
        return NO_SCOPE if gpu is None else self.gpu_at(gpu).scope(torch_stream=torch_stream)

    def backend_for(self, gpu: int | None) -> Backend:
        """The back end that moves memory on `gpu`, which is None for the host."""
        if gpu is None:
            return self.host
        return self.nccl or StagedBackend(self.gpu_at(gpu), self.host)
