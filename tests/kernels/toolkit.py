"""Compiles and runs the shipped kernels with the parts of CUDA that work without a GPU."""

import os
import re
import shutil
import subprocess
from importlib import metadata, util
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import pytest

ARCHITECTURES = ("sm_80", "sm_90")
# A parameter's type in PTX. A struct is an array of bytes, so it has a length too.
_PARAMETER = r"\.param (?:\.align \d+ )?\.(\w+)[^,\[\n]*(\[\d+\])?"


def wheel_file(distribution, name):
    """The path of a file in an installed wheel. Skips the test if the wheel is absent."""
    try:
        installed = metadata.files(distribution)
    except metadata.PackageNotFoundError:
        pytest.skip(f"{distribution} is not installed: it comes with the dev extra")
    return next(Path(file.locate()) for file in installed if file.match(name))


def cuda_header_folders():
    """Where cuda_fp16.h is: in NVIDIA's wheels for any CUDA release, in conda, or in a toolkit."""
    pathfinder = pytest.importorskip("cuda.pathfinder")
    runtime = pathfinder.find_nvidia_header_directory("cudart")
    if runtime is None:
        pytest.skip("CUDA's headers are not installed: they come with the dev extra")
    return [runtime]


def host_header_folders():
    """The same for g++, which needs more of CUDA's headers than NVRTC does."""
    wheel_file("nvidia-cuda-crt", "crt/host_defines.h")
    wheel_file("nvidia-cuda-cccl", "nv/target")
    return [wheel_file("nvidia-cuda-runtime", "cuda_fp16.h").parent]


def _nvrtc():
    if util.find_spec("cupy") is None:
        pytest.skip("CuPy is not installed: it comes with the dev extra")
    from cupy_backends.cuda.libs import nvrtc

    try:
        nvrtc.getVersion()  # CuPy loads the library on the first call.
    except RuntimeError as error:
        pytest.skip(f"CuPy cannot load NVRTC: {error}")
    return nvrtc


def compile_for_gpu(source, names, architecture, header_folders=()):
    """For each kernel: its PTX, the types of its parameters, and what the assembler said of it."""
    nvrtc = _nvrtc()
    # RawModule cannot compile without a device. These are the options that it would pass.
    options = ("--std=c++17", "-ftz=true", "--device-as-default-execution-space")
    options += (f"-arch={architecture}", *(f"-I{folder}" for folder in header_folders))
    options += ("--ptxas-options=--verbose",)
    if nvrtc.getVersion() >= (12, 9):
        # Where there is a driver, these cache their output, and a hit has no assembler's report.
        options += ("--no-cache",)
    program = nvrtc.createProgram(source, "kernels.cu", (), ())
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
    assert ".func" not in ptx, "code outside the kernels would escape the checks on their PTX"
    return {name: _kernel(symbol, ptx, log) for name, symbol in symbols.items()}


def _kernel(symbol, ptx, log):
    body = ptx.split(f".entry {symbol}(")[1].split(".entry ")[0]
    return SimpleNamespace(
        ptx=body,
        parameters=["".join(each) for each in re.findall(_PARAMETER, body)],
        report=log.split(f"entry function '{symbol}'")[1].split("entry function")[0],
    )


def build_for_host(driver_name, folder, header_folders=()):
    """Build one of the C++ drivers beside this file under the sanitizers, and return its path."""
    if shutil.which("g++") is None:
        pytest.skip("g++ is not installed")
    flags = ["-std=c++17", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags += [f"-I{files('dpar.kernels')}", *(f"-isystem{path}" for path in header_folders)]
    program = folder / "driver"
    subprocess.run(
        ["g++", *flags, Path(__file__).with_name(driver_name), "-o", program], check=True
    )
    return program


def run_driver(command, stdin):
    """What a driver writes to stdout. A sanitizer's report fails the test."""
    finished = subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},
        timeout=60,
    )
    assert finished.returncode == 0, finished.stderr.decode()
    return finished.stdout
