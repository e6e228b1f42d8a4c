"""The shipped memcpy.cu, built for the host under the sanitizers, against the CPU twin."""

import io
import struct

import numpy as np
import pytest
from hypothesis import given

from dpar.kernels import cuda
from dpar.kernels.cpu import CpuKernels
from dpar.kernels.table import DTYPES, SegmentTable
from tests.kernels.cases import (
    KERNELS,
    Case,
    assert_same_bits,
    cases,
    conversion_cases,
    crowded_cases,
    every_flat_dtype,
    every_kernel,
    random_values,
    run,
)
from tests.kernels.toolkit import build_for_host, run_driver, wheel_file


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    wheel_file("nvidia-cuda-crt", "crt/host_defines.h")
    wheel_file("nvidia-cuda-cccl", "nv/target")
    headers = wheel_file("nvidia-cuda-runtime", "cuda_fp16.h").parent
    return build_for_host("host_driver.cpp", tmp_path_factory.mktemp("memcpy"), [headers])


def run_on_host(driver, case, kernel, skipped_bytes=None):
    plan, present = cuda.LaunchPlan(case.table), [b for b in case.buffers if b is not None]
    launches = [
        (*grid, first_chunk, tensors.start, tensors.stop - tensors.start)
        for grid, first_chunk, tensors, _ in plan.launches(None)
    ]
    layouts = [
        (0, 0, 0, 0) if buffer is None else (1, shift, skipped, buffer.nbytes)
        for buffer, shift, skipped in zip(
            case.buffers, case.shifts, skipped_bytes or [0] * len(case.buffers), strict=True
        )
    ]
    codes = KERNELS.index(kernel), DTYPES.index(case.flat_dtype)
    sizes = cuda.THREADS, len(plan.chunks), len(launches), len(layouts) - 1
    call = struct.pack("6qd", *codes, *sizes, case.scale)
    arrays = plan.chunks, np.array(launches, np.int64), np.array(layouts, np.int64), *present
    output = io.BytesIO(run_driver([driver], call + b"".join(a.tobytes() for a in arrays)))
    return [
        None if buffer is None else np.frombuffer(output.read(buffer.nbytes), buffer.dtype)
        for buffer in case.buffers
    ]


@every_kernel
@given(case=cases())
def test_generated_tables_match_the_twin(driver, kernel, case):
    assert_same_bits(run_on_host(driver, case, kernel), run(case, kernel))


@every_kernel
@every_flat_dtype
def test_every_conversion_matches_the_twin(driver, kernel, flat_dtype):
    for case in conversion_cases(flat_dtype):
        assert_same_bits(run_on_host(driver, case, kernel), run(case, kernel))


@every_kernel
@every_flat_dtype
@pytest.mark.parametrize("flat_shift", [0, 8])
def test_every_length_of_tail_matches_the_twin(driver, kernel, flat_dtype, flat_shift):
    rng = np.random.default_rng(0)
    counts, dtypes = np.repeat(np.arange(18), 5), [*DTYPES, flat_dtype] * 18
    table = SegmentTable(counts, dtypes, chunk_elements=cuda.CHUNK_ELEMENTS, alignment=8)
    tensors = [random_values(rng, *tensor) for tensor in zip(counts, dtypes, strict=True)]
    tensors[4::5] = [None] * 18
    flat = random_values(rng, table.flat_elements, flat_dtype)
    case = Case(table, 1 / 3, [*tensors, flat], [0] * len(tensors) + [flat_shift])

    assert_same_bits(run_on_host(driver, case, kernel), run(case, kernel))


@every_kernel
def test_more_tensors_than_a_launch_holds_match_the_twin(driver, kernel):
    for case in crowded_cases():
        assert_same_bits(run_on_host(driver, case, kernel), run(case, kernel))


@every_kernel
@pytest.mark.parametrize("far", [2**31, 2**32])
def test_offsets_beyond_32_bits(driver, kernel, far):
    """Only the last window of the flat buffer is run, and only its memory exists."""
    rng = np.random.default_rng(0)
    float16, bfloat16, float32, float64 = DTYPES
    table = SegmentTable(
        [far + 9001, 70, 50], [bfloat16, float64, float16], chunk_elements=2**20, alignment=8
    )
    twin = CpuKernels(table, float32)
    table.chunks = table.chunks[table.chunks["flat_offset"] >= far]
    buffers = [
        random_values(rng, 9001, bfloat16),
        random_values(rng, 70, float64),
        None,
        random_values(rng, table.flat_elements - far, float32),
    ]
    skipped_bytes = [far * bfloat16.itemsize, 0, 0, far * float32.itemsize]

    actual = run_on_host(driver, Case(table, 0.5, buffers, [0] * 4), kernel, skipped_bytes)

    addresses = [buffers[0].ctypes.data - skipped_bytes[0], buffers[1].ctypes.data, 0]
    move_window = twin.gather_window if kernel == "memcpy_gather" else twin.scatter_window
    with np.errstate(all="ignore"):
        move_window(addresses, far // table.chunk_elements, buffers[-1], 0.5)
    assert_same_bits(actual, buffers)


@every_kernel
def test_the_sanitizer_catches_an_overrun_of_one_element(driver, kernel):
    table = SegmentTable([10], DTYPES[:1], chunk_elements=64)
    case = Case(table, 1.0, [np.ones(9, np.float16), np.ones(10, np.float32)], [0, 0])

    with pytest.raises(AssertionError, match="AddressSanitizer"):
        run_on_host(driver, case, kernel)
