"""python -m benchmarks.soak kills|memory: long runs that `make test` has no time for."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.running import mpiexec

_CONFIG = """
data: {name: npz, path: samples.npz, validation_fraction: 0.2}
model: {name: cnn, dropout: 0.2}
batch_size: 64
optimizer: {name: AdamW, lr: 1e-3}
schedule: cosine
device: cpu
report: {curves: false}
"""
_STEPS_AN_EPOCH = 23


def _write_job(folder: Path) -> None:
    images = np.random.default_rng(0).random((1797, 1, 8, 8), np.float32)
    np.savez(folder / "samples.npz", x=images, y=images[:, 0].sum(1).argmax(1))
    (folder / "job.yaml").write_text(_CONFIG)


def _start(folder: Path, name: str, *overrides: str) -> psutil.Popen:
    command = [*(mpiexec(2) or []), sys.executable, "-m", "dpar.train", str(folder / "job.yaml")]
    with (folder / f"{name}.log").open("a") as log:
        return psutil.Popen(
            [*command, f"output={folder / name}", *overrides],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _ranks(job: psutil.Popen) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [each for each in job.children(recursive=True) if "dpar.train" in each.cmdline()]
    return []


def _finish(job: psutil.Popen, folder: Path, name: str) -> tuple[bytes, list[object]]:
    if job.wait(1800):
        raise SystemExit((folder / f"{name}.log").read_text()[-3000:])
    rows = map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())
    timeless = [
        [value for key, value in row.items() if not key.endswith(("_ms", "_s"))] for row in rows
    ]
    return (folder / name / "model.safetensors").read_bytes(), list(timeless)


def kills(folder: Path, count: int) -> None:
    """SIGKILL a random rank at a random moment, run the same command again, and so on."""
    options = [f"epochs={2 * count}", "checkpoint.every_steps=5"]
    chance, checkpoints = random.Random(0), folder / "killed" / "checkpoints"
    moments: Counter[str] = Counter()
    for _ in range(count):
        started, job = time.time(), _start(folder, "killed", *options)
        moment = chance.choices(["start-up", "training", "a save"], [1, 5, 4])[0]
        status = folder / "killed" / "status.json"
        while job.poll() is None and not (
            _ranks(job)
            if moment == "start-up"
            else status.exists() and status.stat().st_mtime > started
        ):
            time.sleep(0.02)
        time.sleep(chance.uniform(0, 2 if moment == "start-up" else 0.3))
        ranks = _ranks(job)
        while moment == "a save" and job.poll() is None and not any(checkpoints.glob("*.partial")):
            time.sleep(0.0002)
        if job.poll() is not None or not ranks:
            raise SystemExit("the job ended by itself:\n" + (folder / "killed.log").read_text())
        (ranks[0] if moment == "a save" else chance.choice(ranks)).kill()
        killed = time.monotonic()
        if not job.wait(10) or psutil.wait_procs(ranks, 10 - (time.monotonic() - killed))[1]:
            raise SystemExit("the job did not fail within 10 s of the kill")
        moments[moment] += 1
        moments["left a half-written checkpoint"] += any(checkpoints.glob("*.partial"))

    results = [
        _finish(_start(folder, name, *options), folder, name) for name in ("killed", "whole")
    ]
    print(f"{count} kills: {dict(moments)}")
    if results[0] != results[1]:
        raise SystemExit("the weights or metrics DIFFER from those of an unbroken run")
    print(f"The weights and all {len(results[0][1])} rows are bit-identical to an unbroken run's.")


def memory(folder: Path, steps: int) -> None:
    job, status = _start(folder, "long", f"epochs={-(-steps // _STEPS_AN_EPOCH)}"), "status.json"
    shown = 0
    while job.poll() is None:
        time.sleep(1)
        with suppress(OSError, psutil.Error):
            step = json.loads((folder / "long" / status).read_text())["step"]
            if step >= shown + steps // 20:
                shown = step
                sizes = ", ".join(f"{each.memory_info().rss / 2**20:.1f}" for each in _ranks(job))
                print(f"step {step}: resident MiB of each rank {sizes}", flush=True)
    _finish(job, folder, "long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("test", choices=["kills", "memory"])
    parser.add_argument("count", nargs="?", type=int, help="kills (100) or steps (20,000)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        _write_job(Path(scratch))
        if arguments.test == "kills":
            kills(Path(scratch), arguments.count or 100)
        else:
            memory(Path(scratch), arguments.count or 20_000)
