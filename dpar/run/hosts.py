"""Finds out which of a job's hosts answer, by having mpiexec start something on each."""

import time
from argparse import Namespace
from collections.abc import Callable

from dpar import JobError
from dpar.run.arguments import Host, fill
from dpar.run.mpiexec import MpiLauncher, mpiexec
from dpar.util.text import listing, say

_BETWEEN_PROBES_S = 2


class Hosts:
    """Those of --hosts. Until `wait` has been called, all are taken to answer."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._silent: dict[str, float] = {}  # With when to try each again: 0 until its first try.
        self._probes: dict[str, tuple[MpiLauncher, float]] = {}  # With when each began.
        self._taken = options.ranks

    def take(self) -> tuple[int, list[Host]]:
        """The number of ranks for the next attempt, and their hosts."""
        self._taken = self._ranks
        return self._taken, self._placement

    def can_grow(self) -> bool:
        """Whether more hosts answer than the running attempt has. Call it often."""
        if self._taken == self._options.ranks:
            return False
        self._probe()
        if self._ranks > self._taken:
            say(f"the job will save, and grow to {self._ranks} ranks.")
        return self._ranks > self._taken

    def wait(self, is_stopped: Callable[[], bool]) -> None:
        """Until enough hosts answer, or raise JobError. Any may have gone since it last did."""
        options, has_warned = self._options, False
        least = options.min_ranks or options.ranks
        deadline = time.monotonic() + max(options.start_timeout, options.host_timeout)
        self.stop_probing()
        self._silent = dict.fromkeys((host.name for host in options.all_hosts), 0.0)
        while self._ranks < options.ranks and time.monotonic() < deadline and not is_stopped():
            time.sleep(0.02)
            self._probe()
            if all(self._silent.values()) and self._ranks >= least:
                break
            if all(self._silent.values()) and not has_warned:
                has_warned = True
                say(f"waiting up to {options.start_timeout:g} s for {listing([*self._silent])}.")
        self.stop_probing()
        silent = listing([*self._silent])
        if self._ranks < least and not is_stopped():
            raise JobError(
                f"no answer from {silent}, which leaves {self._ranks} of the {least} ranks that "
                "the job needs. Check the hosts, or set a lower --min-ranks."
            )
        if self._ranks < options.ranks and not is_stopped():
            say(f"going on with {self._ranks} of {options.ranks} ranks, without {silent}.")

    def stop_probing(self) -> None:
        for name in list(self._probes):
            self._end_probe(name)

    @property
    def _placement(self) -> list[Host]:
        answering = [host for host in self._options.all_hosts if host.name not in self._silent]
        return fill(answering, self._options.ranks)

    @property
    def _ranks(self) -> int:
        if not self._options.hosts:
            return self._options.ranks
        return sum(host.slots or 0 for host in self._placement)

    def _probe(self) -> None:
        now = time.monotonic()
        for name, due_at in list(self._silent.items()):
            if name not in self._probes:
                if now >= due_at:
                    self._probes[name] = mpiexec(1, [Host(name, 1)], ["true"], quiet=True), now
                continue
            probe, began = self._probes[name]
            if probe.has_ended() or now - began > self._options.host_timeout:
                self._silent[name] = now + _BETWEEN_PROBES_S
                if probe.has_ended() and probe.code == 0:
                    del self._silent[name]
                self._end_probe(name)

    def _end_probe(self, name: str) -> None:
        probe, _ = self._probes.pop(name)
        probe.note_descendants()
        probe.end(patience_s=0.1)
