"""Finds the tensors whose bits differ between the ranks, without sending them."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from dpar.comm.group import Group

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
# A prime, so that no usual row length maps a tensor's columns onto each other.
_COLUMNS = 1021


def differing(group: Group, subject: str, tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Those of `tensors` that differ, in rank 0's order, with each rank's checksum. Collective.

    A name that some rank lacks is left out.
    """
    readable = {name: each for name, each in tensors.items() if has_values(each)}
    if suspects := _differing_bits(group, subject, readable):
        # An allreduce may leave NaNs with other bits on each rank, which does no harm.
        alike = {name: _with_one_nan(readable[name]) for name in suspects}
        return _differing_bits(group, f"{subject} apart from NaNs", alike)
    return {}


def _differing_bits(group: Group, subject: str, tensors: dict[str, Tensor]) -> dict[str, list[str]]:
    mine = dict(zip(tensors, fingerprints(list(tensors.values())), strict=True))
    if not group.check(f"comparing {subject}", zlib.crc32(repr(mine).encode())).differ:
        return {}
    everyone = group.allgather_object(mine, f"comparing {subject} one by one")
    columns = {name: [each.get(name) for each in everyone] for name in everyone[0]}
    return {
        name: [f"{name} has checksum {each:08x}" for each in column]
        for name, column in columns.items()
        if None not in column and len(set(column)) > 1
    }


def _with_one_nan(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided or not tensor.is_floating_point() or tensor.itemsize < 2:
        return tensor
    is_nan = tensor.isnan()
    return tensor.detach().masked_fill(is_nan, torch.nan) if is_nan.any() else tensor


def fingerprints(tensors: Sequence[Tensor]) -> list[int]:
    """A checksum of each one's bits. It reads each once where it lies, and waits once for a GPU."""
    by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        by_device[tensor.device][index] = _folded(tensor.detach())
    results = [0] * len(tensors)
    for folded in by_device.values():
        data, start = torch.cat(list(folded.values())).cpu().numpy().data, 0
        for index, each in folded.items():
            results[index] = zlib.crc32(data[start : (start := start + len(each))])
    return results


def _folded(tensor: Tensor) -> Tensor:
    """A few kilobytes: the bits as rows of integers, added up with wrap-around, and the rest."""
    if tensor.layout is not torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return torch.cat([_folded(entries.indices()), _folded(entries.values())])
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    if len(flat) > 4 * _COLUMNS:
        words = flat.view(_WORDS[flat.itemsize])
        whole = len(words) // _COLUMNS * _COLUMNS
        flat = torch.cat([_sum_of_rows(words[:whole].view(-1, _COLUMNS)), words[whole:]])
    return flat.view(torch.uint8)


def _sum_of_rows(rows: Tensor) -> Tensor:
    if rows.is_cpu and torch.get_num_threads() <= 2:  # NumPy has one thread, but is twice as fast.
        array = np.from_dlpack(rows)  # After `numpy()`, the tensor could never be resized.
        return torch.from_numpy(array.sum(0, dtype=array.dtype))
    return rows.sum(0, dtype=rows.dtype)


def has_values(tensor: Tensor) -> bool:
    """Whether `fingerprints` can read it."""
    # A subclass with its own dispatch, such as a quantised weight, has no bits of its own.
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_wrapper or torch.nn.parameter.is_lazy(tensor):
        return False
    return not (tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn)
