"""The functions of libcuda.so.1 that dpar calls through ctypes."""

import ctypes
import os

from tests.simulated_gpu import GPU_COUNT

NAME = "simulated GPU"
_NO_DEVICE = 100

# For each visible GPU, whether this process has opened a context there. torch's shim shares it.
has_context = (ctypes.c_bool * GPU_COUNT)()


def visible():
    """The numbers of the host's GPUs that this process sees."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return list(range(GPU_COUNT))
    return [int(each) for each in listed.split(",") if each.isdigit() and int(each) < GPU_COUNT]


def cuInit(flags):
    return 0 if visible() else _NO_DEVICE


def cuDriverGetVersion(version):
    version._obj.value = 13010
    return 0


def cuDeviceGetCount(count):
    count._obj.value = len(visible())
    return 0


def cuDeviceGet(device, index):
    device._obj.value = index
    return 0


def cuDeviceGetUuid_v2(identity, device):
    identity.raw = bytes([visible()[device.value] + 1]) * 16
    return 0


def cuDeviceGetName(name, length, device):
    name.value = NAME.encode()
    return 0


def cuDevicePrimaryCtxGetState(device, flags, active):
    flags._obj.value, active._obj.value = 0, has_context[device.value]
    return 0


def cuThreadExchangeStreamCaptureMode(mode):
    from tests.simulated_gpu.graphs import this_thread

    mode._obj.value, this_thread.capture_mode = this_thread.capture_mode, mode._obj.value
    return 0
