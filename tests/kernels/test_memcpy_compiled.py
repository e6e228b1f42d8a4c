"""What NVRTC makes of the shipped memcpy.cu under CuPy's options. Needs no GPU."""

import re

import pytest

from dpar.kernels import cuda
from dpar.kernels.table import DTYPES
from tests.kernels.toolkit import ARCHITECTURES, compile_for_gpu, cuda_header_folders

WIDE = r"\.global\.(?:v4\.[a-z]32|v2\.[a-z]64)"


@pytest.fixture(scope="module", params=ARCHITECTURES)
def kernels(request):
    names = [name for dtype in DTYPES for name in cuda.kernel_names(dtype)]
    return compile_for_gpu(cuda.SOURCE, names, request.param, cuda_header_folders())


def test_every_dtype_has_four_16_byte_loads_in_flight_then_16_byte_stores(kernels):
    for name, kernel in kernels.items():
        accesses = "".join(
            {"ld": "L", "st": "S"}[operation] if re.fullmatch(WIDE, kind) else "-"
            for operation, kind in re.findall(r"\b(ld|st)(\.[\w.]+)", kernel.ptx)
        )
        assert len(re.findall("LLLLS", accesses)) == len(DTYPES), f"{name}: {accesses}"


def test_subnormals_are_not_flushed(kernels):
    for name, kernel in kernels.items():
        assert "cvt." in kernel.ptx, name
        assert ".ftz" not in kernel.ptx, name


def test_nothing_spills_to_local_memory(kernels):
    for name, kernel in kernels.items():
        assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in kernel.report
        assert ".local" not in kernel.ptx, name


def test_registers_leave_room_for_six_blocks_on_an_sm(kernels):
    for name, kernel in kernels.items():
        registers = int(re.search(r"Used (\d+) registers", kernel.report)[1])
        assert 6 * cuda.THREADS * registers <= 65536, name


def test_signature_and_block_size_are_those_that_are_launched(kernels):
    for name, kernel in kernels.items():
        assert kernel.parameters == ["u64", f"b8[{8 * cuda.TENSORS_A_LAUNCH}]", "u64", "f64"], name
        assert re.search(r"\.maxntid (\d+)", kernel.ptx)[1] == str(cuda.THREADS), name
