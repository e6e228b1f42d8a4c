"""The monitor: a small process beside a host's ranks, which acts when they cannot.

It sees a death as a closed socket and a stall as a status record that stands still, and ends the
ranks when the coordinator says so. It is the coordinator itself until it is linked to another. It
uses only the standard library, and lives outside the process groups that launchers kill.
"""

import math
import os
import secrets
import shutil
import signal
import socket
import time
from contextlib import suppress

from dpar.monitor.activity import ActivityMeter
from dpar.monitor.channel import Channel, Invitation, Message
from dpar.monitor.coordinator import Coordinator
from dpar.monitor.record import SharedRecord
from dpar.monitor.server import ControlServer
from dpar.monitor.status import Activity, Exit
from dpar.util.launch_detection import FORWARD_S, JOB_SIGNALS, abort_hydra
from dpar.util.processes import raise_file_limit, stat_of
from dpar.util.text import say_without_blocking

_EXIT_S = 2


class _LocalRank:
    """One of this host's ranks."""

    def __init__(self, record: SharedRecord) -> None:
        self.key, self.record = secrets.token_hex(8), record
        self.meter: ActivityMeter | None = None
        # Writing to these signals the rank. Unlike a process id, they cannot come to mean another.
        self.show_stacks = self.kill = -1
        self.missed_polls = 0
        self._progress = record.progress()

    def activity(self) -> Activity:
        before, self._progress = self._progress, self.record.progress()
        if self.meter is None or self._progress != before:
            return Activity.ADVANCING
        return self.meter.read(can_run_python=not self.missed_polls)

    def exit(self, neighbours: int) -> Exit:
        is_finished, status = self.record.is_finished, self.record.wait_status()
        _, step, collective = self.record.progress()
        if status < 0 and not is_finished and self.meter and (stat := stat_of(self.meter.pid)):
            status = stat.wait_status or -1  # It is there until the launcher has taken it.
        code = None if status < 0 else os.waitstatus_to_exitcode(status)
        is_orderly, free_mib = is_finished and (code or 0) >= 0, None
        with suppress(OSError):
            free_mib = shutil.disk_usage("/dev/shm").free >> 20
        return Exit(socket.gethostname(), is_orderly, code, step, collective, free_mib, neighbours)


