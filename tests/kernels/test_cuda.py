"""CudaKernels' own code, on the simulated GPU."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

from dpar.kernels import cuda
from dpar.kernels.cuda import ALIGNMENT, CHUNK_ELEMENTS, TENSORS_A_LAUNCH, THREADS, CudaKernels
from dpar.kernels.table import SegmentTable
from tests.kernels.cases import assert_same_bits, cases, crowded_cases, every_kernel, run
from tests.simulated_gpu import counts as counted
from tests.simulated_gpu import device, graphs, memory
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
def test_more_tensors_than_a_launch_holds_match_the_twin(cupy, kernel):
    for case in crowded_cases():
        for window in (None, 0, 1, case.table.windows - 1):
            actual = run(case, kernel, CudaKernels, cupy, window)
            assert_same_bits(actual, run(case, kernel, window=window))


@pytest.mark.parametrize(("extra", "grids"), [(0, [1]), (1, [1, 1])])
def test_a_second_launch_comes_only_when_the_first_is_full(cupy, flat, extra, grids):
    counts = [0] * (TENSORS_A_LAUNCH - 1) + [5] * (1 + extra)

    make_kernels(counts).memcpy_gather([0] * len(counts), flat)

    assert [launch.details.grid for launch in calls("memcpy")] == [(each,) for each in grids]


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
    assert np.frombuffer(addresses, np.uint64)[:3].tolist() == [0, 0, tensor.data.ptr]
    assert (flat_argument.itemsize, flat_argument) == (8, flat)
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


def test_only_the_first_launch_uploads_or_enters_a_block(cupy, flat, lists):
    kernels, stream = make_kernels([5]), cupy.cuda.Stream()
    counted.end_step()

    for addresses in lists:
        kernels.memcpy_gather(addresses, flat, stream=stream)
        kernels.memcpy_scatter(tuple(addresses), flat, window=0, stream=stream)

    assert (counted.current.uploads, counted.current.cupy_blocks) == (1, 1)
    assert {launch.stream.handle for launch in calls("upload") + calls("memcpy")} == {stream.ptr}


def test_a_steady_launch_makes_five_calls(cupy, flat, lists):
    kernels, stream, made = make_kernels([5]), cupy.cuda.Stream(), []
    kernels.memcpy_gather(lists[0], flat, stream=stream)

    def note(frame, event, function):
        # The frame is the callee's for a Python function, and the caller's for a built-in.
        if event in ("call", "c_call") and frame.f_code.co_filename == cuda.__file__:
            made.append(function or frame.f_code.co_name)

    sys.setprofile(note)
    try:
        kernels.memcpy_gather(lists[1], flat, stream=stream)
    finally:
        sys.setprofile(None)

    assert 0 < len(made) <= 5, made


def test_a_graph_can_hold_a_launch_once_its_stream_has_the_table(cupy):
    kernels, stream = make_kernels([2]), cupy.cuda.Stream()
    tensor, flat = cupy.asarray(np.array([1, 2], FLOAT32)), cupy.zeros(2, FLOAT32)

    def captured():
        graph = graphs.Graph(stream._queue(), graphs.GLOBAL_CAPTURE)
        try:
            kernels.memcpy_gather([tensor.data.ptr], flat.data.ptr, stream=stream)
        finally:
            graph.end()
        return graph

    with pytest.raises(RuntimeError, match="on the capturing stream first"):
        captured()
    kernels.memcpy_gather([0], flat.data.ptr, stream=stream)
    graph = captured()
    assert flat.get().tolist() == [0, 0]
    graph.replay(stream._queue())
    assert flat.get().tolist() == [1, 2]


def test_a_list_changed_in_place_does_not_disturb_an_earlier_launch(flat, lists):
    kernels, addresses = make_kernels([5]), list(lists[0])

    kernels.memcpy_gather(addresses, flat)
    addresses[:] = lists[1]
    kernels.memcpy_gather(addresses, flat)

    passed = [np.frombuffer(launch.details.args[1], np.uint64) for launch in calls("memcpy")]
    assert [each[:1].tolist() for each in passed] == lists[:2]


def test_a_launch_reads_only_what_its_own_stream_uploaded(cupy):
    """Reading another stream's upload would be reported as a race."""
    kernels, streams = make_kernels([5]), [cupy.cuda.Stream(), cupy.cuda.Stream()]
    tensor, flats = cupy.zeros(5, FLOAT32), [cupy.zeros(64, FLOAT32) for _ in streams]

    for stream, flat in [*zip(streams, flats, strict=True)] * 3:
        # A new wrapper each time, as a caller on torch's streams makes.
        with cupy.cuda.Stream.from_external(stream):
            kernels.memcpy_gather([tensor.data.ptr], flat.data.ptr)

    first, second = (stream.ptr for stream in streams)
    assert [upload.stream.handle for upload in calls("upload")] == [first, second]
    assert [launch.stream.handle for launch in calls("memcpy")] == [first, second] * 3


def test_the_default_streams_of_two_devices_share_nothing(cupy):
    kernels = make_kernels([5])

    for index in (0, 1):
        with cupy.cuda.Device(index):
            flat = cupy.zeros(64, FLOAT32)
            kernels.memcpy_gather([0], flat.data.ptr)

    assert [upload.stream.device for upload in calls("upload")] == [0, 1]


def test_importing_loads_neither_cupy_nor_torch():
    code = "import sys, dpar.kernels.cuda; print({'cupy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
