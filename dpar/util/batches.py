"""Batches, which are tensors in nested containers, and the data sets that they come from."""

import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, IterableDataset

from dpar.util.current_gpu import on_stream


def is_map_style(dataset: Any) -> bool:
    """Whether `dataset` has a length and samples by index, unlike a stream."""
    return (
        isinstance(dataset, Sized)
        and hasattr(dataset, "__getitem__")
        and not isinstance(dataset, IterableDataset)
    )


def share_of(whole: range, index: int, shares: int) -> range:
    """One of that many consecutive runs, of which the first are the longer ones."""
    least, extra = divmod(len(whole), shares)
    start = index * least + min(index, extra)
    return whole[start : start + least + (index < extra)]


def logical_parts(samples: int, batch_size: int | None, logical_ranks: int) -> int:
    """A short batch has fewer parts, since smaller ones would spoil batch norm's statistics."""
    return min(samples, -(-samples * logical_ranks // (batch_size or samples)))


def map_batch(
    function: Callable[[torch.Tensor], Any],
    batch: Any,
    other: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """Apply `function` to every tensor and `other` to other values, keeping container types."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if type(batch) is dict:
        return {key: map_batch(function, value, other) for key, value in batch.items()}
    if isinstance(batch, PackedSequence):  # Its batch sizes must stay on the CPU.
        data, sizes, *orders = batch
        return tuple.__new__(PackedSequence, (function(data), sizes, *map_batch(function, orders)))
    if isinstance(batch, list | tuple):
        items = [map_batch(function, item, other) for item in batch]
        return getattr(batch, "_make", type(batch))(items)
    # A dataclass that is a dict too, as a ModelOutput is, must be changed through its items.
    if hasattr(type(batch), "__dataclass_fields__") and not isinstance(batch, dict):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            value = map_batch(function, getattr(batch, field.name), other)
            object.__setattr__(record, field.name, value)
        return record
    if isinstance(batch, Mapping):
        fields = {key: map_batch(function, value, other) for key, value in batch.items()}
        return _with_items(batch, fields)
    return other(batch)


def _with_items(mapping: Any, items: dict[Any, Any]) -> Any:
    """A copy of `mapping` that holds `items`, or if it is read-only, the plain dict."""
    try:
        result = copy.copy(mapping)
        if not isinstance(mapping, dict):  # The copy still shares the dict that it wraps.
            attributes = getattr(result, "__dict__", {})
            attributes |= {k: copy.copy(v) for k, v in attributes.items() if isinstance(v, dict)}
        for key, value in items.items():
            result[key] = value
    except TypeError:
        return items
    return result


def map_output(function: Callable[[torch.Tensor], Any], output: Any) -> Any:
    """As `map_batch`, but also inside other objects, such as a language model's cache."""

    def of_object(value: Any) -> Any:
        with _InPlaceOfDeepcopy(function):
            return copy.deepcopy(value)

    return map_batch(function, output, of_object)


class _InPlaceOfDeepcopy(TorchFunctionMode):
    """Makes `copy.deepcopy` call `function` for each tensor that it meets."""

    def __init__(self, function: Callable[[torch.Tensor], Any]) -> None:
        self._function = function

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call is torch.Tensor.__deepcopy__:
            return self._function(args[0])
        return call(*args, **(kwargs or {}))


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


def comes_from_workers(source: object) -> bool:
    """Whether `source` is a DataLoader with workers, which pins each batch in new memory."""
    return isinstance(source, DataLoader) and source.num_workers > 0


def on_device(
    steps: Iterator[Iterable[Any]],
    device: str,
    *,
    never_refilled: bool = False,
    read_ahead: bool = False,
) -> Iterator[list[Any]]:
    """The batches of each step, on `device`.

    With `read_ahead`, the next step is read and starts to travel to a GPU before this one is handed
    over. An error in reading it is kept until it is asked for. `never_refilled` promises that the
    source does not reuse pinned memory, which saves a copy on the host.
    """
    if device == "cpu":
        yield from map(list, steps)
        return
    side = torch.cuda.Stream(device)
    upload = _Upload(steps, side, never_refilled)
    while (batches := upload.hand_over()) is not None:
        early = _Upload(steps, side, never_refilled) if read_ahead else None
        yield batches
        upload = early or _Upload(steps, side, never_refilled)


class _Upload:
    """Reads the next of `steps`, and queues its copies to the GPU on the stream `side`.

    The copies start from pinned memory that the source will not touch again, and torch keeps that
    memory until they end. So the host never has to wait for them.
    """

    def __init__(
        self, steps: Iterator[Iterable[Any]], side: torch.cuda.Stream, never_refilled: bool
    ) -> None:
        self._side, self._never_refilled = side, never_refilled
        self._batches: list[Any] | None = None
        self._error: Exception | None = None
        self._copies: list[torch.Tensor] = []
        try:
            if (step := next(steps, None)) is not None:
                self._batches = [map_batch(self._move, batch) for batch in step]
        except Exception as error:
            self._error = error

    def hand_over(self) -> list[Any] | None:
        """The batches, ready for use on the current stream, or None after the last step."""
        if self._error is not None:
            raise self._error
        current = torch.cuda.current_stream(self._side.device)
        current.wait_stream(self._side)
        for tensor in self._copies:
            tensor.record_stream(current)
        return self._batches

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        device = self._side.device
        # Only dense tensors have `record_stream`, so the others take the caller's stream.
        if tensor.is_cuda or tensor.layout is not torch.strided or tensor.is_nested:
            return tensor.to(device)
        is_ours = self._never_refilled and tensor.is_pinned()
        # `empty_like` may lose a subclass or a quantisation, so those are copied while we wait.
        if not is_ours and type(tensor) is torch.Tensor and not tensor.is_quantized:
            tensor, is_ours = torch.empty_like(tensor, pin_memory=True).copy_(tensor), True
        with on_stream(self._side):
            self._copies.append(tensor.to(device, non_blocking=is_ours))
        return self._copies[-1]
