"""CUDA graphs. A capture records launches and the order between streams, and runs nothing.

A replay issues the recorded launches again, with the addresses and scalars that they had, on
streams that are ordered as the captured ones were. So it is checked for races like any other work.
"""

import threading
from collections import defaultdict
from typing import NamedTuple

from tests.simulated_gpu import memory, streams, violations

GLOBAL_CAPTURE, THREAD_LOCAL_CAPTURE, RELAXED_CAPTURE = range(3)


class _ThisThread(threading.local):
    capture_mode = GLOBAL_CAPTURE


this_thread = _ThisThread()


class Mark(NamedTuple):
    """An event that was recorded during a capture, after `clock` nodes of each stream."""

    graph: "Graph"
    number: int
    clock: dict

    def make_wait(self, stream):
        self.graph.add_wait(stream, self)


class Graph:
    """Making one begins its capture on `stream`. torch allocates from `pool` meanwhile."""

    capturing = None

    def __init__(self, stream, mode, pool=None):
        if Graph.capturing is not None:
            raise RuntimeError("CUDA error: another capture is under way")
        self.pool, self.spoiled_by, self.is_destroyed = pool or object(), None, False
        self._origin, self._mode, self._thread = stream, mode, threading.current_thread()
        self._nodes = []  # Each is a captured stream, and what to call with its stand-in.
        self._clocks = defaultdict(dict)
        self._tenants = {}  # Of the memory that it uses, but does not own.
        self._forks, self._points = {}, {}
        stream.capture, Graph.capturing = self, self

    def forbids_this_thread(self):
        if RELAXED_CAPTURE in (self._mode, this_thread.capture_mode):
            return False
        everyone = self._mode == this_thread.capture_mode == GLOBAL_CAPTURE
        return everyone or threading.current_thread() is self._thread

    def spoil(self, cause):
        self.spoiled_by = self.spoiled_by or cause

    def add_launch(self, stream, spans, issue):
        """`issue` launches the work on the stream that it is given."""
        self._require_valid()
        for start, end in spans:
            if start < end and memory.is_on_device(start):
                block = memory.block_at(start)
                if block.home.pool is None:
                    self._tenants[block] = block.tenant
        self._nodes.append((stream, issue))
        self._clocks[stream][stream] = len(self._nodes)

    def add_mark(self, stream):
        mark = Mark(self, len(self._nodes), dict(self._clocks[stream]))
        self._nodes.append((stream, lambda on: self._points.update({mark.number: on.point()})))
        return mark

    def add_wait(self, stream, mark):
        """This is how a stream joins the capture, and how its work rejoins the first stream."""
        if self is not Graph.capturing:
            violations.report(f"{stream} waits for an event of a capture that has ended")
        stream.capture, clock = self, self._clocks[stream]
        clock.update({each: max(count, clock.get(each, 0)) for each, count in mark.clock.items()})
        self._nodes.append((stream, lambda on: on.wait_for(self._points[mark.number])))

    def end(self):
        Graph.capturing, joined = None, self._clocks[self._origin]
        for stream, clock in self._clocks.items():
            stream.capture = None
            if clock.get(stream, 0) > joined.get(stream, 0):
                self.spoil(f"{stream}, which never rejoined it")
        self.is_destroyed = bool(self.spoiled_by)
        self._require_valid()

    def replay(self, stream):
        if self.is_destroyed:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        if any(not block.used or block.tenant != each for block, each in self._tenants.items()):
            violations.report("a graph is replayed after memory that it uses was freed")
        self._forks[self._origin] = stream
        with memory.in_a_replay():
            for captured, issue in self._nodes:
                if captured not in self._forks:
                    self._forks[captured] = streams.create(captured.device)
                issue(self._forks[captured])

    def _require_valid(self):
        if self.spoiled_by:
            raise RuntimeError(f"CUDA error: the capture was invalidated by {self.spoiled_by}")
