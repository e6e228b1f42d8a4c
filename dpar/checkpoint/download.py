"""Brings a save's tensors from a GPU to the host, while training goes on.

They are first copied within the GPU, on the current stream, so whatever the program does next comes
after that. A side stream takes the copy to pinned memory, and only the writer's thread waits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpar.checkpoint.layout import Layout
from dpar.util.current_gpu import has_finished, on_stream, sparing_captures


class DeviceToHostCopier:
    """Keeps its pinned memory, because pinning is slow."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with torch.cuda.device(device):
            self._stream = torch.cuda.Stream(device)
        self._pinned = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._arrived: torch.cuda.Event | None = None

    def start(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Contiguous copies on the host. They have their values from `is_done` to the next call."""
        layout = Layout([(each.dtype, each.shape) for each in tensors])
        end = layout.nbytes
        with torch.cuda.device(self.device):
            if len(self._pinned) < end:
                self._pinned = torch.empty(end, dtype=torch.uint8, device="cpu", pin_memory=True)
            stream, copies = torch.cuda.current_stream(), layout.views_of(self._pinned)
            snapshot = self._room_on_device(end)
            rooms = copies if snapshot is None else layout.views_of(snapshot)
            for room, each in zip(rooms, tensors, strict=True):
                room.copy_(each, non_blocking=True)
            if snapshot is not None:
                self._stream.wait_stream(stream)
                with on_stream(stream := self._stream):
                    self._pinned[:end].copy_(snapshot, non_blocking=True)
                # It is freed now, so a forward pass that is short of memory can wait and take it.
                snapshot.record_stream(stream)
            self._arrived = stream.record_event()
        return copies

    def is_done(self) -> bool:
        """For any thread, even while another captures a graph."""
        with sparing_captures():
            return self._arrived is None or has_finished(self._arrived, self.device)

    def _room_on_device(self, nbytes: int) -> Tensor | None:
        try:
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        except torch.OutOfMemoryError:
            return None
