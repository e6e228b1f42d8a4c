"""Streams: what is ordered before what, and when queued work runs.

Order is tracked apart from execution. Each stream has a clock, which holds how far into every other
stream its next launch is sure to come. So a missing wait is found on every run, however the work
happens to be scheduled.
"""

import itertools
import os
import queue
import threading
from collections import deque
from functools import cache, wraps
from typing import NamedTuple

from tests.simulated_gpu import counts, driver


class _Shared:
    # Hostile streams run work only when something needs its result. Others run it at once.
    hostile = os.environ.get("DPAR_SIMULATED_GPU") != "prompt"
    # A kernel's failure. As in CUDA, it is reported late, and the process never recovers.
    crash = None


shared = _Shared()
_mutex = threading.RLock()
lock = threading.Condition(_mutex)
before_each_call = []
after_each_host_wait = []
_streams = {}
_handles = itertools.count(0x1000, 0x10)
_asked_by_this_thread = threading.local()
_news = queue.SimpleQueue()


def locked(function):
    """Marks a way into the simulator."""

    @wraps(function)
    def call(*arguments, **options):
        with _mutex:  # The same as `lock`, without its two Python calls.
            for catch_up in before_each_call:
                catch_up()
            return function(*arguments, **options)

    return call


class Point(NamedTuple):
    """A place in a stream, as an event records it."""

    stream: "Stream"
    position: int
    clock: dict
    mark: object  # During a capture, its place in the graph.

    @property
    def is_known_to_host(self):
        return self.stream.known_to_host >= self.position


class Stream:
    def __init__(self, device, handle, blocking=False):
        self.device, self.handle, self.blocking = device, handle, blocking
        self.capture = None
        self.clock = {}
        # Positions: how many pieces of work were queued, are needed, have run, were waited for.
        self.queued = self.wanted = self.finished = self.known_to_host = 0
        self._work = deque()
        _streams[device, handle] = self

    def __str__(self):
        return f"stream {self.handle:#x}" if self.handle else "the default stream"

    def point(self):
        self.follow_implicit_order()
        mark = self.capture and self.capture.add_mark(self)
        return Point(self, self.queued, dict(self.clock), mark)

    def comes_after(self, other, position):
        return max(self.clock.get(other, 0), other.known_to_host) >= position

    def wait_for(self, point):
        if point.mark is not None:
            point.mark.make_wait(self)
        elif self.capture is not None:
            self.capture.spoil(f"a wait for {point.stream}, which is not being captured")
        elif not self.comes_after(point.stream, point.position):
            for stream, position in point.clock.items():
                self.clock[stream] = max(self.clock.get(stream, 0), position)
            self.push(lambda: point.stream.run_to(point.position))

    def follow_implicit_order(self):
        """The default stream takes turns with those that were not made non-blocking."""
        if self.capture is not None:
            return
        if self.blocking:
            others = [find(self.device, 0)]
        else:
            others = [] if self.handle else [s for s in _blocking if s.device == self.device]
        for other in others:
            self.wait_for(Point(other, other.queued, other.clock, None))

    def push(self, work):
        """`work` returns False for as long as it waits for another stream or rank."""
        self._work.append(work)
        self.clock[self] = self.queued = self.queued + 1
        if not shared.hostile:
            self.want(self.queued)

    def want(self, position):
        self.wanted = max(self.wanted, position)
        return self.run_to(position)

    def run_to(self, position):
        while self.finished < position and shared.crash is None:
            try:
                if self._work[0]() is False:
                    return False
            except Exception as error:
                shared.crash = error
            else:
                self._work.popleft()
                self.finished += 1
        return self.finished >= position


_blocking = []


def create(device, blocking=False):
    stream = Stream(device, next(_handles), blocking)
    if blocking:
        _blocking.append(stream)
    return stream


def find(device, handle):
    """Handle 0 is the device's default stream. Whatever uses a stream needs a context there."""
    driver.has_context[device] = True
    stream = _streams.get((device, handle))
    if stream is None and handle:
        raise RuntimeError(f"CUDA error: invalid resource handle: {handle:#x} on GPU {device}")
    return stream or Stream(device, 0)


def all_on(device):
    return [stream for stream in _streams.values() if stream.device == device]


def raise_if_crashed():
    if shared.crash is not None:
        raise RuntimeError(f"CUDA error: a kernel failed: {shared.crash}") from shared.crash


def run_until(point):
    """For the simulator's own needs. The program learns no order from it."""
    while not point.stream.want(point.position):
        raise_if_crashed()
        lock.wait(0.1)
    raise_if_crashed()


def host_waits_for(*points):
    counts.current.host_synchronisations += 1
    for point in points:
        run_until(point)
        _tell_host(point)


def has_finished(point):
    """A query. Hostile streams say no at first. A program that polls gets a yes in the end."""
    if shared.hostile and not point.is_known_to_host:
        asked = vars(_asked_by_this_thread)
        if asked.get(point.stream, 0) < point.position:
            asked[point.stream] = point.position
            return False
    finished = point.stream.want(point.position)
    # What the monitor happens to see orders nothing for the program.
    if finished and threading.current_thread().name != "dpar-monitor":
        _tell_host(point)
    return finished


def _tell_host(point):
    for stream, position in point.clock.items():
        stream.known_to_host = max(stream.known_to_host, position)
    for action in after_each_host_wait:
        action()


def run_in_background(action):
    """Call `action`, then go on with the work that is wanted. This never waits for the lock."""
    _news.put(action)


@cache
def start_background_thread():
    def serve():
        while action := _news.get():
            with lock:
                action()
                for stream in list(_streams.values()):
                    stream.run_to(stream.wanted)
                lock.notify_all()

    threading.Thread(target=serve, name="simulated-gpu", daemon=True).start()
