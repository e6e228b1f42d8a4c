"""python -m benchmarks.gpu: the kernels, and whole steps beside DDP and SyncBatchNorm."""

import json
from pathlib import Path

import torch

from benchmarks import gpu_kernels
from benchmarks.running import Row, mpiexec, run_section, table


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no CUDA GPU")
    _report("kernels", f"on {torch.cuda.get_device_name()}", gpu_kernels.measure())

    # With one GPU, every contender runs its many-rank path on one rank, and NCCL moves nothing.
    gpus = torch.cuda.device_count()
    launcher = mpiexec(gpus) if gpus > 1 else None
    rows = run_section(launcher or [], "steps", rounds=11, device="cuda")
    _report("steps", f"on {gpus if launcher else 1} rank(s)", rows)


def _report(name: str, setting: str, rows: list[Row]) -> None:
    print(table(f"{name} {setting}", rows), flush=True)
    output = Path(f"runs/benchmarks/gpu_{name}.json")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps({"setting": setting, name: rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
