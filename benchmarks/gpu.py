"""python -m benchmarks.gpu: the kernels, and whole steps beside DDP and SyncBatchNorm."""

import json
from pathlib import Path

import torch

from benchmarks import gpu_kernels
from benchmarks.running import mpiexec, run_section, table


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no CUDA GPU")
    results = {"kernels": gpu_kernels.measure()}
    print(table(f"kernels on {torch.cuda.get_device_name()}", results["kernels"]), flush=True)

    # With one GPU, every contender runs its many-rank path on one rank, and NCCL moves nothing.
    gpus = torch.cuda.device_count()
    launcher = mpiexec(gpus) if gpus > 1 else None
    results["steps"] = run_section(launcher or [], "steps", rounds=11, device="cuda")
    print(table(f"steps on {gpus if launcher else 1} rank(s)", results["steps"]))

    output = Path("runs/benchmarks/gpu.json")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
