"""nans.cu and its launcher: compiled by NVRTC, run on the host under sanitizers, and on a GPU."""

import ctypes
import sys
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest

from dpar.kernels import nans
from dpar.kernels.table import DTYPES
from tests.kernels.cases import random_values
from tests.kernels.toolkit import ARCHITECTURES, build_for_host, compile_for_gpu, run_driver

GRID = nans.MAX_BLOCKS * nans.THREADS
C_SIZES = {"<unsigned short>": 2, "<unsigned int>": 4, "<unsigned long long>": 8}

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


class HostCupy:
    """As much of CuPy as this file uses. Its kernels are those of nans.cu, built for the host."""

    def __init__(self, driver):
        self.driver, self.modules, self.launches = driver, 0, []

    def asarray(self, array):
        copy = array.copy()
        return SimpleNamespace(data=SimpleNamespace(ptr=copy.ctypes.data), get=copy.copy)

    def RawModule(self, *, code, name_expressions):
        self.modules += 1
        kernels = {name: partial(self.launch, name) for name in name_expressions}
        return SimpleNamespace(get_function=kernels.__getitem__)

    def launch(self, name, grid, block, args):
        self.launches.append((name, args))
        values, marks, count, *rest = map(int, args)
        size = count * C_SIZES[name[name.index("<") :]]
        command = [self.driver, name, *map(str, (0, *grid, *block, count, *rest))]
        output = run_driver(
            command, ctypes.string_at(values, size) + ctypes.string_at(marks, count)
        )
        ctypes.memmove(values, output, size)
        ctypes.memmove(marks, output[size:], count)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return build_for_host("nans_driver.cpp", tmp_path_factory.mktemp("nans"))


@pytest.fixture
def no_kernels_yet(monkeypatch):
    """Keeps one CuPy's kernels from the tests that use another."""
    monkeypatch.setattr(nans, "_kernels", cache(nans._kernels.__wrapped__))


@pytest.fixture
def host(driver, monkeypatch, no_kernels_yet):
    cupy = HostCupy(driver)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return cupy


def telling_values(dtype):
    """Every pattern of 16 bits. Of more: each bit set and cleared in zero, infinity and NaN."""
    bits = np.dtype(f"u{dtype.itemsize}")
    if dtype.itemsize == 2:
        return np.arange(2**16, dtype=bits).view(dtype)
    most = np.finfo(dtype).max
    edges = np.array([0.0, most, np.inf, np.nan], dtype)
    edges = np.append(np.append(edges, -edges).view(bits), np.array(np.iinfo(bits).max, bits))
    flips = np.array([0, *(1 << bit for bit in range(8 * dtype.itemsize))], bits)
    return np.bitwise_xor.outer(edges, flips).ravel().view(dtype)


def is_nan(values):
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return np.isnan(values)


def call(cupy, function, values, marks):
    """The values and the marks after one call. They cross as bytes, since CuPy may lack a dtype."""
    on_device = [cupy.asarray(array.view(np.uint8)) for array in (values, marks)]
    function(*(array.data.ptr for array in on_device), len(values), values.dtype)
    return on_device[0].get().view(values.dtype), on_device[1].get()


def check_both_kernels(cupy, values):
    after, marks = call(cupy, nans.mark_nans, values, np.full(len(values), 0xA5, np.uint8))
    np.testing.assert_array_equal(marks, is_nan(values).astype(np.uint8))
    assert after.tobytes() == values.tobytes()

    # Another rank's NaN may stand where this one has any value at all.
    for marked in (np.arange(len(values)) % 3 == 0, np.arange(len(values)) % 3 != 0):
        after, marks = call(cupy, nans.restore_nans, values, marked.astype(np.uint8))
        assert is_nan(after[marked]).all()
        assert len(np.unique(after[marked].view(f"u{values.itemsize}"))) <= 1
        assert after[~marked].tobytes() == values[~marked].tobytes()
        np.testing.assert_array_equal(marks, marked)


@every_dtype
def test_exactly_the_nans_are_marked_and_exactly_the_marked_become_nan(host, dtype):
    check_both_kernels(host, telling_values(dtype))


@every_dtype
@pytest.mark.parametrize("count", [1, nans.THREADS + 1, 2 * GRID + 1])
def test_counts_smaller_and_larger_than_the_grid(host, dtype, count):
    check_both_kernels(host, random_values(np.random.default_rng(count), count, dtype))


@pytest.mark.parametrize("far", [2**31, 2**32])
def test_indices_beyond_32_bits(driver, far):
    """Only the last block of a very large grid is run, and only its memory exists."""
    mark, restore = nans.kernel_names(2)
    last = far // nans.THREADS
    launch = [str(number) for number in (last, last + 1, nans.THREADS, far + 2)]
    values = np.array([np.nan, 1], np.float16).tobytes()

    assert run_driver([driver, mark, *launch, str(0x7C00)], values + b"\7\7") == values + b"\1\0"
    restored = run_driver([driver, restore, *launch], values + b"\0\1")
    assert is_nan(np.frombuffer(restored, np.float16, 2)).all()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_signatures_are_those_that_are_launched(host, monkeypatch, architecture):
    for dtype in DTYPES:
        for function in (nans.mark_nans, nans.restore_nans):
            call(host, function, np.ones(1, dtype), np.ones(1, np.uint8))
    monkeypatch.undo()  # NVRTC comes from the real CuPy.

    kernels = compile_for_gpu(nans.SOURCE, {name for name, _ in host.launches}, architecture)

    assert len(kernels) == 2 * len(C_SIZES)
    for name, args in host.launches:
        # PTX declares pointers and signed integers as unsigned ones.
        passed = [{np.uint64: "u64", np.int64: "u64"}[type(arg)] for arg in args]
        assert kernels[name].parameters == passed, name


def test_a_count_of_0_launches_nothing(host):
    nans.mark_nans(0, 0, 0, DTYPES[0])
    nans.restore_nans(0, 0, 0, DTYPES[0])

    assert host.launches == []


def test_each_module_is_compiled_once(host):
    for function in (nans.mark_nans, nans.restore_nans) * 2:
        call(host, function, np.ones(1, np.float32), np.ones(1, np.uint8))

    assert (host.modules, len(host.launches)) == (1, 4)


@pytest.mark.gpu
@every_dtype
def test_on_a_gpu(no_kernels_yet, dtype):
    import cupy

    check_both_kernels(cupy, telling_values(dtype))
    check_both_kernels(cupy, random_values(np.random.default_rng(0), 2 * GRID + 1, dtype))
