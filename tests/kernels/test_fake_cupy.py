"""The fake must not offer what the real CuPy lacks, or code could pass here and fail on a GPU."""

import inspect
import re

import numpy as np
import pytest

from tests.support import fake_cupy


def public(owner):
    protocols = ("__enter__", "__exit__", "__cuda_stream__", "__cuda_array_interface__")
    return {
        name: getattr(owner, name)
        for name in vars(owner)
        if not name.startswith("_") or name in protocols
    }


def pairs(fake, real):
    """Walk the fake's modules and classes beside the real ones."""
    for name, value in public(fake).items():
        assert hasattr(real, name), f"{real} has no {name}"
        yield name, value, getattr(real, name)
        if inspect.ismodule(value) or inspect.isclass(value):
            yield from pairs(value, getattr(real, name))


def parameters(real):
    try:
        return list(inspect.signature(real).parameters)
    except ValueError:
        # Cython gives the signature as the docstring's first line.
        return re.findall(r"\w+", real.__doc__.splitlines()[0])


def test_names_constants_and_parameters_are_cupys():
    cupy = pytest.importorskip("cupy")

    found = list(pairs(fake_cupy.modules()["cupy"], cupy))

    assert {"memcpyAsync", "from_external", "get"} <= {name for name, *_ in found}
    for name, fake, real in found:
        if name.startswith("memcpy") and isinstance(fake, int):
            assert fake == real, name
        elif callable(fake) and name not in ("ndarray", "PinnedMemoryPointer", "__exit__"):
            offered = set(inspect.signature(fake).parameters) - {"self"}
            assert not offered or offered <= set(parameters(real)), name


def test_attributes_of_instances_are_cupys():
    cupy = pytest.importorskip("cupy")
    array = fake_cupy.zeros(3)

    for fake, real in [
        (array, cupy.ndarray),
        (array.data, cupy.cuda.MemoryPointer),
        (array.device, cupy.cuda.Device),
        (fake_cupy.Stream(), cupy.cuda.Stream.null),
        (fake_cupy.RawModule(), cupy.RawModule),
    ]:
        assert set(public(fake)) <= set(dir(real))


def test_bytes_travel_through_pinned_memory_and_back(fake):
    source, target = fake.asarray(np.arange(6.0)), fake.empty(6)
    pinned, runtime = fake.cuda.alloc_pinned_memory(48), fake.cuda.runtime

    runtime.memcpyAsync(pinned.ptr, source.data.ptr, 48, runtime.memcpyDeviceToHost, 0)
    np.frombuffer(pinned, np.float64, 6)[:] *= 2
    runtime.memcpyAsync(target.data.ptr, pinned.ptr, 48, runtime.memcpyHostToDevice, 0)

    assert target.get().tolist() == [0, 2, 4, 6, 8, 10]
