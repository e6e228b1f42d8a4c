"""python -m benchmarks.soak kills|memory: long runs that `make test` has no time for."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks import soak_rank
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
# Its schedule does not depend on the epochs, since those are only chosen after the last kill.
_KILLED_JOB = [
    "model={name: 'benchmarks.soak_rank:model'}",
    "schedule={name: ExponentialLR, gamma: 0.9995}",
    "checkpoint={every_steps: 3, keep: 1, window_mib: 8}",
]


def _write_job(folder: Path) -> None:
    images = np.random.default_rng(0).random((1797, 1, 8, 8), np.float32)
    np.savez(folder / "samples.npz", x=images, y=images[:, 0].sum(1).argmax(1))
    (folder / "job.yaml").write_text(_CONFIG)


def _start(folder: Path, name: str, *overrides: str, **order: object) -> psutil.Popen:
    command = [
        *(mpiexec(2) or []),
        sys.executable,
        "-m",
        soak_rank.__name__,
        str(folder / "job.yaml"),
    ]
    with (folder / f"{name}.log").open("a") as log:
        return psutil.Popen(
            [*command, f"output={folder / name}", *overrides],
            env={**os.environ, soak_rank.ORDER: json.dumps(order)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )


def _ranks(job: psutil.Popen) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [
            each
            for each in job.children(recursive=True)
            if each.cmdline()[2:3] == [soak_rank.__name__]
        ]
    return []


def _rows(output: Path) -> list[dict[str, object]]:
    return list(map(json.loads, (output / "metrics.jsonl").read_text().splitlines()))


def _finish(job: psutil.Popen, folder: Path, name: str) -> tuple[bytes, list[object]]:
    if job.wait(1800):
        raise SystemExit((folder / f"{name}.log").read_text()[-3000:])
    rows = _rows(folder / name)
    timeless = [
        [value for key, value in row.items() if not key.endswith(("_ms", "_s"))] for row in rows
    ]
    return (folder / name / "model.safetensors").read_bytes(), list(timeless)


def kills(folder: Path, count: int) -> None:
    """SIGKILL a rank, run the same command again, and so on: half unsharded, and half sharded."""
    with ThreadPoolExecutor() as pool:
        halves = [pool.submit(_kills_of_one_job, folder, count // 2, s) for s in (False, True)]
        for half in as_completed(halves):
            if error := half.exception():
                print(error, flush=True)  # Now, since the other half may take an hour.
                raise SystemExit(1)


def _kills_of_one_job(folder: Path, count: int, shard: bool) -> None:
    name, chance = f"shard-{shard}", random.Random(shard)
    options, moments = [*_KILLED_JOB, f"shard={shard}"], Counter[str]()
    for done in range(1, count + 1):
        moments[_kill_once(folder, name, options, chance)] += 1
        if done % 50 == 0:
            print(f"shard={shard}: {done} kills so far", flush=True)
    options.append(f"epochs={len(_rows(folder / name)) + 2}")
    runs = (name, f"{name}-unbroken")
    killed, unbroken = (_finish(_start(folder, run, *options), folder, run) for run in runs)
    print(f"shard={shard}: {moments.total()} kills, in {dict(moments)}")
    if killed != unbroken:
        raise SystemExit("the weights or metrics DIFFER from those of an unbroken run")
    if "is damaged" in (folder / f"{name}.log").read_text():
        raise SystemExit("a kill left a DAMAGED checkpoint")
    if leftovers := list((folder / name / "checkpoints").glob("job-*")):
        raise SystemExit(f"{leftovers} was not cleared away")
    rows = len(killed[1])
    print(f"The weights and all {rows} rows are bit-identical to an unbroken run's.", flush=True)


def _kill_once(folder: Path, name: str, options: list[str], chance: random.Random) -> str:
    """Returns what the rank was doing."""
    [moment] = chance.choices(["start-up", "training", *soak_rank.PHASES], [1, 3, 4, 4, 4, 4])
    report, status = folder / f"{name}.killed", folder / name / "status.json"
    report.unlink(missing_ok=True)
    rank = 0 if moment == "clean-up" else chance.randrange(2)
    order = {"phase": moment, "rank": rank, "seed": chance.random(), "report": str(report)}
    started, job = time.time(), _start(folder, name, *options, "epochs=1000000", **order)

    def wait_until(is_time: Callable[[], object]) -> None:
        while not is_time():
            if (job.poll() is not None and not is_time()) or time.time() > started + 300:
                job.kill()
                log = (folder / f"{name}.log").read_text()[-3000:]
                raise SystemExit(f"the job ended or hung before its kill:\n{log}")
            time.sleep(0.05)

    wait_until(lambda: len(_ranks(job)) >= 2)
    ranks = _ranks(job)
    if moment in soak_rank.PHASES:
        wait_until(report.exists)
    else:
        if moment == "training":
            wait_until(lambda: status.exists() and status.stat().st_mtime > started)
        time.sleep(chance.uniform(0, 2 if moment == "start-up" else 0.3))
        chance.choice(ranks).kill()
    killed = time.monotonic()
    if not job.wait(10) or psutil.wait_procs(ranks, 10 - (time.monotonic() - killed))[1]:
        raise SystemExit("the job did not fail within 10 s of the kill")
    return report.read_text() if report.exists() else moment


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
