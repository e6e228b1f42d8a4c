"""The double is worth something only while it matches the installed CuPy."""

import re

import pytest

from dpar.comm.backends.nccl import DATATYPES, OPERATIONS
from tests.support import fake_nccl

nccl = pytest.importorskip("cupy.cuda.nccl")


def test_constants_match():
    assert nccl.available
    assert {name: getattr(nccl, name) for name in fake_nccl.CONSTANTS} == fake_nccl.CONSTANTS
    assert {*DATATYPES.values(), *OPERATIONS.values()} <= set(fake_nccl.CONSTANTS)
    assert callable(nccl.get_unique_id) and issubclass(nccl.NcclError, RuntimeError)


@pytest.mark.parametrize(
    "name", [name for name in vars(fake_nccl.NcclCommunicator) if name[0] != "_"]
)
def test_methods_take_the_same_arguments_in_the_same_order(name):
    declared = re.search(r"\((.*?)\)", getattr(nccl.NcclCommunicator, name).__doc__)[1]
    code = getattr(fake_nccl.NcclCommunicator, name).__code__
    real = [parameter.split()[-1] for parameter in declared.split(",")]
    assert real == list(code.co_varnames[: code.co_argcount])
