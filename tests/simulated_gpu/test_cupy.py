"""The simulated CuPy must not offer what the real one lacks, or code could pass only here."""

import inspect
import re
from types import SimpleNamespace

import numpy as np
import pytest

from dpar.comm.backends.nccl import DATATYPES, OPERATIONS
from tests.simulated_gpu import cupy as simulated
from tests.simulated_gpu import device, nccl

cupy = pytest.importorskip("cupy")
real_nccl = pytest.importorskip("cupy.cuda.nccl")


def public(owner):
    protocols = ("__enter__", "__exit__", "__cuda_stream__")
    return {
        name: getattr(owner, name)
        for name in vars(owner)
        if not name.startswith("_") or name in protocols
    }


def pairs(ours, real):
    """Walk the simulated modules and classes beside the real ones."""
    for name, value in public(ours).items():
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
    found = list(pairs(simulated.modules()["cupy"], cupy))

    names = {name for name, *_ in found}
    assert {
        "memcpyAsync",
        "from_external",
        "get",
        *DATATYPES.values(),
        *OPERATIONS.values(),
    } <= names
    for name, ours, real in found:
        if isinstance(ours, int):
            assert ours == real, name
        elif callable(ours) and name not in ("ndarray", "__exit__") and "Error" not in name:
            offered = set(inspect.signature(ours).parameters) - {"self"}
            assert not offered or offered <= set(parameters(real)), name


def test_attributes_of_instances_are_cupys():
    array = simulated.zeros(3)

    for ours, real in [
        (array, cupy.ndarray),
        (array.data, cupy.cuda.MemoryPointer),
        (array.device, cupy.cuda.Device),
        (simulated.Stream.null, cupy.cuda.Stream.null),
        (simulated.RawModule(), cupy.RawModule),
    ]:
        assert set(public(ours)) <= set(dir(real))


@pytest.mark.parametrize("name", public(nccl.NcclCommunicator))
def test_nccl_methods_take_the_same_arguments_in_the_same_order(name):
    declared = re.search(r"\((.*?)\)", getattr(real_nccl.NcclCommunicator, name).__doc__)[1]
    real = [parameter.split()[-1] for parameter in declared.split(",")]
    assert real == list(inspect.signature(getattr(nccl.NcclCommunicator, name)).parameters)


def test_a_launch_takes_a_stream_and_any_array_of_one_element():
    """CuPy converts the arguments before it finds that there is no kernel, or no driver."""
    function = cupy.cuda.function.Function.__new__(cupy.cuda.function.Function)
    stream = SimpleNamespace(ptr=0)
    with pytest.raises(RuntimeError, match=r"(?i)cuda_?error"):
        function((1,), (1,), (np.frombuffer(bytes(3840), "V3840"), 1, 1.0), stream=stream)
    with pytest.raises(TypeError, match="size one"):
        function((1,), (1,), (np.zeros(2),), stream=stream)


def test_errors_are_cupys():
    """The monitor counts on a query that returns its status, and on these base classes."""
    runtime = cupy.cuda.runtime
    assert runtime.eventQuery(0) not in (device.SUCCESS, device.NOT_READY)
    assert "cudaErrorNotReady" in str(runtime.CUDARuntimeError(device.NOT_READY))
    assert "cudaErrorLaunchFailure" in str(runtime.CUDARuntimeError(device.LAUNCH_FAILURE))
    assert issubclass(runtime.CUDARuntimeError, RuntimeError)
    assert issubclass(real_nccl.NcclError, RuntimeError)
