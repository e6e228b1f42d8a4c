"""Hashes of tensors, by which the ranks find out what they have alike.

A GPU reduces each 16 KiB of a tensor to 8 bytes, and the host hashes those. The reduction is the
sum of each 32-bit word times a random 64-bit key, with wrap-around. Whatever the change, it keeps
that sum with a chance of at most 2^-33. A plain sum, as in the drift check, would miss two values
that have swapped places, and here that would lose a rank's state.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from dpar.checkpoint.pieces import Piece, bytes_of

_BLOCK_BYTES = 16 << 20  # A block needs three times as much memory for a moment.
_ROW_BYTES = 16 << 10
_KEYS = hashlib.shake_128(b"dpar").digest(2 * _ROW_BYTES)


def digests(tensors: Mapping[str, Tensor]) -> dict[str, bytes]:
    """Of each one's dtype, shape and bits. The host waits once for each GPU."""
    hashers = {n: xxhash.xxh3_128(f"{t.dtype}{t.shape}".encode()) for n, t in tensors.items()}
    on_gpus = defaultdict(list)
    for name, tensor in tensors.items():
        for block in Piece.of(name, tensor).cut(_BLOCK_BYTES):
            if tensor.is_cuda and type(tensor) is Tensor:
                on_gpus[tensor.device].append(block)
            else:
                hashers[name].update(bytes_of(block.values).data)
    for device, blocks in on_gpus.items():
        keys = torch.frombuffer(bytearray(_KEYS), dtype=torch.int64).to(device)
        sums = [_sums_of_rows(block.values, keys) for block in blocks]
        on_host = torch.cat(sums).cpu().split(list(map(len, sums)))
        for block, each in zip(blocks, on_host, strict=True):
            hashers[block.name].update(each.numpy().data)
    return {name: hasher.digest() for name, hasher in hashers.items()}


def _sums_of_rows(values: Tensor, keys: Tensor) -> Tensor:
    flat = values.resolve_neg().contiguous().as_strided([values.numel()], [1]).view(torch.uint8)
    if len(flat) % _ROW_BYTES or flat.storage_offset() % 4:
        flat = torch.cat([flat, flat.new_zeros(-len(flat) % _ROW_BYTES)])
    return (flat.view(torch.int32).view(-1, len(keys)) * keys).sum(1)
