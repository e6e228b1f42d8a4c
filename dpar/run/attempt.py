"""One run of the ranks, for which the launcher is the coordinator."""

import math
import os
import select
import signal
import socket
import threading
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from dpar.monitor.channel import Channel, Message
from dpar.monitor.coordinator import Coordinator
from dpar.monitor.server import ControlServer
from dpar.monitor.status import Verdict
from dpar.run.mpiexec import MpiLauncher
from dpar.run.stopping import STOP_SIGNALS, Stop

_POLL_S = 0.02
_EXIT_S = 5  # For the monitors to end their ranks.
_CAUSE_S = 0.5  # An exit, even mpiexec's, may be heard of before its cause.


class Attempt:
    """Watches the ranks of `mpi_launcher`, which has just begun. `signals` are the launcher's."""

    def __init__(
        self,
        server: ControlServer,
        signals: deque[int],
        mpi_launcher: MpiLauncher,
        options: Namespace,
    ) -> None:
        self._server, self._order, self._signals = server, server.order, signals
        self._mpi_launcher, self._options = mpi_launcher, options
        self._coordinator = Coordinator(server.order, hold_s=_CAUSE_S)
        self._stop: Stop | None = None
        self.has_begun = False  # MPI is up, so the scripts are running.
        self.is_paused = False

    def run(self, wants_pause: Callable[[], bool]) -> Verdict:
        """Once `wants_pause()`, the ranks are asked to save and stop."""
        coordinator, mpi_launcher, has_asked = self._coordinator, self._mpi_launcher, False

        def is_over() -> bool:
            nonlocal has_asked
            if self.has_begun and not has_asked and (has_asked := wants_pause()):
                self._order("pause")
            if coordinator.verdict or coordinator.all_have_finished:
                return True
            # Slurm may kill the stubs at SIGTERM, and the ranks then still save.
            return self._stop.is_over() if self._stop else mpi_launcher.has_ended()

        self._serve_until(is_over)
        if mpi_launcher.has_ended() and coordinator.ranks:
            self._serve_until(lambda: coordinator.verdict, _CAUSE_S)
        is_orderly = coordinator.all_have_finished and not coordinator.verdict
        verdict = self._verdict()
        mpi_launcher.note_descendants()
        coordinator.end(Verdict(0) if is_orderly else Verdict(1, verdict.text))
        self._server.attempt += 1
        # The next attempt needs the memory, the GPUs and the locks that the ranks hold.
        self._serve_until(lambda: not self._server.monitors, _EXIT_S)
        self._server.monitors.clear()
        # A slow reader may have yet to take the last of the ranks' output.
        self._serve_until(lambda: not is_orderly or self._stop or mpi_launcher.has_ended())
        threading.Thread(
            target=mpi_launcher.end
        ).start()  # The next attempt need not wait for that.
        return verdict

    @property
    def has_crashed(self) -> bool:
        """Whether the ranks have failed, rather than exited or been stopped."""
        verdict = self._coordinator.verdict
        return verdict is not None and bool(verdict.text or verdict.reporting_rank)

    def _verdict(self) -> Verdict:
        coordinator, stop = self._coordinator, self._stop
        if stop and stop.code is not None:
            return Verdict(stop.code)
        if stop and self._options.max_restarts and not self.has_begun:
            return Verdict(os.EX_TEMPFAIL)
        if coordinator.verdict:
            return coordinator.verdict
        if stop and stop.is_over():
            return Verdict(128 + stop.number)
        if coordinator.ranks:
            return Verdict(1, f"{self._mpi_launcher.name} has ended, and with it the ranks.")
        code = max((each.code or 0 for each in coordinator.exits), default=None)
        code = self._mpi_launcher.code if code is None else code
        step = max((each.step for each in coordinator.exits), default=0)
        return Verdict(code, "", f"exit code {code}", step)

    def _serve_until(self, done: Callable[[], object], limit_s: float = math.inf) -> None:
        deadline = time.monotonic() + limit_s
        while not done() and time.monotonic() < deadline:
            for channel, message in self._server.receive(_POLL_S):
                self._hear(channel, message)
            self._coordinator.tick()
            self.has_begun |= any(each.status.size for each in self._coordinator.ranks.values())
            for _ in range(len(self._signals)):
                self._on_signal(self._signals.popleft())

    def _hear(self, channel: Channel | None, message: Message) -> None:
        match channel, message:
            case None, ["paused", _]:
                self.is_paused = True
            case None, ["stopping", key, answer] if self._stop:
                self._stop.hear(key, answer)
            case None, _:
                self._coordinator.hear(message)
            case Channel(socket=connection), ["input", *_]:
                threading.Thread(target=_copy_input, args=[connection.dup()], daemon=True).start()
            case Channel(socket=connection), ["closed" | "lost"]:
                connection.close()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGUSR1 and (self._coordinator.verdict or not self.has_begun):
            self._signals.append(number)  # No script would hear it now.
        elif number not in STOP_SIGNALS:
            self._order("signal", number)
        elif self._stop is None:
            ranks = self._coordinator.ranks if self.has_begun else {}
            self._stop = Stop(number, ranks.keys(), self._options.grace, self._order)
        elif number == signal.SIGINT:  # Schedulers may send SIGTERM twice.
            self._stop.give_up()


def _copy_input(connection: socket.socket) -> None:
    # In the background of a shell, reading the terminal then fails, and does not stop this process.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
    with connection, suppress(OSError):
        # Once the rank has gone, the rest is the next attempt's.
        poller = select.poll()
        for source in (0, connection):
            poller.register(source, select.POLLIN)
        while connection.fileno() not in dict(poller.poll()) and (data := _read_input()):
            connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)


def _read_input() -> bytes:
    while True:
        try:
            return os.read(0, 1 << 16)
        except OSError:
            if not os.isatty(0):
                raise
            time.sleep(0.5)
