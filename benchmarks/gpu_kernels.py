"""Times memcpy_gather and memcpy_scatter against a plain device copy and torch's own packing."""

import json
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.shapes import Shape, gpt2_shapes, resnet50_shapes
from dpar.kernels.cuda import ALIGNMENT, CHUNK_ELEMENTS, CudaKernels
from dpar.kernels.table import SegmentTable

Call = Callable[[], object]

ROUNDS = 15
CALLS_PER_ROUND = 10
# About 30 ms: time for the host to queue a whole round before the device starts on it.
HEAD_START_CYCLES = 50_000_000
COPY = "device copy"


def measure() -> list[dict[str, object]]:
    """One row for each model, operation and contender, on float32 gradients.

    `device_ms` is the median time on the GPU, and `host_ms` the time to queue one call.
    `share_of_copy` is bandwidth as a fraction of one device-to-device copy of the same bytes.
    """
    import cupy

    rows = []
    with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
        for model, shapes in (("ResNet-50", resnet50_shapes()), ("GPT-2", gpt2_shapes())):
            rows += _measure_model(model, shapes)
    return rows


def _measure_model(model: str, shapes: list[Shape]) -> list[dict[str, object]]:
    generator = torch.Generator("cuda").manual_seed(0)
    tensors = [torch.randn(shape, device="cuda", generator=generator).view(-1) for shape in shapes]
    counts, addresses = [len(t) for t in tensors], [t.data_ptr() for t in tensors]
    float32 = np.dtype(np.float32)
    table = SegmentTable(
        counts, [float32] * len(counts), chunk_elements=CHUNK_ELEMENTS, alignment=ALIGNMENT
    )
    kernels = CudaKernels(table, float32)

    expected = torch.cat(tensors)
    dense = expected.clone()
    flat = expected.new_zeros(table.flat_elements)
    slots = [flat[at : at + n] for at, n in zip(table.offsets.tolist(), counts, strict=True)]

    # Each contender with what it writes. Gathers come first, and fill what the scatters read.
    copy = (lambda: dense.copy_(expected), [dense])
    operations: dict[str, dict[str, tuple[Call, list[torch.Tensor]]]] = {
        "gather": {
            COPY: copy,
            "dpar": (lambda: kernels.memcpy_gather(addresses, flat.data_ptr()), slots),
            "torch._foreach_copy_": (lambda: torch._foreach_copy_(slots, tensors), slots),
            "torch.cat": (lambda: torch.cat(tensors, out=dense), [dense]),
        },
        "scatter": {
            COPY: copy,
            "dpar": (lambda: kernels.memcpy_scatter(addresses, flat.data_ptr()), tensors),
            "torch._foreach_copy_": (lambda: torch._foreach_copy_(tensors, slots), tensors),
            "torch.split_with_sizes_copy": (
                lambda: torch.split_with_sizes_copy(dense, counts, out=tensors),
                tensors,
            ),
        },
    }

    rows: list[dict[str, object]] = []
    for operation, contenders in operations.items():
        for name, (call, outputs) in contenders.items():
            torch._foreach_zero_(outputs)
            call()
            if not torch.equal(torch.cat(outputs), expected):
                raise RuntimeError(f"{name} gave a wrong {operation} of {model}'s gradients")
        rounds = [
            {name: _time_ms(call) for name, (call, _) in contenders.items()} for _ in range(ROUNDS)
        ]
        copy_ms = statistics.median(times[COPY][0] for times in rounds)
        for name in contenders:
            device_ms, host_ms = zip(*(times[name] for times in rounds), strict=True)
            median_ms = statistics.median(device_ms)
            rows.append(
                {
                    "model": model,
                    "operation": operation,
                    "contender": name,
                    "device_ms": median_ms,
                    "device_ms_min": min(device_ms),
                    "device_ms_max": max(device_ms),
                    "host_ms": statistics.median(host_ms),
                    # Every byte is read once and written once.
                    "gb_per_s": 2 * expected.nbytes / median_ms / 1e6,
                    "share_of_copy": copy_ms / median_ms,
                }
            )
    return rows


def _time_ms(call: Call) -> tuple[float, float]:
    """Device and host time of one call, measured so that neither includes the other."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    began = time.perf_counter()
    for _ in range(CALLS_PER_ROUND):
        call()
    host_ms = (time.perf_counter() - began) * 1000
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS_PER_ROUND, host_ms / CALLS_PER_ROUND


if __name__ == "__main__":
    for row in measure():
        print(json.dumps(row))
