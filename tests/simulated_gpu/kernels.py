"""dpar's CUDA kernels in NumPy. tests/kernels holds the real sources to the same results."""

import re
from functools import partial
from typing import NamedTuple

import numpy as np

from dpar.kernels import batch_norm, moments
from dpar.kernels.cuda import TENSORS_A_LAUNCH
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
    pairs = zip(arguments, map(np.dtype, signature), strict=True)
    values = [_received(name, argument, parameter) for argument, parameter in pairs]
    return kernel(np.dtype(_C_TYPES[c_type]), blocks, *values)


def _received(name, argument, parameter):
    """A real kernel would take the bytes as they come, and compute nonsense."""
    given = argument.dtype
    if given.itemsize != parameter.itemsize or (given.kind == "f") != (parameter.kind == "f"):
        violations.report(f"{name} takes {parameter} where it was given {given}")
    return np.frombuffer(argument.tobytes(), parameter)[0].tolist()


def _span(address, count, dtype):
    return address, address + count * np.dtype(dtype).itemsize


def _uploaded(address, count, dtype):
    """A table as it will be when the kernel runs, since its upload may still be queued."""
    block = memory.block_at(address) if memory.is_on_device(address) else None
    if block is None or block.uploaded is None:
        violations.report(f"a kernel's table at {address:#x} does not come from cupy.asarray")
    return np.frombuffer(block.uploaded, dtype, count, address - block.start)


def _memcpy(gathers, flat_dtype, blocks, chunks_at, addresses, flat, scale):
    chunks = _uploaded(chunks_at, blocks, CHUNK)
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

    reads = _joined(_span(*source) for source, _ in moves if source)
    writes = _joined(_span(*target) for _, target in moves)
    return [_span(chunks_at, blocks, CHUNK), *reads], writes, work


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


class _Vector(NamedTuple):
    """Contiguous device memory, which is absent if its address is 0."""

    address: int
    size: int
    dtype: object

    def __bool__(self):
        return bool(self.address)

    def read(self):
        return memory.contents(*self).astype(np.float64)

    def write(self, values):
        values, target = np.ravel(values), memory.contents(*self)
        target[:] = values.astype(np.float32) if target.itemsize == 2 else values


def _typed(count, arguments):
    """Vectors from arguments that come in pairs: an address, and the code of a dtype."""
    pairs = zip(arguments[::2], arguments[1::2], strict=True)
    return [_Vector(address, count, batch_norm.DTYPES[code]) for address, code in pairs]


def _launch(blocks, threads, reads, writes, work):
    if blocks * batch_norm.THREADS < threads:
        violations.report(f"{blocks} blocks are too few for {threads} threads")
    spans = (
        [_span(*each) for each in vectors if each and each.size] for vectors in (reads, writes)
    )
    return *spans, np.errstate(all="ignore")(work)


def _pack_moments(real, blocks, channels, count, mean, variance, sums, *batches):
    local = [_Vector(each, channels, real) for each in (mean, variance)] if count else []
    sums = _Vector(sums, moments.packed_size(channels, real), np.float64)
    (batches,) = _typed(1, batches)

    def work():
        sums.write(moments.pack(count, *(memory.contents(*each) for each in local)) if count else 0)
        if batches:
            batches.write(batches.read() + 1)

    return _launch(blocks, channels, local, [sums, batches], work)


def _unpack_moments(real, blocks, channels, sums, statistics, eps, momentum, *typed):
    sums = _Vector(sums, moments.packed_size(channels, real), np.float64)
    statistics = _Vector(statistics, 4 * channels, real)
    (batches,), (*running, weight, bias) = _typed(1, typed[:2]), _typed(channels, typed[2:])

    def work():
        count, mean, variance = moments.unpack(sums.read(), real)
        affine = weight.read() if weight else 1, bias.read() if bias else 0
        statistics.write(np.broadcast_arrays(mean, 1 / np.sqrt(variance + eps), *affine))
        if count > 1 and running[0]:
            factor = 1 / batches.read() if batches else momentum
            for each, value in zip(running, (mean, variance * (count / (count - 1))), strict=True):
                each.write(each.read() + (value - each.read()) * factor)

    return _launch(blocks, channels, [sums, batches, weight, bias], [statistics, *running], work)


def _sum_gradients(half, blocks, samples, channels, positions, parts, *rest):
    shape, strides = (samples, channels, positions), (rest[1:4], rest[5:8])
    tensors = [
        _Vector(address, int(np.dot(np.subtract(shape, 1), steps)) + 1, half)
        for address, steps in zip((rest[0], rest[4]), strides, strict=True)
    ]
    mean = _Vector(rest[8], channels, np.float32)
    results = [_Vector(each, parts * channels, np.float32) for each in rest[9:]]

    def work():
        gradient, input = (
            np.lib.stride_tricks.as_strided(each.read(), shape, np.multiply(steps, 8))
            for each, steps in zip(tensors, strides, strict=True)
        )
        terms = gradient, gradient * (input - mean.read()[:, None])
        for result, term in zip(results, terms, strict=True):
            rows = term.transpose(0, 2, 1).reshape(-1, channels)
            rows = np.pad(rows, ((0, -len(rows) % (parts * batch_norm.WARP)), (0, 0)))
            result.write(rows.reshape(-1, parts, batch_norm.WARP, channels).sum((0, 2)))

    return _launch(blocks, channels * parts * batch_norm.WARP, [*tensors, mean], results, work)


def _pack_gradient_sums(
    real, blocks, channels, parts, totals, products, inverse_std, count, means, one, *gradients
):
    sums = [_Vector(each, parts * channels, real) for each in (totals, products)]
    inverse_std, count = _Vector(inverse_std, channels, real), _Vector(count, 1, np.float64)
    means, one = _Vector(means, 2 * channels, real), _Vector(one, 1, np.int32)
    gradients = _typed(channels, gradients)

    def work():
        total = product = of_weight = np.zeros(channels)
        if parts:
            total, product = (each.read().reshape(parts, channels).sum(0) for each in sums)
            of_weight = product * inverse_std.read()
        for gradient, values in zip(gradients, (of_weight, total), strict=True):
            if gradient:
                gradient.write(values)
        means.write(np.array([total, product]) / (count.read().item() or 1))
        one.write(1)

    return _launch(blocks, channels, [*sums, inverse_std, count], [means, one, *gradients], work)


_TYPED, _STRIDED = ["u8", "i4"], ["u8", "i8", "i8", "i8"]
_MEMCPY = ["u8", ("u8", TENSORS_A_LAUNCH), "u8", "f8"]
_KERNELS = {
    "memcpy_gather": (partial(_memcpy, True), _MEMCPY),
    "memcpy_scatter": (partial(_memcpy, False), _MEMCPY),
    "mark_nans": (_mark_nans, ["u8", "u8", "i8", "u8"]),
    "restore_nans": (_restore_nans, ["u8", "u8", "i8"]),
    "pack_moments": (_pack_moments, ["i8", "f8", "u8", "u8", "u8", *_TYPED]),
    "unpack_moments": (_unpack_moments, ["i8", "u8", "u8", "f8", "f8", *_TYPED * 5]),
    "sum_gradients": (_sum_gradients, [*["i8"] * 4, *_STRIDED * 2, *["u8"] * 3]),
    "pack_gradient_sums": (_pack_gradient_sums, ["i8", "i8", *["u8"] * 6, *_TYPED * 2]),
}
