"""CudaKernels and memcpy.cu on real hardware."""

import pytest
import torch
from hypothesis import given

from dpar.kernels.cuda import ALIGNMENT, CHUNK_ELEMENTS, CudaKernels
from dpar.kernels.table import DTYPES, SegmentTable
from tests import simulated_gpu
from tests.kernels.cases import (
    assert_same_bits,
    cases,
    conversion_cases,
    crowded_cases,
    every_flat_dtype,
    every_kernel,
    run,
)

pytestmark = pytest.mark.gpu

FLOAT16, BFLOAT16, FLOAT32, _ = DTYPES


@pytest.fixture(scope="module")
def cupy():
    import cupy

    return cupy


def make_kernels(counts, dtype, flat_dtype):
    dtypes = [dtype] * len(counts)
    table = SegmentTable(counts, dtypes, chunk_elements=CHUNK_ELEMENTS, alignment=ALIGNMENT)
    return CudaKernels(table, flat_dtype)


def stall(stream):
    """Keep a stream busy for about half a second, and return the event that ends the stall."""
    if simulated_gpu.is_on():
        pytest.skip("the simulated GPU has no clock")
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**9)
    return stream.record_event()


@every_kernel
@given(case=cases())
def test_generated_tables_match_the_twin(cupy, kernel, case):
    assert_same_bits(run(case, kernel, CudaKernels, cupy), run(case, kernel))


@every_kernel
@every_flat_dtype
def test_every_conversion_matches_the_twin(cupy, kernel, flat_dtype):
    for case in conversion_cases(flat_dtype):
        assert_same_bits(run(case, kernel, CudaKernels, cupy), run(case, kernel))


@every_kernel
def test_more_tensors_than_a_launch_holds_match_the_twin(cupy, kernel):
    for case in crowded_cases():
        for window in (None, 0, 1, case.table.windows - 1):
            actual = run(case, kernel, CudaKernels, cupy, window)
            assert_same_bits(actual, run(case, kernel, window=window))


def test_a_tensor_of_more_than_2_to_the_31_elements(cupy):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of free GPU memory")
    # The period is prime, so an offset that wraps lands on another value. bfloat16 holds them all.
    period = torch.arange(1, 252, dtype=torch.float16, device="cuda")
    rows = 2**31 // len(period) + 1000
    large = torch.empty(rows, len(period), dtype=torch.float16, device="cuda").copy_(period)
    small = -period
    kernels = make_kernels([large.numel(), len(small)], FLOAT16, BFLOAT16)
    flat = torch.zeros(kernels.table.flat_elements, dtype=torch.bfloat16, device="cuda")
    addresses = [large.data_ptr(), small.data_ptr()]

    def repeats(tensor, row):
        return all(bool((part == row.to(part.dtype)).all()) for part in tensor.split(2**20))

    stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream())
    kernels.memcpy_gather(addresses, flat.data_ptr(), 2.0, stream=stream)
    kernels.memcpy_scatter(addresses, flat.data_ptr(), 2.0, stream=stream)

    assert repeats(flat[: large.numel()].view_as(large), 2 * period)
    assert repeats(flat[int(kernels.table.offsets[1]) :][: len(small)], -2 * period)
    assert repeats(large, 4 * period)
    assert repeats(small, -4 * period)


def test_calls_with_new_addresses_queue_behind_a_busy_stream_without_waiting(cupy):
    stream = torch.cuda.Stream()
    cupy_stream = cupy.cuda.Stream.from_external(stream)
    sources = torch.randn(20, 1024, device="cuda")
    flats, targets = torch.empty_like(sources), torch.empty_like(sources)

    # Loading a kernel or growing a pool may wait for the device, so neither is left to the second
    # round.
    spare = [cupy.cuda.alloc_pinned_memory(8) for _ in range(4)]
    del spare
    for _ in range(2):
        kernels = make_kernels([1024], FLOAT32, FLOAT32)
        targets.zero_()
        torch.cuda.synchronize()
        stalled = stall(stream)
        for source, flat, target in zip(sources, flats, targets, strict=True):
            kernels.memcpy_gather([source.data_ptr()], flat.data_ptr(), 2.0, stream=cupy_stream)
            kernels.memcpy_scatter([target.data_ptr()], flat.data_ptr(), stream=cupy_stream)
        ran_early = bool(targets.any())
        waited = stalled.query()
        stream.synchronize()
        # Every launch was queued, and its arguments dropped, before the first kernel ran.
        assert torch.equal(targets, 2 * sources)

    assert not waited
    assert not ran_early


def test_a_stream_does_not_depend_on_uploads_queued_on_another(cupy):
    busy, idle = torch.cuda.Stream(), torch.cuda.Stream()
    source, flats = torch.randn(1024, device="cuda"), torch.zeros(2, 1024, device="cuda")
    kernels = make_kernels([1024], FLOAT32, FLOAT32)
    torch.cuda.synchronize()

    stall(busy)
    for stream, flat in zip((busy, idle), flats, strict=True):
        with cupy.cuda.Stream.from_external(stream):
            kernels.memcpy_gather([source.data_ptr()], flat.data_ptr())
    torch.cuda.synchronize()

    assert torch.equal(flats, source.expand(2, -1))
