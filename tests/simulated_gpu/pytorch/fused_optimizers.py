"""torch's fused optimizers: the CPU's kernels, behind the stricter demands of CUDA's."""

import torch

from tests.simulated_gpu.pytorch.operations import Operation, plain_torch

_NUMBERS = ("state_steps", "found_inf", "grad_scale")


def _form(tensor):
    strides = (
        step for length, step in zip(tensor.shape, tensor.stride(), strict=True) if length > 1
    )
    return tensor.dtype, tensor.shape, tuple(strides)


def _check(values):
    lists = [v for name, v in values.items() if isinstance(v, list) and v and name not in _NUMBERS]
    for tensors in zip(*lists, strict=True):
        if len(set(map(_form, tensors))) > 1:
            raise RuntimeError("params, grads and state must have same dtype, device, and layout")
    for name in _NUMBERS:
        value = values.get(name)
        for each in value if isinstance(value, list) else [value]:
            if each is not None and not (each.is_cuda and each.dtype is torch.float32):
                raise RuntimeError(f"the kernel reads {name} as float32 in the device's memory")


def _make_kernel(name):
    operation = Operation(name)

    def kernel(*arguments, **options):
        with plain_torch():
            _check(dict(zip(operation.parameters, arguments, strict=False), **options))
        return operation(*arguments, **options)

    return kernel


KERNELS = {f"_fused_{each}_": _make_kernel for each in ("sgd", "adam", "adamw", "adagrad")}
