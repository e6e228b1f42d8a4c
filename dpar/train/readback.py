"""Brings each step's figures to the host, without making the host wait for them."""

from collections import deque

import torch
from torch import Tensor


class Readback:
    """A queue of vectors, each of which comes out once it has reached the host."""

    def __init__(self) -> None:
        self._queue: deque[tuple[Tensor | list[float], torch.cuda.Event | None]] = deque()

    def __len__(self) -> int:
        return len(self._queue)

    def put(self, values: Tensor | list[float]) -> None:
        """Add a tensor on a GPU, or numbers that the host already has."""
        copied = None
        if isinstance(values, Tensor):
            pinned = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
            values, copied = pinned.copy_(values, non_blocking=True), torch.cuda.Event()
            copied.record()
        self._queue.append((values, copied))

    def wait(self) -> None:
        """Wait until all have arrived. They travel in order, so the last one tells."""
        if self._queue and (copied := self._queue[-1][1]) is not None:
            copied.synchronize()

    def take(self) -> list[list[float]]:
        """Remove and return those that have arrived, oldest first."""
        arrived = []
        while self._queue:
            values, copied = self._queue[0]
            if copied is not None and not copied.query():
                break
            self._queue.popleft()
            arrived.append(values.tolist() if isinstance(values, Tensor) else values)
        return arrived
