"""A loader over per-rank streams of ready batches, such as DALI's."""

from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any

import torch

from dpar.comm.communicator import Communicator
from dpar.data.transfer import map_batch, on_device
from dpar.errors import InputError

_ENDED = object()


class StreamLoader:
    """An epoch lasts as long as the longest stream, so no batch is dropped.

    A rank whose stream has ended keeps step on a stand-in batch that counts for nothing.
    """

    def __init__(
        self, stream: Iterable[Any], reopen: Callable[[], Iterable[Any]], comm: Communicator
    ) -> None:
        self._stream, self._reopen, self._comm = stream, reopen, comm
        self.epoch = self._batches_done = 0
        lengths = comm.allgather_object(len(stream) if isinstance(stream, Sized) else -1)
        self.steps_per_epoch = max(lengths) if min(lengths) >= 0 else None
        self._used = False

    def _steps(self) -> Iterator[list[tuple[Any, int]]]:
        channel, device = self._comm._channel, self._comm.device
        batches = on_device(
            map(_as_tensors, islice(self._open(), self._batches_done, None)), device
        )
        stand_in, lent = None, False
        while True:
            batch = next(batches, _ENDED)
            live = channel.begin("next batch of the stream", int(batch is not _ENDED))
            if not any(live):
                break
            if not all(live) and not lent:
                lender, lent = live.index(1), True
                copy = map_batch(torch.Tensor.cpu, batch) if channel.rank == lender else None
                stand_in = next(on_device(iter([channel.broadcast_object(copy, lender)]), device))
            self._batches_done += 1
            yield [(stand_in, 0) if batch is _ENDED else (batch, _samples_in(batch))]
        if not self._batches_done:
            raise InputError("the data stream gave no batch on any rank")
        self.epoch, self._batches_done = self.epoch + 1, 0

    def _open(self) -> Iterator[Any]:
        if set_epoch := getattr(self._stream, "set_epoch", None):
            set_epoch(self.epoch)
        batches = iter(self._stream)
        first = list(islice(batches, 1))
        used, self._used = self._used, True
        if first or not used:
            return chain(first, batches)
        # A generator runs only once.
        self._stream, self._used = self._reopen(), False
        return self._open()

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "batches_done": self._batches_done, "ranks": self._comm.size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """On another number of ranks the streams are cut differently, so the epoch starts over."""
        self.epoch = state["epoch"]
        self._batches_done = state["batches_done"] if state.get("ranks") == self._comm.size else 0


def _as_tensors(batch: Any) -> Any:
    def convert(value: Any) -> Any:
        foreign = hasattr(value, "__dlpack__") or type(value).__name__ == "PyCapsule"
        return torch.from_dlpack(value) if foreign else value

    return map_batch(lambda tensor: tensor, batch, other=convert)


def _samples_in(batch: Any) -> int:
    tensors: list[torch.Tensor] = []
    map_batch(tensors.append, batch)
    return max(1, next((len(tensor) for tensor in tensors if tensor.ndim), 1))
