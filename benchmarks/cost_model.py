"""Predicts a step's time on several hosts from quantities measured apart from it."""

import math
from typing import NamedTuple

from benchmarks.running import Row


class Link(NamedTuple):
    latency_ms: float
    bytes_per_ms: float

    def allreduce_ms(self, nbytes: float, ranks: int, messages: float = 1) -> float:
        """Reduce-scatter and allgather by halving and doubling."""
        rounds = 2 * math.ceil(math.log2(ranks))
        return (
            messages * rounds * self.latency_ms
            + 2 * (ranks - 1) / ranks * nbytes / self.bytes_per_ms
        )


class Step(NamedTuple):
    compute_ms: float
    backward_ms: float  # The part of compute_ms that a transfer can hide behind.
    gradient_bytes: float
    bucket_bytes: float


def step_ms(step: Step, local_ms: float, link: Link, hosts: int, stale: bool = False) -> float:
    """`local_ms` is the work inside a host: packing, and the first level of the reduction."""
    if hosts == 1:
        return step.compute_ms + local_ms
    buckets = math.ceil(step.gradient_bytes / step.bucket_bytes)
    wire_ms = link.allreduce_ms(step.gradient_bytes, hosts, buckets)
    if stale:
        return max(step.compute_ms, wire_ms) + local_ms
    # The first bucket cannot leave before it is computed, nor the last arrive before backward ends.
    hidden_ms = min(wire_ms, step.backward_ms) * (1 - 1 / buckets)
    return step.compute_ms + local_ms + wire_ms - hidden_ms


def fit_link(allreduce_rows: list[Row]) -> Link:
    """From the smallest and the largest allreduce between two hosts."""
    rows = [row for row in allreduce_rows if row["contender"] == "dpar"]
    small, large = rows[0], rows[-1]
    rate = (large["bytes"] - small["bytes"]) / (large["ms"] - small["ms"])
    return Link(small["ms"] / 2, rate)


def check(network_rows: list[Row], link: Link, local_ms_per_byte: float) -> list[Row]:
    floors = {r["workload"]: r["ms"] for r in network_rows if r["contender"] == "no communication"}
    checked = []
    for row in network_rows:
        if row["contender"].startswith("dpar"):
            nbytes, floor_ms = 4 * row["parameters"], floors[row["workload"]]
            share = 0.5 if row["contender"].endswith("16") else 1
            step = Step(floor_ms, floor_ms / 2, share * nbytes, share * (2 << 20))
            predicted = step_ms(
                step, local_ms_per_byte * nbytes, link, 2, "stale" in row["contender"]
            )
            checked.append(
                {
                    "workload": row["workload"],
                    "contender": row["contender"],
                    "measured_ms": row["ms"],
                    "predicted_ms": predicted,
                    "error_percent": 100 * (predicted / row["ms"] - 1),
                }
            )
    return checked


# Assumptions, not measurements: round figures for hosts of eight A100-class GPUs.
_GPUS_A_HOST = 8
_INSIDE_HOST = Link(latency_ms=0.003, bytes_per_ms=200e6)
_COPY_BYTES_PER_MS = 700e6
_NETWORKS = {"25 Gbit/s": Link(0.03, 0.9 * 25e6 / 8), "200 Gbit/s": Link(0.005, 0.9 * 200e6 / 8)}
_JOBS = {
    "ResNet-50, 80 ms a step": Step(80, 50, 4 * 25.6e6, 25 << 20),
    "GPT-2, 120 ms a step": Step(120, 75, 4 * 124e6, 25 << 20),
}


def projection() -> list[Row]:
    """Weak-scaling efficiency: compute time as a share of step time, with a fixed batch a GPU."""
    rows = []
    for job, step in _JOBS.items():
        local_ms = 2 * step.gradient_bytes / _COPY_BYTES_PER_MS
        local_ms += _INSIDE_HOST.allreduce_ms(step.gradient_bytes, _GPUS_A_HOST)
        for network, link in _NETWORKS.items():
            row: Row = {"job": job, "network": network}
            for gpus in (8, 64, 256, 1024):
                time_ms = step_ms(step, local_ms, link, gpus // _GPUS_A_HOST)
                row[f"{gpus} GPUs"] = step.compute_ms / time_ms
            rows.append(row)
    return rows
