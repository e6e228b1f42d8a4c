"""The block in which the layers that know torch communicate, and the stream that they use."""

import time
from typing import Any

import torch

from dpar.comm.group import Group
from dpar.sync.bucket import Stream
from dpar.util.torch_private import current_stream_id, is_profiling


class Communicating:
    """Holds the group's guard and GPU, counts as communication, and has `name` in a trace."""

    def __init__(self, group: Group, name: str) -> None:
        self._guard, self._waiter, self._device = group.guard, group.waiter, group.selected()
        self._record = torch.profiler.record_function(f"dpar: {name}") if is_profiling() else None

    def __enter__(self) -> None:
        self._guard.__enter__()
        self._device.__enter__()
        if self._record is not None:
            self._record.__enter__()
        self._counted_s, self._start = self._waiter.communication_s, time.monotonic()

    def __exit__(self, *exception: Any) -> None:
        # The whole block replaces the waits inside it, which have counted themselves.
        self._waiter.communication_s = self._counted_s + time.monotonic() - self._start
        if self._record is not None:
            self._record.__exit__(*exception)
        self._device.__exit__(*exception)
        self._guard.__exit__()


def current_stream(group: Group) -> Stream:
    """torch's, on the group's GPU."""
    return None if group.gpu is None else group.gpu.stream(current_stream_id(group.gpu.index))
