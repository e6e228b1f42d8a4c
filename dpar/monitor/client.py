"""A rank's side of the monitor: one thread, which answers polls and obeys orders.

It must work while the file server is dead, so it imports nothing once it runs.
"""

import faulthandler
import math
import os
import signal
import socket
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from dpar.monitor.connection import MonitorConnection, trigger
from dpar.monitor.record import StatusRecord
from dpar.monitor.status import PendingWait, Status
from dpar.monitor.waiter import Waiter
from dpar.util import stacks
from dpar.util.text import say_without_blocking

_STACKS_SIGNAL = signal.SIGRTMAX - 2
_VERDICT_S = 30

on_order: dict[str, Callable[..., None]] = {}  # What dpar.run adds, by the order's word.
_client: "MonitorClient | None" = None


@dataclass(eq=False)
class _Watched:
    """An open communicator."""

    status_record: StatusRecord
    timeout_s: float
    progress_timeout_s: float | None


class MonitorClient:
    """There is one for each process: `monitor_client()`."""

    def __init__(self, connection: MonitorConnection) -> None:
        self.connection, self.tell = connection, connection.channel.send
        self.status_record = StatusRecord(f"a rank on {socket.gethostname()}", connection.record)
        self.waiters: dict[str, Waiter] = {}
        self._base_status = Status(self.status_record.name)  # What only `update` changes.
        # Weak, since a communicator of one rank is often dropped without being closed.
        self._watched: weakref.WeakValueDictionary[object, _Watched] = weakref.WeakValueDictionary()
        self._failure = ""
        self._collectives_at_poll = 0
        thread = threading.Thread(target=self._serve, name="dpar-monitor", daemon=True)
        thread.start()
        # This handler needs no GIL, but the thread that runs it must not be the blocked one.
        faulthandler.register(_STACKS_SIGNAL, file=2)
        triggers = [trigger(_STACKS_SIGNAL, thread.native_id), trigger(signal.SIGKILL)]
        self.tell("process", os.getpid(), descriptors=triggers)
        self.update()

    def update(self, **changes: Any) -> None:
        """Tell of a change now, since the rank may block with the GIL before the next poll."""
        self._base_status = self._base_status._replace(**changes)
        self.tell("status", self._status([]))

    @contextmanager
    def starting(self, timeout_s: float) -> Iterator[None]:
        """End the job if the block takes longer than `timeout_s`."""
        self.update(start_timeout_s=timeout_s)
        try:
            yield
        finally:
            self.update(start_timeout_s=math.inf)

    def watch_progress(
        self, status_record: StatusRecord, timeout_s: float, progress_timeout_s: float | None
    ) -> Callable[[], None]:
        """Watch a communicator until the result is called or dropped."""
        key, before = object(), self._limits()
        watched = self._watched[key] = _Watched(status_record, timeout_s, progress_timeout_s)
        if self._limits() != before:
            self.update()
        return partial(self._unwatch, key, watched)

    def stop_watching(self) -> None:
        """The job is over, although the process may run on."""
        self.waiters.clear()
        self._watched.clear()

    def fail(self, text: str, code: int, cause: str) -> NoReturn:
        """End the job. However many ranks call this, one of them prints its `text`."""
        self._report_failure(text, code, cause)
        threading.Event().wait(_VERDICT_S)
        say_without_blocking(text)  # The coordinator is out of reach.
        self._abort(code)

    def _unwatch(self, key: object, kept_alive: _Watched) -> None:
        before = self._limits()
        self._watched.pop(key, None)
        if self._limits() != before:
            self.update()

    def _newest_first(self) -> list[_Watched]:
        return list(filter(None, (each() for each in self._watched.valuerefs())))[::-1]

    def _limits(self) -> tuple[float, float]:
        """The timeout and the progress timeout."""
        watched = self._newest_first()
        if not watched or hasattr(sys, "ps1"):  # A prompt or a notebook may lie idle.
            return math.inf, math.inf
        limits = (each.progress_timeout_s for each in watched if each.progress_timeout_s)
        return watched[0].timeout_s, next(limits, math.inf)

    def _status(self, waits: list[PendingWait], *, is_still: bool = False) -> Status:
        # With one rank, each communicator counts its own steps.
        alone = self._newest_first() if self._base_status.size == 1 else []
        status_record = alone[0].status_record if alone else self.status_record
        timeout_s, limit_s = self._limits()
        stack, is_in_a_debugger = stacks.look_at_threads()
        waiters = list(self.waiters.values())
        return self._base_status._replace(
            name=self.status_record.name,
            step=status_record.step,
            where=status_record.where(),
            recent=tuple(status_record.recent),
            stack=stack,
            is_in_a_debugger=is_in_a_debugger,
            calls={each.key: each.calls(with_unchecked=is_still) for each in waiters},
            waits=waits,
            timeout_s=min(timeout_s, self._base_status.timeout_s),
            progress_timeout_s=limit_s,
        )

    def _answer_poll(self) -> None:
        waits: list[PendingWait] = []
        for waiter in list(self.waiters.values()):
            try:
                waits += waiter.pending()
            except RuntimeError as error:
                name, where = self.status_record.name, self.status_record.where()
                self._report_failure(f"{name} had a GPU or NCCL error {where}: {error}", 1, "GPU")
        is_still = self._collectives_at_poll == self.status_record.collectives
        self._collectives_at_poll = self.status_record.collectives
        self.tell("status", self._status(waits, is_still=is_still))

    def _report_failure(self, text: str, code: int, cause: str) -> None:
        self._failure = self._failure or text
        self.tell("failed", code, cause, self.status_record.step)

    def _serve(self) -> None:
        is_wrapped, code = self.connection.invitation is not None, None
        while True:
            word, *arguments = message = self.connection.channel.next()
            match message:
                case ["poll"]:
                    self._answer_poll()
                case ["end", code, is_reporting]:
                    if is_reporting and self._failure:
                        say_without_blocking(self._failure)
                    if is_wrapped:
                        os._exit(code)
                case ["abort", code]:
                    self._abort(code)
                case ["closed" | "lost"]:
                    if code is None and self.connection.record.is_finished and not is_wrapped:
                        return  # Nobody waits for this process.
                    if code is None:
                        say_without_blocking(
                            f"the monitor of {self.status_record.name} was killed."
                        )
                    self._abort(code or 1)
            if word in on_order:
                on_order[word](*arguments)

    def _abort(self, code: int) -> NoReturn:
        mpi = sys.modules["mpi4py.MPI"] if self._base_status.size > 1 else None
        if mpi and not (self.connection.invitation or mpi.Is_finalized()):
            signal.alarm(5)  # MPI_Abort itself can block on a dead link.
            mpi.COMM_WORLD.Abort(code)
        os._exit(code)  # An orderly exit would wait for the blocked threads.


def monitor_client(connect: Callable[[], MonitorConnection] = MonitorConnection) -> MonitorClient:
    """This process's client. The first call makes it, with the connection that `connect` gives."""
    global _client
    _client = _client or MonitorClient(connect())
    return _client


def _disown_in_a_fork() -> None:
    """A loader's worker that kept the socket open would hide its parent's death."""
    global _client
    if _client is not None:
        _client.connection.channel.socket.close()
        _client.tell, _client = lambda *_, **__: None, None


os.register_at_fork(after_in_child=_disown_in_a_fork)
