"""Launching kernels and copies, and waiting for them.

The stand-ins for torch, CuPy and NCCL all come through here, holding `streams.lock`.
"""

import threading
from collections import deque
from typing import NamedTuple

import numpy as np

from tests.simulated_gpu import counts, driver, memory, streams, violations
from tests.simulated_gpu.graphs import Graph

SUCCESS, NOT_READY, LAUNCH_FAILURE, NOT_WHILE_CAPTURING, CAPTURED_EVENT = 0, 600, 719, 900, 907


class _ThisThread(threading.local):
    device = 0


this_thread = _ThisThread()
latest_launches = deque(maxlen=1000)


def current():
    """cudaGetDevice. Once torch is loaded, its shim keeps this, so that C++ sees it too."""
    return this_thread.device


def make_current(index):
    """cudaSetDevice, which opens a context."""
    driver.has_context[index] = True
    this_thread.device = index


def use_current():
    """The thread's GPU, for a call to CUDA's runtime that opens a context there if it has none."""
    driver.has_context[current()] = True
    return current()


class Launch(NamedTuple):
    name: str
    stream: streams.Stream
    callers: list
    is_copy: bool
    details: object

    def __str__(self):
        places = " from ".join(f"{file}:{line}" for file, line in self.callers)
        return f"{self.name}, at {places or 'a node of the backward pass'}"


def launch(name, stream, reads, writes, work, *, is_copy=False, is_reduction=False, details=None):
    """Queue `work`. `reads` and `writes` list the (start, end) of the memory that it uses."""
    callers = violations.callers()

    def issue(on):
        record = Launch(name, on, callers, is_copy, details)
        latest_launches.append(record)
        _touch(record, reads, writes)
        counts.add_operation(is_reduction)
        on.push(work)

    if stream.capture is None:
        issue(stream)
    else:
        stream.capture.add_launch(stream, [*reads, *writes], issue)


def record_accesses(name, stream, reads, writes):
    """For memory that the latest launch turns out to have used too."""
    _touch(Launch(name, stream, violations.callers(), False, None), reads, writes)
    stream.push(lambda: None)


def _touch(record, reads, writes):
    record.stream.follow_implicit_order()
    for ranges, written in ((reads, False), (writes, True)):
        for start, end in ranges:
            memory.touch(start, end, written, record.stream, record)


class _PinnedCopy(NamedTuple):
    start: int
    end: int
    before: np.ndarray | None  # What an upload's source held, or None for a download.
    point: streams.Point
    launch: Launch
    owner: object

    def check(self):
        now = memory.contents(self.start, self.end - self.start)
        if self.before is not None and not np.array_equal(now, self.before):
            violations.report(
                f"a race: nothing orders\n  the read of pinned memory on {self.point.stream} by "
                f"{self.launch}\n  the host's write to it, made before {violations.callers(1)}"
            )


_pinned_copies = []


def launch_pinned_copy(name, stream, source, target, work, owner):
    """A copy between the device and pinned memory, which the host must leave alone meanwhile.

    The host's accesses cannot be trapped. Instead, an upload's source is compared when the host has
    waited for it. A download that is read too early shows as stale values in hostile mode.
    """
    is_upload = memory.is_on_device(target[0])
    start, end = source if is_upload else target
    earlier = [each for each in _pinned_copies if each.start < end and start < each.end]
    values = memory.contents(start, end - start)
    before = values.copy() if is_upload and all(e.before is not None for e in earlier) else None
    if not is_upload:
        _pinned_copies[:] = [e for e in _pinned_copies if not any(e is each for each in earlier)]
        for each in earlier:
            each.check()
    launch(name, stream, [source], [target], work, is_copy=True)
    if stream.capture is None:
        point = stream.point()
        _pinned_copies.append(_PinnedCopy(start, end, before, point, latest_launches[-1], owner))


def _check_pinned_copies():
    over = [each for each in _pinned_copies if each.point.is_known_to_host]
    _pinned_copies[:] = [each for each in _pinned_copies if not each.point.is_known_to_host]
    for each in over:
        each.check()


streams.after_each_host_wait.append(_check_pinned_copies)


def _capture_status(call, points):
    capture = Graph.capturing
    if any(point.mark is not None for point in points):
        status = CAPTURED_EVENT
    elif capture is not None and capture.forbids_this_thread():
        status = NOT_WHILE_CAPTURING
    else:
        return SUCCESS
    if capture is not None:
        capture.spoil(f"{call} on thread {threading.current_thread().name}")
    return status


def query(point):
    """The status that cudaEventQuery gives. `point` is None for an event never recorded."""
    points = [] if point is None else [point]
    if status := _capture_status("an event query", points):
        return status
    finished = all(map(streams.has_finished, points))
    return LAUNCH_FAILURE if streams.shared.crash else SUCCESS if finished else NOT_READY


def synchronize(*points):
    if _capture_status("a wait", points):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    streams.host_waits_for(*points)


def synchronize_all(index):
    synchronize(*(stream.point() for stream in streams.all_on(index)))
