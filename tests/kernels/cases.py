"""Inputs for the packing kernels, shared by every implementation's tests."""

import itertools
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

from dpar.kernels.cpu import CpuKernels
from dpar.kernels.cuda import ALIGNMENT, CHUNK_ELEMENTS, TENSORS_A_LAUNCH
from dpar.kernels.table import DTYPES, SegmentTable

KERNELS = ("memcpy_gather", "memcpy_scatter")
# 1e-40 is itself subnormal in float32.
SCALES = (1.0, 0.5, 1 / 3, 65536.0, 1e-40)

every_kernel = pytest.mark.parametrize("kernel", KERNELS)
every_flat_dtype = pytest.mark.parametrize("flat_dtype", DTYPES, ids=str)

_GUARD_BYTE, _GUARD_BYTES = 0xA5, 64


@dataclass
class Case:
    table: SegmentTable
    scale: float
    # What each tensor holds beforehand (None if it is missing), and last the flat buffer.
    buffers: list
    # How many bytes past a multiple of 16 each buffer starts.
    shifts: list

    @property
    def flat_dtype(self):
        return self.buffers[-1].dtype


def _edge_values():
    """Where any of the dtypes overflows, underflows or has to break a tie."""
    edges = [0.0, np.inf, np.nan]
    for info in map(ml_dtypes.finfo, DTYPES):
        eps, least, most = float(info.eps), float(info.smallest_subnormal), float(info.max)
        edges += [least / 2, least, least * 1.5, least * 2.5, float(info.smallest_normal), most]
        edges += [most + eps / 2 * 2.0 ** (info.maxexp - 1), 1 + eps / 2, 1 + eps * 1.5]
    edges = np.array(edges)
    # The smaller nudge is lost in float32, so it tells one rounding from two.
    with np.errstate(all="ignore"):
        near = np.outer(edges, [1, 1 + 2**-40, 1 - 2**-40, 1 + 2**-22, 1 - 2**-22]).ravel()
    return np.concatenate([near, -near])


_EDGES = _edge_values()


def random_values(rng, count, dtype):
    """Equal parts of ordinary numbers, edge values and arbitrary bits."""
    ordinary = rng.random(count) < 0.5
    with np.errstate(all="ignore"):
        values = np.where(ordinary, rng.normal(size=count), rng.choice(_EDGES, count)).astype(dtype)
    noise = rng.random(count) < 1 / 3
    values[noise] = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)[noise]
    return values


@st.composite
def cases(draw):
    """Mixed dtypes, missing and empty tensors, unaligned views, and chunks of every size."""
    chunk_elements, alignment = draw(
        st.just((CHUNK_ELEMENTS, ALIGNMENT))
        | st.tuples(st.sampled_from([1, 7, 64, 1000, 20_000]), st.sampled_from([1, 3, 8]))
    )
    near_a_cut = st.sampled_from([chunk_elements - 1, chunk_elements, chunk_elements + 1])
    counts = draw(
        st.lists(st.integers(0, 20) | near_a_cut | st.integers(0, 3 * chunk_elements), max_size=7)
    )
    flat_dtype = draw(st.sampled_from(DTYPES))
    choices = st.sampled_from(draw(st.sampled_from([DTYPES, (flat_dtype,)])))
    dtypes = [draw(choices) for _ in counts]
    table = SegmentTable(counts, dtypes, chunk_elements=chunk_elements, alignment=alignment)
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    buffers = [
        None if rng.random() < 0.2 else random_values(rng, count, dtype)
        for count, dtype in zip(counts, dtypes, strict=True)
    ]
    buffers.append(random_values(rng, table.flat_elements, flat_dtype))
    shifts = [
        0 if rng.random() < 0.6 else int(rng.integers(8)) * dtype.itemsize % 16
        for dtype in (*dtypes, flat_dtype)
    ]
    return Case(table, draw(st.sampled_from(SCALES)), buffers, shifts)


