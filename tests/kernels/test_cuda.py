"""CudaKernels' own code, on the simulated GPU."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

from dpar.kernels.cuda import ALIGNMENT, CHUNK_ELEMENTS, THREADS, CudaKernels
from dpar.kernels.table import SegmentTable
from tests.kernels.cases import assert_same_bits, cases, every_kernel, run
from tests.simulated_gpu import counts as counted
from tests.simulated_gpu import device, memory
from tests.simulated_gpu.cupy import modules

FLOAT32 = np.dtype(np.float32)


def make_kernels(counts):
    dtypes = [FLOAT32] * len(counts)
    table = SegmentTable(counts, dtypes, chunk_elements=CHUNK_ELEMENTS, alignment=ALIGNMENT)
    return CudaKernels(table, FLOAT32)


def calls(name):
    return [launch for launch in device.latest_launches if launch.name.startswith(name)]


def uploaded(address):
    return memory.block_at(address).uploaded


@pytest.fixture
def cupy(monkeypatch):
    """The simulated CuPy, in place of the real one for one test."""
    for name, module in modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    device.latest_launches.clear()
    return sys.modules["cupy"]


@pytest.fixture
def flat(cupy):
    array = cupy.zeros(2 * CHUNK_ELEMENTS, FLOAT32)
    yield array.data.ptr


@pytest.fixture
def lists(cupy):
    """Ten different address lists for one tensor of five elements."""
    tensors = [cupy.zeros(5, FLOAT32) for _ in range(10)]
    yield [[tensor.data.ptr] for tensor in tensors]


@every_kernel
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(case=cases())
def test_generated_tables_match_the_twin(cupy, kernel, case):
    assert_same_bits(run(case, kernel, CudaKernels, cupy), run(case, kernel))


@every_kernel
def test_one_launch_with_the_c_types_of_the_signature(cupy, flat, kernel):
    kernels, tensor = make_kernels([CHUNK_ELEMENTS + 1, 0, 3]), cupy.zeros(3, FLOAT32)
    waits = counted.current.host_synchronisations

    getattr(kernels, kernel)([0, 0, tensor.data.ptr], flat, 2)

    assert counted.current.host_synchronisations == waits
    (launch,) = calls("memcpy")
    grid, block, (chunks, addresses, flat_argument, scale) = launch.details
    assert (launch.name, grid, block) == (f"{kernel}<float>", (3,), (THREADS,))
    assert uploaded(chunks).tobytes() == kernels.table.chunks.tobytes()
    addresses = uploaded(addresses)
    assert (addresses.dtype, addresses.tolist()) == (np.uint64, [0, 0, tensor.data.ptr])
    assert (type(flat_argument), flat_argument) == (np.uint64, flat)
    assert (type(scale), scale) == (np.float64, 2.0)


@pytest.mark.parametrize("counts", [[], [0, 0]])
def test_a_table_without_chunks_launches_nothing(cupy, counts):
    kernels = make_kernels(counts)

    kernels.memcpy_gather([0] * len(counts), 0)
    kernels.memcpy_scatter([0] * len(counts), 0)

    assert not device.latest_launches


def test_a_list_of_the_wrong_length_is_refused(flat):
    with pytest.raises(ValueError, match="1 addresses for 2 tensors"):
        make_kernels([5, 5]).memcpy_gather([0], flat)


@pytest.mark.parametrize(("scattered", "uploads"), [(0, 2), (1, 3)])
def test_steady_lists_are_uploaded_once(flat, lists, scattered, uploads):
    kernels = make_kernels([5])

    for _ in range(5):
        kernels.memcpy_gather(list(lists[0]), flat)
        kernels.memcpy_scatter(tuple(lists[scattered]), flat)

    assert len(calls("upload")) == uploads


def test_a_list_that_keeps_changing_does_not_evict_a_steady_one(flat, lists):
    kernels = make_kernels([5])

    for addresses in lists[1:]:
        kernels.memcpy_gather(addresses, flat)
        kernels.memcpy_scatter(lists[0], flat)

    assert len(calls("upload")) == 1 + len(lists)


def test_old_lists_are_not_kept_for_ever(flat, lists):
    kernels = make_kernels([5])

    for addresses in [*lists, lists[0]]:
        kernels.memcpy_gather(addresses, flat)

    assert len(calls("upload")) == 1 + len(lists) + 1


def test_a_list_changed_in_place_does_not_disturb_an_earlier_launch(flat, lists):
    kernels, addresses = make_kernels([5]), list(lists[0])

    kernels.memcpy_gather(addresses, flat)
    addresses[:] = lists[1]
    kernels.memcpy_gather(addresses, flat)

    assert [uploaded(launch.details.args[1]).tolist() for launch in calls("memcpy")] == lists[:2]


def test_a_launch_reads_only_what_its_own_stream_uploaded(cupy):
    """Reading another stream's upload would be reported as a race."""
    kernels, streams = make_kernels([5]), [cupy.cuda.Stream(), cupy.cuda.Stream()]
    tensor, flats = cupy.zeros(5, FLOAT32), [cupy.zeros(64, FLOAT32) for _ in streams]

    for stream, flat in [*zip(streams, flats, strict=True)] * 3:
        # A new wrapper each time, as a caller on torch's streams makes.
        with cupy.cuda.Stream.from_external(stream):
            kernels.memcpy_gather([tensor.data.ptr], flat.data.ptr)

    first, second = (stream.ptr for stream in streams)
    assert [upload.stream.handle for upload in calls("upload")] == [first, first, second, second]
    assert [launch.stream.handle for launch in calls("memcpy")] == [first, second] * 3


def test_the_default_streams_of_two_devices_share_nothing(cupy):
    kernels = make_kernels([5])

    for index in (0, 1):
        with cupy.cuda.Device(index):
            flat = cupy.zeros(64, FLOAT32)
            kernels.memcpy_gather([0], flat.data.ptr)

    assert [upload.stream.device for upload in calls("upload")] == [0, 0, 1, 1]


def test_importing_loads_neither_cupy_nor_torch():
    code = "import sys, dpar.kernels.cuda; print({'cupy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
