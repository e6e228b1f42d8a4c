"""What NVRTC makes of the shipped memcpy.cu under CuPy's options. Needs no GPU."""

import re
from types import SimpleNamespace

import pytest

from dpar.kernels import cuda
from dpar.kernels.table import DTYPES
from tests.kernels.toolkit import wheel_file

WIDE = r"\.global\.(?:v4\.[a-z]32|v2\.[a-z]64)"


@pytest.fixture(scope="module", params=["sm_80", "sm_90"])
def kernels(request):
    """Each kernel's PTX, and what the assembler said of it."""
    wheel_file("nvidia-cuda-nvrtc", "libnvrtc.so.*")
    wheel_file("nvidia-cuda-runtime", "cuda_fp16.h")
    core = pytest.importorskip("cupy._core.core")
    from cupy_backends.cuda.libs import nvrtc

    # RawModule cannot compile without a device. These are the options that it would pass.
    options = core.assemble_cupy_compiler_options(())
    options += ("-ftz=true", f"-arch={request.param}", "--device-as-default-execution-space")
    # Where there is a driver, NVRTC caches its output, and a hit would skip the assembler's report.
    options += ("--ptxas-options=--verbose", "--no-cache")
    names = [name for dtype in DTYPES for name in cuda.kernel_names(dtype)]
    program = nvrtc.createProgram(cuda.SOURCE, "memcpy.cu", (), ())
    try:
        for name in names:
            nvrtc.addNameExpression(program, name)
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
        ptx, log = nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program)
        symbols = {name: nvrtc.getLoweredName(program, name) for name in names}
    finally:
        nvrtc.destroyProgram(program)
    assert "warning" not in log
    assert ".func" not in ptx, "code outside the kernels would escape the checks below"
    return {
        name: SimpleNamespace(
            ptx=ptx.split(f".entry {symbol}(")[1].split(".entry ")[0],
            report=log.split(f"entry function '{symbol}'")[1].split("entry function")[0],
        )
        for name, symbol in symbols.items()
    }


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
        assert re.findall(r"\.param \.(\w+)", kernel.ptx) == ["u64", "u64", "u64", "f64"], name
        assert re.search(r"\.maxntid (\d+)", kernel.ptx)[1] == str(cuda.THREADS), name
