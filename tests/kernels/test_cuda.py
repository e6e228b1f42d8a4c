"""CudaKernels' own code, against the fake CuPy."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

from dpar.kernels.cuda import ALIGNMENT, CHUNK_ELEMENTS, THREADS, CudaKernels
from dpar.kernels.table import SegmentTable
from tests.kernels.cases import assert_same_bits, cases, every_kernel, run
from tests.support import fake_cupy

FLOAT32 = np.dtype(np.float32)


def make_kernels(counts):
    dtypes = [FLOAT32] * len(counts)
    table = SegmentTable(counts, dtypes, chunk_elements=CHUNK_ELEMENTS, alignment=ALIGNMENT)
    return CudaKernels(table, FLOAT32)


def calls(kind):
    return [call for call in fake_cupy.calls if call.kind == kind]


@pytest.fixture
def flat(fake):
    array = fake.zeros(2 * CHUNK_ELEMENTS, FLOAT32)
    yield array.data.ptr


@pytest.fixture
def lists(fake):
    """Ten different address lists for one tensor of five elements."""
    tensors = [fake.zeros(5, FLOAT32) for _ in range(10)]
    yield [[tensor.data.ptr] for tensor in tensors]


@every_kernel
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(case=cases())
def test_generated_tables_match_the_twin(fake, kernel, case):
    assert_same_bits(run(case, kernel, CudaKernels, fake), run(case, kernel))


@every_kernel
def test_one_launch_with_the_c_types_of_the_signature(fake, flat, kernel):
    kernels, tensor = make_kernels([CHUNK_ELEMENTS + 1, 0, 3]), fake.zeros(3, FLOAT32)

    getattr(kernels, kernel)([0, 0, tensor.data.ptr], flat, 2)

    assert not calls("wait")
    (launch,) = calls("launch")
    assert (launch.name, launch.grid, launch.block) == (f"{kernel}<float>", (3,), (THREADS,))
    chunks, addresses, flat_argument, scale = launch.args
    assert chunks.get().tobytes() == kernels.table.chunks.tobytes()
    assert (addresses.dtype, addresses.get().tolist()) == (np.uint64, [0, 0, tensor.data.ptr])
    assert (type(flat_argument), flat_argument) == (np.uint64, flat)
    assert (type(scale), scale) == (np.float64, 2.0)


@pytest.mark.parametrize("counts", [[], [0, 0]])
def test_a_table_without_chunks_launches_nothing(fake, counts):
    kernels = make_kernels(counts)

    kernels.memcpy_gather([0] * len(counts), 0)
    kernels.memcpy_scatter([0] * len(counts), 0)

    assert not fake_cupy.calls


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

    assert [launch.args[1].get().tolist() for launch in calls("launch")] == lists[:2]


def test_a_launch_reads_only_what_its_own_stream_uploaded(fake, flat, lists):
    kernels, streams = make_kernels([5]), [fake.cuda.Stream(), fake.cuda.Stream()] * 3

    for stream in streams:
        # A new wrapper each time, as a caller on torch's streams makes.
        with fake.cuda.Stream.from_external(stream):
            kernels.memcpy_gather(lists[0], flat)

    uploaded_on = {upload.array: upload.stream for upload in calls("upload")}
    assert len(uploaded_on) == 4
    for launch, stream in zip(calls("launch"), streams, strict=True):
        assert launch.stream == uploaded_on[launch.args[0]] == uploaded_on[launch.args[1]] == stream


def test_the_default_streams_of_two_devices_share_nothing(fake, flat, lists):
    kernels = make_kernels([5])

    for device in (0, 1):
        with fake.cuda.Device(device):
            kernels.memcpy_gather(lists[0], flat)

    devices = [[array.device.id for array in launch.args[:2]] for launch in calls("launch")]
    assert devices == [[0, 0], [1, 1]]


def test_importing_loads_neither_cupy_nor_torch():
    code = "import sys, dpar.kernels.cuda; print({'cupy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
