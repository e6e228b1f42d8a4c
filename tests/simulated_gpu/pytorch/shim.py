"""Builds and loads shim.cpp, and acts on what it writes to its journal."""

import ctypes
import fcntl
import hashlib
import subprocess
from pathlib import Path

import torch

from tests.simulated_gpu import ROOT, device, driver, memory, streams

_FREE, _RECORD_EVENT, _WAIT_FOR_EVENT, _DESTROY_EVENT, _RECORD_STREAM = range(5)


def build():
    """The library for this source and this torch. The first caller compiles it."""
    source, home = Path(__file__).with_name("shim.cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + f"{torch.__version__}{home}".encode())
    path = ROOT / "build" / "simulated-gpu" / f"shim-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{home}/include"]
                command += [source, f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
                subprocess.run([*command, "-o", path.with_suffix(".part")], check=True)
                path.with_suffix(".part").rename(path)
    return path


library = ctypes.PyDLL(build())
library.next_entry.restype = ctypes.c_bool
library.get_stream.restype = ctypes.c_int64
_entry = (ctypes.c_int64 * 4)()
_events = {}


def hide_from_compiler(function):
    """torch.compile would trace the simulator's Python, where a GPU has none."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def current_stream(index):
    return streams.find(index, library.get_stream(index))


def _read_journal():
    while library.next_entry(_entry):
        kind, subject, index, handle = _entry
        if kind == _FREE:
            memory.free(subject)
        elif kind == _RECORD_EVENT:
            _events[subject] = streams.find(index, handle).point()
        elif kind == _WAIT_FOR_EVENT:
            streams.find(index, handle).wait_for(_events[subject])
        elif kind == _DESTROY_EVENT:
            del _events[subject]
        elif kind == _RECORD_STREAM:
            memory.block_at(subject).recorded_streams.add(streams.find(index, handle))


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
@hide_from_compiler
@streams.locked
def _allocate(nbytes):
    try:
        return memory.allocate(nbytes, current_stream(library.get_torch_device()), "torch").start
    except MemoryError:
        return None


def install():
    distance, contexts = ctypes.c_int64(memory.TO_BACKING), driver.has_context
    library.install(len(driver.visible()), distance, _allocate, contexts, device.current())
    for index in range(len(driver.visible())):
        library.set_callback_stream(index, ctypes.c_int64(streams.create(index).handle))
    device.current, device.make_current = library.get_cuda_device, library.set_cuda_device
    streams.before_each_call.append(_read_journal)
