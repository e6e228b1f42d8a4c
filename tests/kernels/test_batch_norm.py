"""batch_norm.cu and its launcher: compiled by NVRTC, run on the host under sanitizers, on a GPU."""

import io
import re
import struct
import sys
import weakref
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest

from dpar.kernels import batch_norm, moments
from dpar.kernels.batch_norm import ABSENT, THREADS, WARP, Strided, Typed
from dpar.kernels.table import DTYPES
from tests.kernels import toolkit
from tests.kernels.test_moments import REALS, every_real, hard_ranks

HALVES = DTYPES[:2]
# More than one block, and not a whole number of them.
CHANNELS = THREADS + 3


def as_cupy_passes(arguments):
    return [
        {int: np.int64, float: np.float64}.get(type(each), type(each))(each) for each in arguments
    ]


class HostArray:
    def __init__(self, values):
        self.values = values.copy()
        self.data, self.get = SimpleNamespace(ptr=self.values.ctypes.data), self.values.copy


class HostCupy:
    """As much of CuPy as this file uses. Its kernels are those of batch_norm.cu, on the host."""

    def __init__(self, driver):
        self.driver, self.arrays, self.launches = driver, weakref.WeakSet(), {}

    def asarray(self, values):
        self.arrays.add(array := HostArray(values))
        return array

    def RawModule(self, *, code, name_expressions):
        kernels = {name: partial(self.launch, name) for name in name_expressions}
        return SimpleNamespace(get_function=kernels.__getitem__)

    def launch(self, name, grid, block, args, stream):
        args = self.launches[name] = as_cupy_passes(args)
        arrays = [each.values for each in self.arrays]
        parts = [struct.pack("QQ", each.ctypes.data, len(each)) + each.tobytes() for each in arrays]
        parts += [each.tobytes().ljust(8, b"\0") for each in args]
        command = [self.driver, name, *map(str, (*grid, *block, len(arrays)))]
        output = io.BytesIO(toolkit.run_driver(command, b"".join(parts)))
        for array in arrays:
            output.readinto(array)


class Device:
    """Uploads arrays as bytes, since CuPy may lack a dtype, and keeps them alive."""

    def __init__(self, cupy):
        self.cupy, self._arrays = cupy, {}

    def put(self, values, dtype):
        array = self.cupy.asarray(np.ravel(values).astype(dtype).view(np.uint8))
        self._arrays[array.data.ptr] = array
        return Typed(array.data.ptr, np.dtype(dtype))

    def blank(self, size, dtype):
        return self.put(np.full(size, -77), dtype)

    def get(self, vector):
        return self._arrays[vector.address].get().view(vector.dtype)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder, headers = tmp_path_factory.mktemp("batch_norm"), toolkit.host_header_folders()
    return toolkit.build_for_host("batch_norm_driver.cpp", folder, headers)


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(batch_norm, "_kernels", cache(batch_norm._kernels.__wrapped__))
    if request.param == "host":
        monkeypatch.setitem(sys.modules, "cupy", HostCupy(request.getfixturevalue("driver")))
    import cupy

    return Device(cupy)


def assert_rounded(actual, expected):
    """`actual` is `expected` in its own dtype, or a neighbour of that."""
    eps = {HALVES[0]: 2.0**-10, HALVES[1]: 2.0**-7}.get(actual.dtype) or np.finfo(actual.dtype).eps
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=4 * float(eps), atol=0)


def packed(device, real, count, mean, variance, batches=ABSENT):
    channels = len(mean)
    local = [device.put(each, real).address if count else 0 for each in (mean, variance)]
    sums = device.blank(moments.packed_size(channels, real), np.float64)
    batch_norm.pack_moments(real, channels, count, *local, sums.address, batches)
    return device.get(sums)


def unpacked(device, real, sums, momentum=0.1, running=(ABSENT,) * 2, affine=(ABSENT,) * 2, eps=0):
    channels = (len(sums) - 1) // (moments.packed_size(1, real) - 1)
    statistics = device.blank(4 * channels, real)
    addresses = device.put(sums, np.float64).address, statistics.address
    batch_norm.unpack_moments(real, channels, *addresses, eps, momentum, running, affine)
    return device.get(statistics).reshape(4, channels)


