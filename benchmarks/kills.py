"""What failures cost, and being ready for them, under dpar.run and under torchrun with DDP.

Each job trains for one period, and then has a rank killed about once a period. The gaps vary, so
that the kills do not keep step with the saves.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import killed_job
from benchmarks.running import ROOT, Row, table

ROWS = ("dpar", "dpar-sharded", "torchrun", "no-failures")
_PERIOD_S = 60.0
_CONFIG = """
model: benchmarks.killed_job:model
data: benchmarks.killed_job:data
callbacks: [benchmarks.killed_job:StepLog]
optimizer: {{name: AdamW, lr: {rate}, fused: true}}
batch_size: {batch_size}
max_steps: 1000000
loader: {{batches_per_epoch: 1000000}}
device: cpu
output: run
"""


class _Step(NamedTuple):
    rank: int
    pid: int
    number: int
    finished_at: float
    is_disturbed: bool  # By a save, or by its writing in the background.


def measure(
    ranks: int, kills: int, rows: Sequence[str] = ROWS, period_s: float = _PERIOD_S
) -> Iterator[Row]:
    """It takes `kills` + 1 periods for each job that is killed, and two for `no-failures`."""
    kills = max(kills, 2)
    for name in rows:
        count = 0 if name == "no-failures" else kills
        with tempfile.TemporaryDirectory() as folder:
            batch_size = ranks * killed_job.BATCH_A_RANK
            config = _CONFIG.format(rate=killed_job.RATE, batch_size=batch_size)
            Path(folder, "job.yaml").write_text(config)
            words = _command(name, ranks, count, period_s)
            steps, times = _run(words, Path(folder), ranks, count, period_s)
        yield {"job": name, **_figures(steps, times)}


def _gaps_s(kills: int, period_s: float) -> list[float]:
    """The time after each kill: 55 to 65 s for a period of 60, and the same for every job.

    The gaps that are measured, from the second on, come in pairs whose mean is the period.
    """
    random = np.random.default_rng(0)
    drawn = random.uniform(-1 / 12, 1 / 12, (kills - 1) // 2)
    measured = random.permutation([*drawn, *-drawn, *[0.0] * ((kills - 1) % 2)])
    return [period_s * (1 + float(each)) for each in (0, *measured)]


def _command(name: str, ranks: int, kills: int, period_s: float) -> list[str]:
    restarts = ["--max-restarts", str(kills)]
    if name == "torchrun":
        return [
            *("torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}", *restarts),
            *("-m", "benchmarks.killed_job", "checkpoint.pt", str(period_s)),
        ]
    shard = ["shard=true"] if name == "dpar-sharded" else []
    return ["dpar.run", "-n", str(ranks), *restarts, "-m", "dpar.train", "job.yaml", *shard]


def _run(
    words: list[str], folder: Path, ranks: int, kills: int, period_s: float
) -> tuple[list[_Step], list[float]]:
    """The steps that were finished, and the times of the kills followed by that of the end."""
    log, output = folder / "steps.log", folder / "output.log"
    log.touch()
    variables = {"STEP_LOG": str(log), "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    with output.open("w") as file:
        job = subprocess.Popen(
            [sys.executable, "-m", *words],
            cwd=folder,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )

    def steps() -> list[_Step]:
        if job.poll() is not None:
            raise RuntimeError(f"{words[0]} ended too early:\n{output.read_text()}")
        lines = map(str.split, log.read_text().split("\n")[:-1])
        return [
            _Step(int(rank), int(pid), int(number), float(at), flag == "True")
            for rank, pid, number, at, flag in lines
        ]

    try:
        while not steps():
            time.sleep(0.5)
        time.sleep(period_s if kills else 2 * period_s)
        times = []
        for kill, gap_s in enumerate(_gaps_s(kills, period_s) if kills else ()):
            pid = next(each.pid for each in reversed(steps()) if each.rank == kill % ranks)
            os.kill(pid, signal.SIGKILL)
            times.append(time.monotonic())
            time.sleep(gap_s)
        return steps(), [*times, time.monotonic()]
    finally:
        job.terminate()
        job.wait()


def _figures(steps: list[_Step], times: list[float]) -> Row:
    """From the second kill on, or else from the first step. A step is useful only once."""
    own = [each for each in steps if each.rank == 0]
    attempts = [list(each) for _, each in groupby(own, lambda step: step.pid)]
    if len(attempts) != len(times):
        raise RuntimeError(f"{len(times) - 1} kills led to {len(attempts)} attempts")
    counted = attempts[2:] or attempts
    pairs = [pair for each in counted for pair in pairwise(each)]
    # Rank 0 writes for as long as any rank does, so its flag tells of all.
    gaps = [b.finished_at - a.finished_at for a, b in pairs if not b.is_disturbed]
    step_s = float(np.mean(gaps))
    repeated = [old[-1].number - new[0].number + 1 for old, new in pairwise(attempts[1:])]
    pauses = [new[0].finished_at - at for at, new in zip(times[1:], attempts[2:], strict=False)]
    # Each kill's loss lies between two moments of the same kind: the last step before a kill.
    first, last = attempts[1][-1] if repeated else own[0], own[-1]
    rate = (last.number - first.number) / (last.finished_at - first.finished_at)
    return {
        "step_ms": 1000 * step_s,
        "useful_steps_a_minute": 60 * rate,
        "useful_percent": 100 * rate * step_s,
        "saves": sum(b.is_disturbed and not a.is_disturbed for a, b in pairs),
        "repeated_mean": float(np.mean(repeated or [0])),
        "repeated_most": max(repeated, default=0),
        "kill_to_next_step_s": float(np.median(pauses or [0])),
        "longest_s": max(pauses, default=0.0),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.kills", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--ranks", type=int, default=2, help="(default: 2)")
    parser.add_argument("--kills", type=int, default=7, help="2 or more (default: 7)")
    parser.add_argument("--period", type=float, default=_PERIOD_S, help="in seconds (default: 60)")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"unknown row {unknown.pop()}; choose from {', '.join(ROWS)}")
    for row in measure(arguments.ranks, arguments.kills, arguments.rows or ROWS, arguments.period):
        print(table("kills", [row]), flush=True)


if __name__ == "__main__":
    main()
