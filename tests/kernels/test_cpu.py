"""The CPU twin against torch's casts, with a layout worked out from the offsets alone."""

import numpy as np
import torch
from hypothesis import given, settings

from dpar.kernels.table import DTYPES
from tests.kernels.cases import (
    assert_same_bits,
    cases,
    conversion_cases,
    every_flat_dtype,
    every_kernel,
    run,
)

TORCH_DTYPES = dict(
    zip(DTYPES, (torch.float16, torch.bfloat16, torch.float32, torch.float64), strict=True)
)


def convert_with_torch(source, dtype, scale):
    if source.size == 0:
        return np.empty(0, dtype)
    compute = torch.float64 if 8 in (source.itemsize, dtype.itemsize) else torch.float32
    tensor = torch.from_numpy(source.view(np.uint8)).view(TORCH_DTYPES[source.dtype])
    scaled = tensor.to(compute) * torch.tensor(scale, dtype=compute)
    if dtype.itemsize == 2:
        # On some CPUs torch would otherwise round a float64 once, not twice.
        scaled = scaled.float()
    return scaled.to(TORCH_DTYPES[dtype]).view(torch.uint8).numpy().view(dtype)


def run_with_torch(case, kernel):
    *tensors, flat = (None if buffer is None else buffer.copy() for buffer in case.buffers)
    for tensor, offset, count in zip(tensors, case.table.offsets, case.table.counts, strict=True):
        packed = flat[offset : offset + count]
        if kernel == "memcpy_gather":
            packed[:] = 0 if tensor is None else convert_with_torch(tensor, flat.dtype, case.scale)
        elif tensor is not None:
            tensor[:] = convert_with_torch(packed, tensor.dtype, case.scale)
    return [*tensors, flat]


@every_kernel
@settings(max_examples=150)
@given(case=cases())
def test_generated_tables_match_torch(kernel, case):
    assert_same_bits(run(case, kernel), run_with_torch(case, kernel))


@every_kernel
@every_flat_dtype
def test_every_conversion_matches_torch(kernel, flat_dtype):
    for case in conversion_cases(flat_dtype):
        assert_same_bits(run(case, kernel), run_with_torch(case, kernel))
