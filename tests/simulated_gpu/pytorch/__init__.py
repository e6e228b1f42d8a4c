"""Gives torch `cuda` tensors whose operations run on the simulated GPU."""

import warnings


def install():
    from tests.simulated_gpu.pytorch import copies, cuda_module, registration, shim

    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore"
        )  # A CUDA build of torch warns that its kernels are replaced.
        shim.install()
        registration.install()
    cuda_module.install()
    copies.install()
