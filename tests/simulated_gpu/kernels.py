"""dpar's CUDA kernels in NumPy. tests/kernels holds the real sources to the same results."""

import re
from functools import partial

import numpy as np

from dpar.kernels.table import CHUNK, DTYPES
from tests.simulated_gpu import memory, violations

_C_TYPES = {
    **dict(zip(("__half", "__nv_bfloat16", "float", "double"), DTYPES, strict=True)),
    **{"unsigned short": "u2", "unsigned int": "u4", "unsigned long long": "u8"},
}


def prepare(name, blocks, arguments):
    """What a launch reads, what it writes, and a function that does its work."""
    function, c_type = re.fullmatch(r"(\w+)<(.+)>", name).groups()
    kernel, signature = _KERNELS[function]
    pairs = zip(arguments, signature, strict=True)
    values = [np.asarray(argument).view(dtype).item() for argument, dtype in pairs]
    return kernel(np.dtype(_C_TYPES[c_type]), blocks, *values)


def _span(address, count, dtype):
    return address, address + count * np.dtype(dtype).itemsize


def _uploaded(address, count, dtype):
    """A table as it will be when the kernel runs, since its upload may still be queued."""
    block = memory.block_at(address) if memory.is_on_device(address) else None
    if block is None or block.uploaded is None:
        violations.report(f"a kernel's table at {address:#x} does not come from cupy.asarray")
    return np.frombuffer(block.uploaded, dtype, count, address - block.start)


def _memcpy(gathers, flat_dtype, blocks, chunks_at, addresses_at, flat, scale):
    chunks = _uploaded(chunks_at, blocks, CHUNK)
    addresses = _uploaded(addresses_at, chunks["tensor"].max() + 1, np.uint64).tolist()
    moves = []  # Each is a source, or None for zeros, and a target.
    for flat_offset, tensor_offset, tensor, count, code, _ in chunks.tolist():
        packed = (flat + flat_offset * flat_dtype.itemsize, count, flat_dtype)
        loose = (addresses[tensor] + tensor_offset * DTYPES[code].itemsize, count, DTYPES[code])
        if gathers:
            moves.append((loose if addresses[tensor] else None, packed))
        elif addresses[tensor]:
            moves.append((packed, loose))

    def work():
        for source, target in moves:
            values = np.zeros(1) if source is None else memory.contents(*source)
            result = memory.contents(*target)
            wide = np.float64 if 8 in (values.itemsize, result.itemsize) else np.float32
            with np.errstate(all="ignore"):
                scaled = values if source is None else values.astype(wide) * wide(scale)
                result[:] = scaled.astype(np.float32) if result.itemsize == 2 else scaled

    tables = [_span(chunks_at, blocks, CHUNK), _span(addresses_at, len(addresses), np.uint64)]
    reads = _joined(_span(*source) for source, _ in moves if source)
    return tables + reads, _joined(_span(*target) for _, target in moves), work


def _joined(spans):
    """A large tensor's chunks as one range, which keeps the race detector quick."""
    joined = []
    for start, end in spans:
        if joined and joined[-1][1] == start and memory.block_at(start).start != start:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined


def _mark_nans(bits, blocks, values, marks, count, infinity):
    def work():
        magnitudes = memory.contents(values, count, bits) & (np.iinfo(bits).max >> 1)
        memory.contents(marks, count)[:] = magnitudes > infinity

    return [_span(values, count, bits)], [_span(marks, count, np.uint8)], work


def _restore_nans(bits, blocks, values, marks, count):
    def work():
        marked = memory.contents(marks, count) != 0
        memory.contents(values, count, bits)[marked] = np.iinfo(bits).max >> 1

    return [_span(marks, count, np.uint8)], [_span(values, count, bits)], work


_KERNELS = {
    "memcpy_gather": (partial(_memcpy, True), ["u8", "u8", "u8", "f8"]),
    "memcpy_scatter": (partial(_memcpy, False), ["u8", "u8", "u8", "f8"]),
    "mark_nans": (_mark_nans, ["u8", "u8", "i8", "u8"]),
    "restore_nans": (_restore_nans, ["u8", "u8", "i8"]),
}
