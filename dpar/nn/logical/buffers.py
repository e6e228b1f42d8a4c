"""Gives each part the buffers that the batch began with, and merges what the parts did to them.

A buffer moves by the mean of the parts' changes, weighted by their samples. For batch norm's
running mean, that is the change that the whole batch would have made.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dpar.errors import JobError
from dpar.nn.logical.sums import Key, Terms
from dpar.util.torch_private import BufferSlot, copy_all, saved_buffers, versions

CHANGE = "change of buffers"
# Batch norm leaves no trace of a write, so buffers are compared by value. Larger ones are nearly
# always constant tables, and would be slow to copy for each part.
_LARGEST_ELEMENTS = 1 << 16


class PartBuffers:
    """The buffers that `models`, by number, save, as they are now. The `local` are left alone."""

    def __init__(self, models: Mapping[int, nn.Module], local: set[Tensor]) -> None:
        self._blocks: dict[Key, _Block] = {}
        self._watched: list[BufferSlot] = []
        for number, model in models.items():
            alike: dict[str, list[BufferSlot]] = defaultdict(list)
            for slot in {id(slot.get()): slot for slot in saved_buffers(model)}.values():
                if (buffer := slot.get()) in local:
                    continue
                place = f"{buffer.device.type} {buffer.dtype}"
                (alike[place] if _can_merge(buffer) else self._watched).append(slot)
            for place, slots in alike.items():
                block = _Block(slots)
                self._blocks[Key(CHANGE, number, tuple(block.start.shape), place)] = block
        self._watched_buffers = [slot.get() for slot in self._watched]
        self._versions = versions(self._watched_buffers)

    def take(self, samples: int) -> Terms:
        """What a part of that many samples has changed. The buffers are put back."""
        for slot, buffer, version in zip(
            self._watched, self._watched_buffers, self._versions, strict=True
        ):
            if slot.get() is not buffer or versions([buffer]) != [version]:
                raise _cannot_merge(slot)
        changes = {key: block.change() * samples for key, block in self._blocks.items()}
        for block in self._blocks.values():
            block.write(block.start)
        return changes

    def room_for(self, key: Key) -> Tensor:
        """The model may be one that this rank has already freed."""
        return torch.empty(key.shape, dtype=torch.float64, device=key.place.split()[0])

    def put(self, sums: Terms, samples: int) -> None:
        """Apply the changes among `sums`, which are those of a batch of that many samples."""
        for key in filter(sums.__contains__, self._blocks):
            block, change = self._blocks[key], sums[key]
            moved = block.base + change / samples
            moved = moved if block.start.is_floating_point() else moved.round()
            block.write(torch.where(change == 0, block.start, moved.to(block.start.dtype)))


def _can_merge(buffer: Tensor) -> bool:
    if buffer.layout is not torch.strided or buffer.is_complex():
        return False
    is_expanded = 0 in buffer.stride() and not buffer.is_contiguous()
    return buffer.numel() <= _LARGEST_ELEMENTS and not is_expanded


class _Block:
    """Buffers of one dtype and device, end to end, so that one operation covers them."""

    def __init__(self, slots: list[BufferSlot]) -> None:
        self._slots, self._buffers = slots, [slot.get() for slot in slots]
        self._lengths = [each.numel() for each in self._buffers]
        self.start = self._read()
        # What changes are measured from. A running minimum starts at infinity.
        self.base = self.start.double().nan_to_num(0, 0, 0)
        self._start_views = self._views(self.start)

    def change(self) -> Tensor:
        for slot, buffer in zip(self._slots, self._buffers, strict=True):
            if (now := slot.get()) is not buffer:  # As in `self.mean = 0.9 * self.mean + ...`.
                if now is None or now.shape != buffer.shape:
                    raise _cannot_merge(slot)
                buffer.copy_(now)
                slot.set(buffer)
        now = self._read()
        return torch.where(now == self.start, 0, now.double() - self.base)

    def write(self, flat: Tensor) -> None:
        copy_all(self._buffers, self._start_views if flat is self.start else self._views(flat))

    def _read(self) -> Tensor:
        return torch.cat([each if each.ndim == 1 else each.reshape(-1) for each in self._buffers])

    def _views(self, flat: Tensor) -> list[Tensor]:
        pairs = zip(flat.split(self._lengths), self._buffers, strict=True)
        return [piece if like.ndim == 1 else piece.view(like.shape) for piece, like in pairs]


def _cannot_merge(slot: BufferSlot) -> JobError:
    return JobError(
        f"a part of the batch changed the buffer {slot.name}, and logical_ranks can merge only "
        f"real buffers that keep their shape and have up to {_LARGEST_ELEMENTS:,} elements. Update "
        "it after the loop over the parts. If it is a cache, register it with persistent=False."
    )