@every_real
@pytest.mark.parametrize("count", [0, 12_345_677])
@np.errstate(all="ignore")
def test_a_rank_packs_the_very_numbers_that_the_cpu_does(device, real, count):
    ((_, mean, variance),) = hard_ranks(real, [count])
    mean, variance = np.resize(mean, CHANNELS), np.resize(variance, CHANNELS)
    batches = device.put([41], np.int64)

    sums = packed(device, real, count, mean, variance, batches)

    np.testing.assert_array_equal(sums, moments.pack(count, mean, variance))
    assert device.get(batches).tolist() == [42]


@every_real
def test_huge_means_of_many_ranks_unpack_as_on_the_cpu(device, real):
    sums = sum(moments.pack(*rank) for rank in hard_ranks(real, [200_003, 1, 0, 131_071] * 16))
    _, mean, variance = moments.unpack(sums, real)

    statistics = unpacked(device, real, sums, eps=1e-20)

    np.testing.assert_array_equal(statistics[[0, 2, 3]], np.broadcast_arrays(mean, 1, 0))
    assert_rounded(statistics[1], (variance + 1e-20) ** -0.5)


@every_real
def test_a_value_that_is_not_finite_spoils_only_its_channel(device, real):
    sums = packed(device, real, 2, [np.inf, np.nan, 1], [np.nan, np.nan, 4])

    statistics = unpacked(device, real, sums)

    np.testing.assert_array_equal(statistics[:2], [[np.inf, np.nan, 1], [np.nan, np.nan, 0.5]])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("real", REALS, ids=["by momentum", "by count"])
def test_a_layers_vectors_may_have_any_dtype(device, real, dtype):
    mean, variance, *vectors = np.random.default_rng(0).integers(1, 99, (6, CHANNELS)) / 8
    on_device = [device.put(each, dtype) for each in vectors]
    momentum = 0.25 if real == REALS[0] else device.put([4], np.int64)
    sums = moments.pack(5, mean.astype(real), variance)

    statistics = unpacked(device, real, sums, momentum, on_device[:2], on_device[2:], eps=0.5)

    assert_rounded(statistics, [mean, (variance + 0.5) ** -0.5, *vectors[2:]])
    assert_rounded(device.get(on_device[0]), 0.75 * vectors[0] + 0.25 * mean)
    assert_rounded(device.get(on_device[1]), 0.75 * vectors[1] + 0.25 * variance * 5 / 4)


@every_real
@pytest.mark.parametrize("count", [0, 1])
def test_under_two_values_leave_the_running_statistics_alone(device, real, count):
    running = [device.put([3], real) for _ in range(2)]
    sums = moments.pack(count, np.zeros(1, real), np.zeros(1))

    statistics = unpacked(device, real, sums, 1, running, eps=4)

    assert statistics.ravel().tolist() == [0, 0.5, 1, 0]
    assert [device.get(each).item() for each in running] == [3, 3]


def strided(device, values, dtype, order):
    """`values` with its axes in that order in memory."""
    laid_out = np.ascontiguousarray(values.transpose(order))
    strides = np.array(laid_out.transpose(np.argsort(order)).strides) // values.itemsize
    return Strided(device.put(laid_out, dtype).address, strides.tolist())


@pytest.mark.parametrize("half", HALVES, ids=str)
@pytest.mark.parametrize(
    ("shape", "parts", "order"),
    [
        ((1, 1, 1), 1, (0, 1, 2)),
        ((50, 5, 7), 1, (0, 1, 2)),
        ((3, 3, 1000), 3, (0, 1, 2)),
        ((9, 2, 64), 2, (0, 2, 1)),
        ((300, 3, 1), 5, (1, 0, 2)),
    ],
    ids=str,
)
def test_16_bit_gradients_are_summed_in_float32(device, half, shape, parts, order):
    """Float32 holds every sum of these values exactly, and 16 bits would overflow or round."""
    random, channels = np.random.default_rng(0), shape[1]
    gradient, input = random.integers(1, 100, shape) * 256.0, random.integers(-8, 9, shape) / 2
    mean = random.integers(-3, 4, channels)
    results = [device.blank(parts * channels, np.float32) for _ in range(2)]

    batch_norm.sum_gradients(
        half, shape, parts, strided(device, gradient, half, order),
        strided(device, input, half, (0, 1, 2)), device.put(mean, np.float32).address,
        *(each.address for each in results),
    )  # fmt: skip

    for result, terms in zip(results, (gradient, gradient * (input - mean[:, None])), strict=True):
        sums = device.get(result).reshape(parts, channels).sum(0, dtype=np.float64)
        np.testing.assert_array_equal(sums, terms.sum((0, 2)))


