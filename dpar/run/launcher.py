"""Starts a job, and starts it again after a failure that may pass."""

import json
import os
import secrets
import select
import signal
import socket
import sys
import time
from argparse import Namespace
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from urllib.parse import quote

from dpar import JobError
from dpar.monitor.channel import listen
from dpar.monitor.server import ControlServer
from dpar.monitor.status import Verdict
from dpar.run import fork_server, slurm, stub
from dpar.run.attempt import Attempt
from dpar.run.hosts import Hosts
from dpar.run.mpiexec import MpiLauncher, mpiexec
from dpar.run.stopping import STACK_SIGNALS, STOP_SIGNALS
from dpar.util.processes import raise_file_limit
from dpar.util.text import say

_BAD_INPUT = 2
_START_UP_S = 60


def launch(options: Namespace, words: Sequence[str], step: slurm.JobStep | None) -> int:
    """Run the job that the command line `words` describes, and return its exit code."""
    with closing(_Launcher(options, words, step)) as launcher:
        try:
            return launcher.run()
        except JobError as error:
            say(str(error))
            return 1


class _Launcher:
    def __init__(
        self, options: Namespace, words: Sequence[str], step: slurm.JobStep | None
    ) -> None:
        self._options, self._step = options, step
        server_name = step.name if step else secrets.token_hex(16)
        place = "slurm" if step else "remote" if options.hosts else "here"
        if place == "here":
            fork_server.start(server_name, options)
        # mpiexec would take a ":" among the script's arguments, and some flags, for its own.
        words = [server_name, place, *(words if place == "remote" else [])]
        hidden = [f"={quote(os.fsencode(word), safe='/=,')}" for word in words]
        self._program = [sys.executable, "-m", "dpar.run.stub", *hidden]
        if (options.ranks or 0) > 100:  # For mpiexec.
            raise_file_limit()
        self._hosts = Hosts(options)
        names = {host.name for host in options.all_hosts} - {"localhost", socket.gethostname()}
        is_one_host = len(set(step.nodes)) == 1 if step else not names
        listener, self._invitation = listen(options.host_timeout, is_one_host=is_one_host)
        self._server = ControlServer()
        self._server.listen(listener, self._invitation)
        self._signals: deque[int] = deque()  # That no attempt has taken yet.
        self._stop_signals: set[int] = set()  # After any of these, the job is not started again.
        for number in (*STOP_SIGNALS, signal.SIGHUP, signal.SIGUSR1, *STACK_SIGNALS):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)

    def run(self) -> int:
        options, restarts, last = self._options, 0, (Verdict(0), 0.0)
        while True:
            if options.hosts and (options.min_ranks or self._server.attempt):
                self._hosts.wait(lambda: bool(self._stop_signals))
            if self._stop_signals:
                return os.EX_TEMPFAIL  # Nothing is running, so nothing is unsaved.
            began, attempt = time.monotonic(), self._start()
            verdict = attempt.run(self._hosts.can_grow)
            is_paused = attempt.is_paused and verdict.code in (0, os.EX_TEMPFAIL)
            # A script that ran on after SIGUSR1 took it for no stop. Slurm's is the time limit.
            if attempt.has_crashed and not (self._step or signal.SIGUSR1 in self._signals):
                self._stop_signals.discard(signal.SIGUSR1)
            if verdict.code and not self._stop_signals and _output_is_closed():
                say("the job has ended, because the reader of its output has closed the pipe.")
                return 128 + signal.SIGPIPE
            if not is_paused and (verdict.code in (0, _BAD_INPUT) or not options.max_restarts):
                return verdict.code
            if self._stop_signals:
                # If the first start was too slow for a scheduler's warning, the next would be too.
                is_too_slow = verdict.code == 128 + signal.SIGUSR1 and not restarts
                can_resume = (attempt.has_crashed or is_paused) and not is_too_slow
                return os.EX_TEMPFAIL if can_resume else verdict.code
            if is_paused:
                continue
            before, last = last, (verdict, time.monotonic() - began)
            if _repeats(verdict, before[0], max(last[1], before[1])):
                where = f"in step {verdict.step}" if verdict.step else "soon after its start"
                say(f"the job failed in the same way twice, {where}, so it is not restarted.")
                return verdict.code
            if restarts == options.max_restarts:
                say(f"the job has failed, and has had all its --max-restarts of {restarts}.")
                return verdict.code
            restarts += 1
            say(f"starting the job again: restart {restarts} of {options.max_restarts}.")

    def close(self) -> None:
        self._hosts.stop_probing()
        if self._step:
            self._step.dismiss()

    def _start(self) -> Attempt:
        invitation = self._invitation._replace(attempt=self._server.attempt)
        variables = {**os.environ, stub.VARIABLE: json.dumps(invitation)}
        if self._step:
            mpi_launcher = MpiLauncher([*self._step.command(), *self._program], variables)
        else:
            mpi_launcher = mpiexec(*self._hosts.take(), self._program, variables)
        return Attempt(self._server, self._signals, mpi_launcher, self._options)

    def _on_signal(self, number: int, frame: object) -> None:
        self._signals.append(signal.SIGTERM if number == signal.SIGHUP else number)
        if number not in STACK_SIGNALS:
            self._stop_signals.add(number)


def _repeats(now: Verdict, before: Verdict, longest_s: float) -> bool:
    """For a script that counts no steps, only a failure in its start-up is known to repeat."""
    if not now.cause or (now.cause, now.step) != (before.cause, before.step):
        return False
    was_killed = now.code > 128
    return now.step > 0 or (longest_s < _START_UP_S and not was_killed)


def _output_is_closed() -> bool:
    """Every attempt fails at its first write to such a pipe, so no restart can help."""
    poller = select.poll()
    for descriptor in (1, 2):
        poller.register(descriptor, select.POLLERR)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))