class Monitor:
    """Serves the ranks that connect to `listener`."""

    def __init__(self, listener: socket.socket) -> None:
        self._server = ControlServer()
        self._server.listen(listener)
        self._key = secrets.token_hex(8)
        self._coordinator = Coordinator(self._obey)
        self._ranks: dict[Channel, _LocalRank] = {}
        self._gone: list[Channel] = []  # A rank's wrapper waits for as long as its own is open.
        self._upstream: Channel | None = None
        self._leader = math.inf  # The lowest rank that has asked other hosts to report here.
        self._hydra: int | None = None
        self._is_supervised = False  # By dpar.run, which ends even a job that has gone well.
        self._ending: Message | None = None

    def run(self) -> None:
        """Until the job has ended."""
        first_rank_by = time.monotonic() + _EXIT_S
        while self._ending is None and (
            self._ranks
            or self._server.monitors
            or self._is_supervised
            or (not self._gone and time.monotonic() < first_rank_by)
        ):
            self._serve()
            if self._upstream is None:
                self._coordinator.tick()
        if self._ending is not None:
            self._end_ranks(*self._ending)
        if self._upstream is not None:
            self._upstream.send("done")

    def _serve(self) -> None:
        for channel, message in self._server.receive(0.05):
            if channel is None and message[0] in ("closed", "lost"):
                self._report_loss(*message)
            elif channel is None:
                self._report(*message)
            elif channel in self._ranks:
                self._hear_rank(channel, message)
            elif message[0] == "join":
                self._join(channel, message[1] and Invitation(*message[1]))
            elif channel is self._upstream and message[0] in ("closed", "lost"):
                self._upstream = None
                self._report_loss(message[0], "the coordinator's host")
            elif channel is self._upstream:
                self._obey(*message)

    def _join(self, channel: Channel, invitation: Invitation | None) -> None:
        self._ranks[channel] = _LocalRank(SharedRecord(channel.descriptors.pop(0)))
        if channel.descriptors:
            self._hydra = channel.descriptors.pop()
        if invitation is not None and not self._is_supervised:
            self._link(invitation)
            self._is_supervised = self._upstream is not None
        channel.send("welcome", invitation.run if invitation else self._key)

    def _hear_rank(self, channel: Channel, message: Message) -> None:
        rank = self._ranks[channel]
        match message:
            case ["process", pid]:
                rank.meter, rank.kill = ActivityMeter(pid), channel.descriptors.pop()
                rank.show_stacks = channel.descriptors.pop()
            case ["lead", leader, invitation]:
                self._leader = min(self._leader, leader)
                listener = socket.socket(fileno=channel.descriptors.pop())
                self._server.listen(listener, Invitation(*invitation))
            case ["follow", leader, invitation]:
                if self._upstream is None and leader < self._leader:  # So that there is no cycle.
                    self._link(Invitation(*invitation))
            case ["closed" | "lost"]:
                self._gone.append(channel)
                self._report("exit", rank.key, rank.exit(len(self._ranks)))
                del self._ranks[channel]
            case [word, *arguments]:
                rank.missed_polls = 0
                self._report(word, rank.key, *arguments)

    def _link(self, invitation: Invitation) -> None:
        try:
            self._upstream = invitation.connect("monitor")
        except OSError as error:
            self._leader = -1  # So that the host's other ranks do not make it try again.
            text = invitation.failure(error, "It will report its ranks by itself.")
            say_without_blocking(f"warning: {text}")
        else:
            self._server.add(self._upstream)

    def _report_loss(self, how: str, host: str) -> None:
        # Once the ranks have parted, Slurm may clear a node away while one here still exports.
        if self._is_supervised or not all(each.record.is_finished for each in self._ranks.values()):
            self._report(how, host)

    def _report(self, *message: object) -> None:
        if self._upstream is None:
            self._coordinator.hear(list(message))
        else:
            self._upstream.send(*message)

    def _obey(self, word: str, *arguments: object) -> None:
        self._server.order(word, *arguments)
        if word == "end":
            self._ending = self._ending or list(arguments)
            return
        if word == "poll":
            self._report("activity", {rank.key: rank.activity() for rank in self._ranks.values()})
        for channel, rank in self._ranks.items():
            if word != "poll" or not rank.missed_polls:  # Or a stuck rank's socket would fill up.
                channel.send(word, *arguments)
            rank.missed_polls += word == "poll"

    def _end_ranks(self, code: int, reporting_rank: str | None) -> None:
        for channel, rank in self._ranks.items():
            channel.send("end", code, rank.key == reporting_rank)
            if rank.key == reporting_rank and rank.missed_polls > 1:
                _send_signal(rank.show_stacks)
        if reporting_rank is not None or not self._is_supervised:
            time.sleep(FORWARD_S)
        # Only an abort gives the launcher the code. One for each host is enough.
        if code and self._hydra is not None:
            abort_hydra(self._hydra, code)
        elif self._ranks:
            min(self._ranks, key=lambda each: self._ranks[each].missed_polls).send("abort", code)
        for _ in ("asked", "killed"):
            deadline = time.monotonic() + _EXIT_S
            while self._ranks and time.monotonic() < deadline:
                self._serve()
            for rank in self._ranks.values():
                _send_signal(rank.kill)


def _send_signal(trigger: int) -> None:
    with suppress(OSError):
        os.write(trigger, b"!")


def main(listener: str) -> None:
    """`listener` is the descriptor of the socket to serve."""
    # Slurm sends these to every process of a job, whose ranks then save.
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise_file_limit()
    if not os.fork():  # A rank's `os.wait()` must not wait for it.
        Monitor(socket.socket(fileno=int(listener))).run()
    os._exit(0)