@every_real
@pytest.mark.parametrize(
    ("parts", "count", "dtype"),
    [(1, 2**33, DTYPES[0]), (11, 7, DTYPES[1]), (2, 7, None), (0, 7, DTYPES[2]), (0, 0, DTYPES[3])],
    ids=str,
)
def test_the_parts_become_means_and_the_parameters_gradients(device, real, parts, count, dtype):
    terms = np.random.default_rng(0).integers(1, 99, (2, parts, CHANNELS))
    sums = [device.put(each, real).address if parts else 0 for each in terms]
    inverse_std = device.put(np.full(CHANNELS, 0.25 if parts else np.nan), real)
    means, one = device.blank(2 * CHANNELS, real), device.blank(1, np.int32)
    gradients = [ABSENT if dtype is None else device.blank(CHANNELS, dtype) for _ in range(2)]

    batch_norm.pack_gradient_sums(
        real, CHANNELS, parts, *sums, inverse_std.address, device.put([count], np.float64).address,
        means.address, one.address, gradients,
    )  # fmt: skip

    total, product = terms.sum(1)
    assert_rounded(device.get(means), np.append(total, product) / max(count, 1))
    assert device.get(one).tolist() == [1]
    if dtype is not None:
        assert_rounded(device.get(gradients[0]), product / 4)
        assert_rounded(device.get(gradients[1]), total)


@pytest.mark.parametrize("channels", [3, 64, 256, 2048, 20_000])
def test_large_activations_get_enough_warps_to_fill_a_gpu(channels):
    warps = channels * batch_norm.parts_for(channels, 2**24 // channels)

    assert warps >= min(4096, 256 * channels)
    assert batch_norm.parts_for(channels, WARP) == 1


@pytest.mark.parametrize("architecture", toolkit.ARCHITECTURES)
def test_compiled_kernels_match_their_launches_and_stay_in_registers(monkeypatch, architecture):
    passed = {}

    def record(name, grid, block, arguments, stream):
        # PTX declares pointers and signed integers as unsigned ones.
        types = {np.int64: "u64", np.int32: "u32", np.float64: "f64"}
        passed[name] = [types[type(each)] for each in as_cupy_passes(arguments)]

    launchers = {key: partial(record, name) for key, name in batch_norm.KERNEL_NAMES.items()}
    monkeypatch.setattr(batch_norm, "_kernels", lambda: launchers)
    pair, activations = (ABSENT, ABSENT), Strided(0, (1, 1, 1))
    for real, half in zip(REALS, HALVES, strict=True):
        batch_norm.pack_moments(real, 1, 1, 0, 0, 0, ABSENT)
        batch_norm.unpack_moments(real, 1, 0, 0, 0, 0, pair, pair)
        batch_norm.sum_gradients(half, (1, 1, 1), 1, activations, activations, 0, 0, 0)
        batch_norm.pack_gradient_sums(real, 1, 1, 0, 0, 0, 0, 0, 0, pair)

    names, headers = batch_norm.KERNEL_NAMES.values(), toolkit.cuda_header_folders()
    kernels = toolkit.compile_for_gpu(batch_norm.SOURCE, names, architecture, headers)

    assert {name: kernel.parameters for name, kernel in kernels.items()} == passed
    for name, kernel in kernels.items():
        assert " 0 bytes stack frame, 0 bytes spill stores" in kernel.report, name
        # Half of an SM's 2,048 threads can then be resident.
        assert int(re.search(r"Used (\d+) registers", kernel.report)[1]) <= 64, name
