"""Batches, which are tensors in nested containers, and the data sets that they come from."""

import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sized
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import IterableDataset


def is_map_style(dataset: Any) -> bool:
    """Whether `dataset` has a length and samples by index, unlike a stream."""
    return (
        isinstance(dataset, Sized)
        and hasattr(dataset, "__getitem__")
        and not isinstance(dataset, IterableDataset)
    )


def map_batch(
    function: Callable[[torch.Tensor], Any],
    batch: Any,
    other: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """Apply `function` to every tensor and `other` to other values, keeping container types."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, PackedSequence):  # Its batch sizes must stay on the CPU.
        data, sizes, *orders = batch
        return tuple.__new__(PackedSequence, (function(data), sizes, *map_batch(function, orders)))
    if isinstance(batch, Mapping):
        fields = {key: map_batch(function, value, other) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return fields
        result = copy.copy(batch)
        result.update(fields)
        return result
    if isinstance(batch, list | tuple):
        items = [map_batch(function, item, other) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            value = map_batch(function, getattr(batch, field.name), other)
            object.__setattr__(record, field.name, value)
        return record
    return other(batch)


def tensors_in(batch: Any) -> list[torch.Tensor]:
    """Every tensor in `batch`, in order."""
    tensors: list[torch.Tensor] = []
    map_batch(tensors.append, batch)
    return tensors


def checksum(batch: Any) -> int:
    """A CRC of the bits of every tensor in `batch`. It is 0 if there are none."""
    digest = 0
    for tensor in tensors_in(batch):
        flat = tensor.detach().to_dense().cpu().contiguous().view(-1)
        digest = zlib.crc32(flat.view(torch.uint8).numpy().data, digest)
    return digest


def on_device(batches: Iterator[Any], device: str) -> Iterator[Any]:
    """On a GPU, copy on a side stream, so that a batch travels while the one before computes."""
    if device == "cpu":
        yield from batches
        return
    side = torch.cuda.Stream(device)

    def move(tensor: torch.Tensor) -> torch.Tensor:
        # Only dense tensors have `record_stream`, so the others take the caller's stream.
        if tensor.is_cuda or tensor.layout is not torch.strided or tensor.is_nested:
            return tensor.to(device)
        main = torch.cuda.current_stream(device)
        with torch.cuda.stream(side):
            moved = tensor.to(device, non_blocking=True)
        moved.record_stream(main)
        return moved

    for batch in batches:
        moved = map_batch(move, batch)
        torch.cuda.current_stream(device).wait_stream(side)
        try:
            yield moved
        finally:
            # The next batch, of this pass or another, may be put in the same pinned memory.
            # This waits for the copies alone, which do not queue behind the computation.
            if not side.query():
                side.synchronize()
