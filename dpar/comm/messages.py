"""Messages from one rank to another. They go through MPI and host memory on every back end."""

import threading
import time
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from dpar.comm.arrays import Buffer, buffer_of
from dpar.errors import JobError, MismatchError
from dpar.monitor.membership import membership
from dpar.monitor.waiter import MessageWait

if TYPE_CHECKING:
    from mpi4py import MPI

    from dpar.comm.group import Group

# MPI's tags. The user's follow these. Open MPI sends messages of its own while it makes a group.
ALL_TO_ALL_TAG, MEETING_TAG, NEW_GROUP_TAG, FIRST_USER_TAG = range(4)
_BLOCK_BYTES = 1 << 30  # MPI 3 counts in 32 bits, so a longer message is described in blocks.
_NAP_S = 0.001

_abandoned: list["Transfer"] = []


class Transfer:
    """A send or a receive that has begun. Its array may be touched again after `wait()`."""

    def __init__(
        self, group: "Group", array: Any, peer: int | None, tag: int, label: str, *, sends: bool
    ) -> None:
        """`array` is contiguous, and on the host. A `peer` of None receives from any rank."""
        from mpi4py import MPI

        assert group.mpi is not None
        self._group, self._array, self._peer, self._label = group, array, peer, label
        self._sends, self._buffer = sends, buffer_of(array)
        self._on_arrival: Callable[[], None] | None = None
        self._problem: JobError | None = None
        self._lock = threading.Lock()  # MPI forbids two threads to test one request at once.
        self._status = MPI.Status()
        start = group.mpi.Isend if sends else group.mpi.Irecv
        message, datatype = _message(self._buffer)
        self._request = start(message, MPI.ANY_SOURCE if peer is None else peer, tag)
        if datatype is not None:
            datatype.Free()
        self._has_ended = False
        if not self.done():
            _courier().carry(self)

    def on_arrival(self, action: Callable[[], None]) -> None:
        """Have the thread that waits call `action`, whose GPU work then goes to its stream."""
        self._on_arrival = action

    def done(self) -> bool:
        """Whether `wait()` would return at once."""
        with self._lock:
            if not self._has_ended:
                self._has_ended = self._test()
            return self._has_ended

    def wait(self, *, timeout_s: float | None = None) -> int:
        """Wait for the end, and return the other rank. After `timeout_s`, the job is ended."""
        group = self._group
        others = [rank for rank in range(group.size) if rank != group.rank]
        peers = others if self._peer is None else [self._peer]
        limit_s = timeout_s or group.waiter.timeout_s
        group.waiter.wait_for_message(self.done, MessageWait(self._label, peers, limit_s))
        _courier().drop(self)
        if self._problem is not None:
            raise self._problem
        action, self._on_arrival = self._on_arrival, None
        if action is not None:
            action()
        return self._status.source if self._peer is None else self._peer

    def cancel(self) -> None:
        """MPI must not shut down while a receive is posted."""
        with self._lock:
            if not (self._has_ended or self._sends):
                self._request.Cancel()
                self._test()
            self._has_ended = True

    def _test(self) -> bool:
        from mpi4py import MPI

        try:
            if not self._request.Test(self._status):
                return False
            sent: object = self._status.Get_elements(MPI.BYTE)
        except MPI.Exception as error:
            if error.Get_error_class() != MPI.ERR_TRUNCATE:
                self._problem = JobError(f"{self._label} failed: {error}")
                return True
            sent = "more"
        if not self._sends and sent != self._buffer.nbytes:
            self._problem = MismatchError(
                f"{self._label} expects {self._buffer.nbytes} bytes, but rank "
                f"{self._status.source} sent {sent}. Give both sides the same shape and dtype."
            )
        return True


def _message(buffer: Buffer) -> "tuple[list[Any], MPI.Datatype | None]":
    """The message for mpi4py, and the datatype to free once the transfer has begun."""
    from mpi4py import MPI

    memory = MPI.buffer.fromaddress(buffer.address, buffer.nbytes)
    if buffer.nbytes <= _BLOCK_BYTES:
        return [memory, MPI.BYTE], None
    starts = range(0, buffer.nbytes, _BLOCK_BYTES)
    lengths = [min(_BLOCK_BYTES, buffer.nbytes - start) for start in starts]
    datatype = MPI.BYTE.Create_hindexed(lengths, starts).Commit()
    return [memory, 1, datatype], datatype


class _Courier:
    """Keeps transfers alive and moving while the program does something else.

    MPI moves data only inside its own calls, and a wait in shared memory makes none.
    """

    def __init__(self) -> None:
        from mpi4py import MPI

        self._transfers: set[Transfer] = set()
        self._has_work = threading.Event()
        self._round = threading.Lock()
        membership().before_finalize.append(self._stop)
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            threading.Thread(target=self._run, name="dpar-messages", daemon=True).start()

    def carry(self, transfer: Transfer) -> None:
        self._transfers.add(transfer)
        self._has_work.set()

    def drop(self, transfer: Transfer) -> None:
        self._transfers.discard(transfer)

    def _run(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            while self._transfers:
                time.sleep(_NAP_S)
                with self._round:
                    self._each(self._drop_if_done)

    def _stop(self) -> None:
        """A daemon thread that frees a tensor while Python shuts down aborts the process."""
        with self._round:
            self._each(Transfer.cancel)
            _abandoned.extend(self._transfers)  # MPI may still read a send's memory.
            self._transfers.clear()

    def _drop_if_done(self, transfer: Transfer) -> None:
        # One test moves only one stage of a transfer along.
        if any(transfer.done() for _ in range(8)):
            self.drop(transfer)

    def _each(self, action: Callable[[Transfer], None]) -> None:
        for transfer in list(self._transfers):
            action(transfer)


_courier = cache(_Courier)
