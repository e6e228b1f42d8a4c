"""Makes the ranks' copies of a model equal, or says how they differ."""

import zlib
from collections.abc import Mapping
from itertools import zip_longest

import torch
from torch import Tensor

from dpar.comm.channel import Channel
from dpar.comm.communicator import Communicator


def require_same(channel: Channel, subject: str, items: list[str], fix: str) -> None:
    """Raise on all ranks, showing the first item that differs, unless all have the same list."""
    if len(set(channel.begin(f"comparing {subject}", zlib.crc32(repr(items).encode())))) > 1:
        columns = zip_longest(*channel.allgather_object(items), fillvalue="nothing more")
        raise channel.mismatch(subject, next(list(c) for c in columns if len(set(c)) > 1), fix)


def copy_from_rank_0(comm: Communicator, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{name} is lazy; run the model once before wrapping its optimizer")
    require_same(
        comm._channel,
        "the model",
        [f"{name} is {tensor.dtype}{list(tensor.shape)}" for name, tensor in tensors.items()],
        "Build the same model on every rank.",
    )
    for tensor in tensors.values():
        if tensor.layout is torch.strided:
            comm.broadcast(_without_repeats(tensor.detach()))
        else:
            tensor.detach().copy_(comm.broadcast_object(tensor.detach().cpu()))


def require_identical(comm: Communicator, tensors: Mapping[str, Tensor], fix: str) -> None:
    """Raise on all ranks, naming the first tensor whose bits differ between them."""
    items = [f"{name} has checksum {_checksum(tensor):08x}" for name, tensor in tensors.items()]
    require_same(comm._channel, "the weights, which have drifted apart", items, fix)


def _checksum(tensor: Tensor) -> int:
    dense = tensor.detach().to_dense().cpu().contiguous()
    return zlib.crc32(dense.view(-1).view(torch.uint8).numpy().data)


def _without_repeats(tensor: Tensor) -> Tensor:
    """An expanded buffer cannot be written, but the memory under it can."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