def conversion_cases(flat_dtype):
    """Every edge value and 16-bit pattern, to and from every dtype, aligned and not."""
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        values = {
            dtype: np.arange(2**16, dtype=np.uint16).view(dtype)
            if dtype.itemsize == 2
            else np.concatenate([_EDGES.astype(dtype), random_values(rng, 2**16, dtype)])[: 2**16]
            for dtype in DTYPES
        }
    table = SegmentTable([2**16] * 4, DTYPES, chunk_elements=CHUNK_ELEMENTS, alignment=ALIGNMENT)
    # Reversed, so that a copy which does nothing cannot pass.
    buffers = [*values.values(), np.tile(values[flat_dtype][::-1], 4)]
    for scale, shift in itertools.product((1.0, -1 / 3, 1e-40), (0, 8)):
        yield Case(table, scale, buffers, [shift] * 4 + [0])


def crowded_cases():
    """About as many tensors as one launch holds, and more, some of them dealt out to ranks."""
    rng, most = np.random.default_rng(0), TENSORS_A_LAUNCH
    for tensors in (most, most + 1, 3 * most + 7):
        counts = rng.integers(1, 40, tensors).tolist()
        if tensors > 2 * most:
            counts[most : 2 * most] = [0] * most  # These need no launch.
        dtypes = [DTYPES[code] for code in rng.integers(len(DTYPES), size=tensors)]
        halves = [(i, 0, n // 2) for i, n in enumerate(counts)]
        halves += [(i, n // 2, n - n // 2) for i, n in enumerate(counts)]
        dealt = [rng.permutation(halves[rank::3]).tolist() for rank in range(3)]
        for parts in (None, dealt):
            table = SegmentTable(
                counts, dtypes, chunk_elements=64, alignment=8, parts=parts, chunks_a_window=20
            )
            buffers = [
                None if index % 7 == 5 else random_values(rng, count, dtype)
                for index, (count, dtype) in enumerate(zip(counts, dtypes, strict=True))
            ]
            buffers.append(random_values(rng, table.flat_elements, DTYPES[2]))
            yield Case(table, 0.5, buffers, [0] * len(buffers))


def run(case, kernel, kernels_class=CpuKernels, cupy=None, window=None):
    """Return the buffers after one call, having checked that nothing between them was written."""
    starts, end = [], _GUARD_BYTES
    for buffer, shift in zip(case.buffers, case.shifts, strict=True):
        starts.append(end + -end % 16 + shift)
        end = starts[-1] + (0 if buffer is None else buffer.nbytes) + _GUARD_BYTES
    arena = np.full(end, _GUARD_BYTE, np.uint8)

    def views():
        return [
            None if buffer is None else arena[start : start + buffer.nbytes].view(buffer.dtype)
            for buffer, start in zip(case.buffers, starts, strict=True)
        ]

    for view, buffer in zip(views(), case.buffers, strict=True):
        if view is not None:
            view[:] = buffer
    on_device = cupy.asarray(arena) if cupy else None
    base = on_device.data.ptr if cupy else arena.ctypes.data
    *addresses, flat = (
        0 if buffer is None else base + start
        for buffer, start in zip(case.buffers, starts, strict=True)
    )
    kernels = kernels_class(case.table, case.flat_dtype)
    getattr(kernels, kernel)(addresses, flat, case.scale, window)
    if cupy:
        arena = on_device.get()

    results = [None if view is None else view.copy() for view in views()]
    for view in views():
        if view is not None:
            view.view(np.uint8)[:] = _GUARD_BYTE
    assert (arena == _GUARD_BYTE).all(), "wrote outside its buffers"
    return results


def assert_same_bits(actual, expected):
    """Compare lists of buffers. Any NaN equals any other, but -0.0 is not 0.0."""
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if want is None:
            assert got is None
            continue
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        bits = f"u{want.itemsize}"
        with np.errstate(all="ignore"):
            differs = (got.view(bits) != want.view(bits)) & ~(np.isnan(got) & np.isnan(want))
        at = np.flatnonzero(differs)[:5]
        assert not differs.any(), f"buffer {index} ({want.dtype}) at {at}: {got[at]} != {want[at]}"
