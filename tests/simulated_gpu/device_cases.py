"""Programs that break one rule of CUDA each, and their corrections. test_rules.py runs them."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
import torch
from torch import nn

from dpar.kernels import nans
from tests.simulated_gpu import counts, driver, memory, streams, violations
from tests.simulated_gpu.violations import Violation


@pytest.fixture(autouse=True)
def no_violation_is_left():
    yield
    torch.cuda.synchronize()
    assert not violations.take()


@contextmanager
def reported(pattern):
    with pytest.raises(Violation, match=f"(?s){pattern}"):
        yield
    assert len(violations.take()) == 1


def settled(*shape):
    tensor = torch.ones(shape, device="cuda")
    torch.cuda.synchronize()
    return tensor


def test_host_and_device_tensors_do_not_mix():
    x = settled(3)
    assert x.is_cuda and (x + torch.tensor(2.0)).tolist() == [3, 3, 3]
    for other in (torch.ones(3), torch.ones(3, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    with pytest.raises(TypeError, match="cuda:0"):
        x.numpy()
    with pytest.raises(TypeError, match=r"\.get\(\)"):
        np.asarray(cupy.zeros(3))


def test_backward_runs_on_a_device_thread_and_the_forwards_stream():
    x, side, seen = settled(3).requires_grad_(), torch.cuda.Stream(), []
    with torch.cuda.stream(side):
        y = x * 2
        y.register_hook(lambda _: seen.extend([threading.get_ident(), torch.cuda.current_stream()]))
        loss = y.sum()
    torch.cuda.current_stream().wait_stream(side)
    loss.backward()
    assert seen[0] != threading.get_ident() and seen[1] == side
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("first", "second", "pattern"),
    [
        ("zero_", "sum", "write on the default stream by zero_.*read on stream .* by sum"),
        ("sum", "zero_", "read on the default stream by sum.*write on stream .* by zero_"),
        ("zero_", "neg_", "write on the default stream by zero_.*write on stream .* by neg"),
    ],
)
def test_a_race_names_both_accesses(first, second, pattern):
    x = settled(8)
    getattr(x[:5], first)()
    places = r"(?=.*device_cases.py:\d+.*\n.*device_cases.py:\d+)"
    with torch.cuda.stream(torch.cuda.Stream()), reported(places + pattern):
        getattr(x[4:], second)()


def test_two_reads_or_separate_ranges_are_no_race():
    x, y = settled(8), settled(8)
    x.sum(), y[:4].zero_()
    with torch.cuda.stream(torch.cuda.Stream()):
        x.sum(), y[4:].zero_()


def test_order_passes_through_a_third_stream_and_ends_where_the_event_was_recorded():
    x, y, second, third = settled(4), settled(4), torch.cuda.Stream(), torch.cuda.Stream()
    x.zero_()
    second.wait_stream(torch.cuda.current_stream())
    y.zero_()
    third.wait_stream(second)
    with torch.cuda.stream(third):
        x.sum()
        with reported("a race"):
            y.sum()


def test_torch_and_cupy_share_their_streams():
    side = torch.cuda.Stream()
    array = cupy.zeros(4)
    with cupy.cuda.Stream.from_external(side):
        with reported("a race"):
            array.get()
        side.wait_stream(torch.cuda.current_stream())
        assert not array.get().any()


@pytest.mark.parametrize("next_length", [4096, 100])
@pytest.mark.parametrize("recorded", [False, True])
def test_memory_is_reused_early_without_record_stream(recorded, next_length):
    x, side = settled(4096), torch.cuda.Stream()
    with torch.cuda.stream(side):
        x.sum()
    if recorded:
        x.record_stream(side)
    del x
    with nullcontext() if recorded else reported("freed and reused"):
        torch.zeros(next_length, device="cuda")


def test_a_resized_storage_keeps_its_first_bytes_and_frees_its_block():
    x, side = settled(4096), torch.cuda.Stream()
    x.untyped_storage().resize_(2 * x.nbytes)
    assert x.sum().item() == 4096
    with torch.cuda.stream(side):
        x.sum()
    x.untyped_storage().resize_(0)
    with reported("freed and reused"):
        torch.zeros(2 * 4096, device="cuda")


def test_a_query_orders_only_once_it_says_yes():
    x, side = settled(4), torch.cuda.Stream()
    with torch.cuda.stream(side):
        x.zero_()
    if streams.shared.hostile:
        assert not side.query()
        with reported("a race"):
            x.sum()
    assert side.query() and x.sum().item() == 0


def test_only_dense_tensors_have_record_stream():
    with pytest.raises(NotImplementedError, match="record_stream"):
        torch.eye(2).to_sparse().cuda().record_stream(torch.cuda.Stream())


def test_pinned_memory_is_left_alone_under_a_copy():
    pinned, pageable = torch.ones(4).pin_memory(), torch.ones(4)
    copy = pageable.to("cuda", non_blocking=True)
    pageable.zero_()
    assert copy.tolist() == [1] * 4
    pinned.to("cuda", non_blocking=True)
    pinned.zero_()
    with reported("read of pinned memory.*host's write"):
        torch.cuda.synchronize()


def test_a_download_arrives_late_on_hostile_streams():
    pinned = torch.zeros(4).pin_memory()
    pinned.copy_(settled(4), non_blocking=True)
    assert pinned.tolist() == [0 if streams.shared.hostile else 1] * 4
    torch.cuda.synchronize()
    assert pinned.tolist() == [1] * 4


def test_hostile_streams_run_only_the_work_that_is_waited_for():
    x = settled(4)
    with torch.cuda.stream(torch.cuda.Stream()):
        x.mul_(2)
    assert torch.ones(4, device="cuda").sum().item() == 4
    assert memory.contents(x.data_ptr(), 1, "f4")[0] == (1 if streams.shared.hostile else 2)


def test_unset_memory_holds_nan():
    assert torch.empty(7777, device="cuda").isnan().all()


def test_a_kernel_may_not_leave_its_allocation():
    source, target, runtime = cupy.zeros(4), cupy.zeros(8), cupy.cuda.runtime
    with reported("past the end"):
        runtime.memcpyAsync(target.data.ptr, source.data.ptr, 64, runtime.memcpyDeviceToDevice, 0)


def restore_nans():
    """A kernel that takes two addresses and an int64."""
    names = nans.kernel_names(4)
    return cupy.RawModule(code=nans.SOURCE, name_expressions=names).get_function(names[1])


def test_a_kernel_runs_on_the_stream_that_it_is_given():
    values, marks = cupy.zeros(4, "f4"), cupy.asarray(np.array([0, 1, 0, 1], "u1"))
    torch.cuda.synchronize()
    handle = torch.cuda.Stream().cuda_stream
    side = cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    count = np.array([2])
    restore_nans()((1,), (32,), (values.data.ptr, marks, count), stream=side)
    count[0] = 4  # The launch has its own copy.
    with reported("a race"):
        values.get()
    side.synchronize()
    assert np.isnan(values.get()).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("count", "pattern"),
    [
        (np.int32(4), "takes int64 where it was given int32"),
        (4.0, "takes int64 where it was given float64"),
        (np.zeros(1, "V4081"), "4097 bytes of arguments"),
    ],
)
def test_arguments_must_fit_the_kernel(count, pattern):
    with reported(pattern):
        restore_nans()((1,), (32,), (cupy.zeros(4, "f4"), cupy.zeros(4, "u1"), count))


@pytest.mark.parametrize("relaxed", [False, True])
def test_a_query_on_another_thread_spoils_a_capture(relaxed):
    event = cupy.cuda.get_current_stream().record()

    def query():
        mode = ctypes.c_int(2 if relaxed else 0)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        cupy.cuda.runtime.eventQuery(event.ptr)

    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            thread = threading.Thread(target=query)
            thread.start()
            thread.join()

    if relaxed:
        capture()
    else:
        with pytest.raises(RuntimeError, match="invalidated by an event query"):
            capture()


@pytest.mark.parametrize(
    ("block", "opens", "cupys_device"),
    [
        (lambda: cupy.cuda.Device(1), True, 0),
        (lambda: torch.cuda.stream(torch.cuda.Stream(1)), True, 0),
        (lambda: torch.cuda.device(1), False, 1),
    ],
    ids=["cupy.cuda.Device", "torch.cuda.stream", "torch.cuda.device"],
)
def test_going_back_to_a_device_opens_its_context(block, opens, cupys_device):
    def enter_and_leave():
        driver.has_context[0] = False
        with block():
            assert cupy.cuda.runtime.getDevice() == torch.cuda.current_device() == 1
        return driver.has_context[0], cupy.cuda.runtime.getDevice(), torch.cuda.current_device()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(enter_and_leave).result() == (opens, cupys_device, 0)


def test_a_step_is_counted():
    weight = nn.Parameter(settled(256))
    end_step = torch.optim.SGD([weight]).step
    end_step()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        (weight.detach().view(2, -1) * 2).sum().item()
    end_step()
    # The product's 1024 bytes, and a block of 512 for its sum.
    assert counts.steps[-1] == counts.Counts(9, 3, peak_memory=before + 1024 + 512)


def test_the_hosts_work_is_counted():
    counts.end_step()
    side, other = torch.cuda.Stream(), cupy.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())  # torch makes an event for this.
    other.record()
    with cupy.cuda.Device(0), cupy.cuda.Stream.from_external(side):
        array, pinned = cupy.asarray(np.ones(2)), cupy.cuda.alloc_pinned_memory(16)
    runtime = cupy.cuda.runtime
    runtime.memcpyAsync(array.data.ptr, pinned.ptr, 16, runtime.memcpyHostToDevice, side.stream_id)
    torch.ones(2).cuda().clone().cpu()
    side.synchronize()
    now = counts.current
    assert (now.events_created, now.streams_created, now.uploads, now.cupy_blocks) == (2, 2, 3, 2)
