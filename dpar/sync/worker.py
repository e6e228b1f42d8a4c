"""Threads that run collectives on host buffers while the caller goes on computing."""

import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from dpar.comm.backends.base import Backend
from dpar.comm.group import Group
from dpar.monitor.membership import membership
from dpar.monitor.waiter import Wait, Waiter
from dpar.util.outcome import Outcome

Transfer = Callable[[Backend], None]

# The thread shares its core with backward, and only has to keep the socket buffers filled.
_NAP_S = 0.001


class Worker:
    """A thread with a back end of its own, which `connect` makes from the thread's way to wait.

    Unlike a thread pool's, it is a daemon and gives up when closed, so it cannot keep a job alive.
    """

    def __init__(self, connect: Callable[[Wait], Backend], waiter: Waiter) -> None:
        self._backend, self._waiter = connect(self._poll), waiter
        self._queue: queue.SimpleQueue[tuple[Transfer, Outcome[None]] | None]
        self._queue = queue.SimpleQueue()
        self._latest: Outcome[None] | None = None
        self._is_awaited = self._has_given_up = False
        self._thread = threading.Thread(target=self._run, name="dpar-exchange", daemon=True)
        self._thread.start()

    def submit(self, transfer: Transfer) -> Callable[[], None]:
        """Queue a call of `transfer` with the back end, and return what waits for it."""
        self._latest = Outcome()
        self._queue.put((transfer, self._latest))
        return partial(self._wait_for, self._latest)

    def drain(self) -> None:
        if self._latest is not None:
            self._wait_for(self._latest)

    def close(self) -> None:
        """Finish what is in flight, since MPI must not be freed under it."""
        self._is_awaited = True
        self._queue.put(None)
        self._thread.join(self._waiter.timeout_s)
        self._has_given_up = True
        self._thread.join()

    def _wait_for(self, outcome: Outcome[None]) -> None:
        self._is_awaited = True
        with self._waiter.blocking():
            outcome.result()
        self._is_awaited = False

    def _run(self) -> None:
        error = None  # After one, the ranks' calls no longer match, so all later ones fail too.
        while task := self._queue.get():
            transfer, outcome = task
            try:
                if error is None:
                    transfer(self._backend)
            except Exception as failure:
                error = failure
            del task, transfer  # Or its bucket would live until the next one comes.
            outcome.set(error=error)

    def _poll(self, ready: Callable[[], object]) -> None:
        # One poll moves only one stage of an MPI transfer along.
        while not any(ready() for _ in range(8)):
            if self._has_given_up:
                raise TimeoutError("the other ranks never joined a background allreduce")
            time.sleep(_NAP_S / 10 if self._is_awaited else _NAP_S)


def start_workers(group: Group) -> list[Worker]:
    """Workers that end with `group`, or none if it has one rank or MPI allows no threads.

    Collective. Between hosts there are two, so that one fills the link while the other is between
    messages.
    """
    if (mpi := group.mpi) is None:
        return []
    from mpi4py import MPI

    from dpar.comm.backends.host import connect_host_backend

    if group.check("background set-up", MPI.Query_thread()).low < MPI.THREAD_MULTIPLE:
        return []

    def connect(wait: Wait) -> Backend:
        own = mpi.Dup()
        group.on_close(own.Free)
        return connect_host_backend(
            own, wait, group.on_close, shared_memory=group.uses_shared_memory
        )

    with group.waiter.blocking():
        workers = [Worker(connect, group.waiter) for _ in range(1 if group.shm else 2)]
    for worker in workers:
        membership().before_finalize.append(worker.close)
        group.on_close(partial(membership().before_finalize.remove, worker.close))
        group.on_close(worker.close)
    return workers
