"""python -m benchmarks.gpu: the kernels, and whole steps beside DDP and SyncBatchNorm."""

import argparse
import json
import shutil
import traceback
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import gpu_kernels, sharing
from benchmarks.running import Row, mpiexec, run_section, table

Measured = tuple[str, list[Row]]  # The setting, and the rows.


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    output = parser.parse_args().output
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no CUDA GPU")

    sections: dict[str, Callable[[], Measured]] = {"kernels": _kernels, "steps": _steps}
    if torch.cuda.device_count() == 1 and sharing.gpu_backend(2) == "nccl" and mpiexec(2):
        sections["steps_sharing"] = _steps_sharing_a_gpu
    if find_spec("triton") and shutil.which("gcc"):  # Last, since compiling takes the longest.
        sections["steps_compiled"] = partial(_steps, "compiled")
    failed = []
    for name, measure in sections.items():
        try:
            _report(output, name, *measure())
        except Exception:
            traceback.print_exc()
            failed.append(name)
    if failed:
        raise SystemExit(f"These benchmarks failed: {', '.join(failed)}")


def _kernels() -> Measured:
    return f"on {torch.cuda.get_device_name()}", gpu_kernels.measure()


def _steps(section: str = "steps") -> Measured:
    # With one GPU, every contender runs its many-rank path on one rank, and NCCL moves nothing.
    gpus = torch.cuda.device_count()
    launcher = mpiexec(gpus) if gpus > 1 else None
    rows = run_section(launcher or [], section, rounds=11, device="cuda")
    return f"on {gpus if launcher else 1} rank(s)", rows


def _steps_sharing_a_gpu() -> Measured:
    """Its worth is that each contender's result is checked after real sums over NCCL."""
    launcher = [*(mpiexec(2) or []), *sharing.WRAPPER]
    rows = run_section(launcher, "steps", rounds=3, only=["small resnet"], device="cuda")
    return "on 2 ranks that SHARE ONE GPU over loopback sockets: not the speed of 2 GPUs", rows


def _report(folder: Path, name: str, setting: str, rows: list[Row]) -> None:
    print(table(f"{name} {setting}", rows), flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"setting": setting, name: rows}, indent=1)
    (folder / f"gpu_{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
