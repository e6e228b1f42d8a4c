"""Pieces of tensors. A checkpoint is written, read and sent a few of them at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dpar.checkpoint.download import DeviceToHostCopier
from dpar.checkpoint.layout import Forms, Layout
from dpar.communicator import Communicator

# The most that goes into one file, or one message.
PART_BYTES = 64 << 20


class Piece(NamedTuple):
    """A block of the tensor called `name`. `start` is the index of its first element there."""

    name: str
    start: tuple[int, ...]
    values: Tensor

    @staticmethod
    def of(name: str, values: Tensor, first_row: int = 0) -> "Piece":
        return Piece(name, (first_row, *[0] * values.ndim)[: values.ndim], values)

    def cut(self, most_bytes: int) -> Iterator["Piece"]:
        """Views of runs of rows, or of parts of a row that is itself too large."""
        values = self.values
        if values.nbytes <= most_bytes or values.numel() == 1:
            yield self
            return
        dim, length = next((dim, length) for dim, length in enumerate(values.shape) if length > 1)
        rows = max(1, most_bytes // (values.nbytes // length))
        for at in range(0, length, rows):
            start = (*self.start[:dim], self.start[dim] + at, *self.start[dim + 1 :])
            block = values.narrow(dim, at, min(rows, length - at))
            yield from Piece(self.name, start, block).cut(most_bytes)

    def fill_from(self, source: "Piece") -> int:
        """Copy the elements that `source` has too, and return their number."""
        mine, theirs = self.values, source.values
        for dim, (my_start, their_start) in enumerate(zip(self.start, source.start, strict=True)):
            start = max(my_start, their_start)
            length = min(my_start + mine.shape[dim], their_start + theirs.shape[dim]) - start
            if length <= 0:
                return 0
            mine = mine.narrow(dim, start - my_start, length)
            theirs = theirs.narrow(dim, start - their_start, length)
        return mine.copy_(theirs).numel()


Part = list[Piece]


def size_of(pieces: Iterable[Piece]) -> int:
    """In bytes."""
    return sum(piece.values.nbytes for piece in pieces)


def bytes_of(values: Tensor) -> np.ndarray:
    """The elements in order. They are copied unless they lie so in host memory already."""
    is_plain = type(values) is Tensor and values.is_cpu and not values.is_neg()
    if not (is_plain and values.is_contiguous()):
        room = torch.empty(
            values.shape, dtype=values.dtype, device="cpu", pin_memory=values.is_cuda
        )
        values = room.copy_(values)
    # After `numpy()`, the live tensor could never be resized.
    return np.from_dlpack(values.as_strided([values.numel()], [1]).view(torch.uint8))


def into_parts(pieces: Iterable[Piece], most_bytes: int) -> list[Part]:
    """The pieces in order, cut where needed, in runs of at most `most_bytes`."""
    parts: list[Part] = []
    room = -1
    for small in (small for piece in pieces for small in piece.cut(most_bytes)):
        if small.values.nbytes > room:
            parts.append([])
            room = most_bytes
        parts[-1].append(small)
        room -= small.values.nbytes
    return parts


class Window:
    """Host memory for copies of pieces. It is kept, because touching new memory is slow."""

    def __init__(self, most_bytes: float = math.inf) -> None:
        self.most_bytes = most_bytes
        self._memory = np.empty(0, np.uint8)  # Unlike torch, NumPy asks for huge pages.
        self.in_use = self._memory
        self._copier: DeviceToHostCopier | None = None

    def start_copy(self, parts: Sequence[Part]) -> list[Part]:
        """As `copy`, but what lies on a GPU has arrived only once `is_done`."""
        tensors = [piece.values for piece in chain(*parts)]
        if self._copier is None and (gpus := [each.device for each in tensors if each.is_cuda]):
            self._copier = DeviceToHostCopier(gpus[0])
        if (copier := self._copier) is None:
            return self.copy(parts)

        def is_on_gpu(values: Tensor) -> bool:
            return type(values) is Tensor and values.device == copier.device

        others = chain(*self.copy([[p for p in chain(*parts) if not is_on_gpu(p.values)]]))
        rooms = iter(copier.start(list(filter(is_on_gpu, tensors))))
        return [
            [p._replace(values=next(rooms)) if is_on_gpu(p.values) else next(others) for p in part]
            for part in parts
        ]

    def is_done(self) -> bool:
        """Whether the copies of `start_copy` have their values. Any thread may ask."""
        return self._copier is None or self._copier.is_done()

    def copy(self, parts: Sequence[Part]) -> list[Part]:
        """Contiguous copies, which last until the next call."""
        rooms = iter(self.allocate([(p.values.dtype, p.values.shape) for p in chain(*parts)]))
        return [[p._replace(values=next(rooms).copy_(p.values)) for p in part] for part in parts]

    def allocate(self, forms: Forms) -> list[Tensor]:
        layout = Layout(forms)
        if len(self._memory) < layout.nbytes:
            self._memory = np.empty(layout.nbytes, np.uint8)
        self.in_use = self._memory[: layout.nbytes]
        return layout.views_of(torch.from_numpy(self.in_use))


def broadcast(part: Part, comm: Communicator, root: int, window: Window) -> Part:
    """The `part` of the rank `root`, by way of `window`. Collective."""
    if comm.size == 1:
        return part
    mine = [(name, start, values.dtype, values.shape) for name, start, values in part]
    outline = comm.broadcast_object(mine, root)
    if comm.rank == root:
        [part] = window.copy([part])
    else:
        rooms = window.allocate([(dtype, shape) for _, _, dtype, shape in outline])
        part = [Piece(*each[:2], room) for each, room in zip(outline, rooms, strict=True)]
    if outline:
        comm.broadcast(window.in_use, root)
    return part
