"""A strict stand-in for CUDA GPUs, CuPy and NCCL, which runs on the CPU.

    python -m tests.simulated_gpu [--hostile] mpiexec -n 2 python -m dpar.train ... device=cuda

Programs run unchanged: `environment()` makes each Python process install the simulator as it
starts. docs/simulated-gpu.md says what it checks, and what it cannot tell.
"""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
GPU_COUNT = 4


def environment(*, hostile=True, counts=None):
    """Variables for a job on the simulated GPU. Each rank writes its steps' counts to `counts`."""
    paths = [Path(__file__).with_name("site"), ROOT, os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "DPAR_SIMULATED_GPU": "hostile" if hostile else "prompt",
        "DPAR_SIMULATED_GPU_COUNTS": str(counts or ""),
    }


def is_on():
    return bool(os.environ.get("DPAR_SIMULATED_GPU"))
