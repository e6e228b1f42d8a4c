"""Predicts a step's time on several hosts from quantities measured apart from it."""

import math
from itertools import accumulate, product
from typing import NamedTuple

from benchmarks.running import Row
from benchmarks.shapes import Shape, gpt2_shapes, resnet50_shapes
from dpar.sync import sizes


class Link(NamedTuple):
    latency_ms: float
    bytes_per_ms: float

    def allreduce_ms(self, nbytes: float, ranks: int) -> float:
        """Reduce-scatter and allgather by halving and doubling."""
        return 2 * self.header_ms(ranks) + 2 * (ranks - 1) / ranks * nbytes / self.bytes_per_ms

    def header_ms(self, ranks: int) -> float:
        """An allreduce of a few bytes, by doubling alone."""
        return math.ceil(math.log2(ranks)) * self.latency_ms


class Step(NamedTuple):
    compute_ms: float
    backward_ms: float  # The part of compute_ms that a transfer can hide behind.
    buckets: list[float]  # Their bytes, in the order in which they leave.
    norm_layers: int = 0  # Of synchronised batch norm.
    window_bytes: float = math.inf  # A larger bucket takes several allreduces.

    def windows(self, nbytes: float) -> int:
        return max(1, math.ceil(nbytes / self.window_bytes))

    def bucket_ms(self, nbytes: float, link: Link, ranks: int) -> float:
        return self.windows(nbytes) * link.allreduce_ms(nbytes / self.windows(nbytes), ranks)


def even_buckets(nbytes: float, bucket_bytes: float) -> list[float]:
    count = math.ceil(nbytes / bucket_bytes)
    return [nbytes / count] * count


def exposed_ms(step: Step, link: Link, hosts: int, norm_ms: float = 0) -> float:
    """How much later than its computation a backward pass ends, because of its transfers.

    Gradients and batch-norm layers are spread evenly over backward. All transfers share one queue,
    as on one NCCL communicator. Computation goes on beside a bucket, but stops for a batch-norm
    layer's allreduce, which takes `norm_ms` once the buckets before it have arrived.
    """
    total = sum(step.buckets)
    transfers = [
        (filled / total, step.bucket_ms(nbytes, link, hosts), False)
        for filled, nbytes in zip(accumulate(step.buckets), step.buckets, strict=True)
    ]
    transfers += [(layer / step.norm_layers, norm_ms, True) for layer in range(step.norm_layers)]
    stalled_ms = queue_ends_ms = 0.0
    for share_done, transfer_ms, stops_computation in sorted(transfers):
        now_ms = share_done * step.backward_ms + stalled_ms
        queue_ends_ms = max(queue_ends_ms, now_ms) + transfer_ms
        if stops_computation:
            stalled_ms += queue_ends_ms - now_ms
    return queue_ends_ms - step.backward_ms


def step_ms(step: Step, local_ms: float, link: Link, hosts: int, stale: bool = False) -> float:
    """On CPUs. `local_ms` is the work inside a host: packing, and the first level of the sum."""
    if stale:
        wire_ms = sum(link.allreduce_ms(nbytes, hosts) for nbytes in step.buckets)
        return max(step.compute_ms, wire_ms) + local_ms
    return step.compute_ms + local_ms + exposed_ms(step, link, hosts)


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
        if row["contender"].startswith("dpar") and "shard" not in row["contender"]:
            nbytes, floor_ms = 4 * row["parameters"], floors[row["workload"]]
            share = 0.5 if row["contender"].endswith("16") else 1
            buckets = even_buckets(share * nbytes, sizes.HOST_BUCKET_BYTES)
            step = Step(floor_ms, floor_ms / 2, buckets)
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


# Assumptions, not measurements: round figures for hosts of eight A100-class GPUs, with float32
# gradients, an equal and fixed batch on each GPU, and no slow rank or congestion.
_GPUS_A_HOST = 8
_INSIDE_HOST = Link(latency_ms=0.003, bytes_per_ms=200e6)
_COPY_BYTES_PER_MS = 700e6
_NETWORKS = {"25 Gbit/s": Link(0.03, 0.9 * 25e6 / 8), "200 Gbit/s": Link(0.005, 0.9 * 200e6 / 8)}
_LAUNCH_MS = 0.015  # The host's time to queue one of dpar's operations, with its Python.
_KERNEL_MS = 0.003  # The least that an operation takes on the GPU.
_HEADER_PYTHON_MS = 0.01  # The `scale` section measures this, but without the call into MPI.

# What dpar does. Its buckets are cut by its own code.
_OPERATIONS_A_WINDOW = 3  # Gather, allreduce and scatter.
_HEADERS = 4  # global_mean, the gradient exchange, the totals and the stop check.
# A batch-norm layer has an allreduce in forward, and again in backward.
_NORM_FORWARD_OPERATIONS = 5
_NORM_BACKWARD_OPERATIONS = 4
_NORM_FORWARD_BYTES_A_CHANNEL = 4 * 8  # In float64: the mean, its square in two, and the variance.
_NORM_BACKWARD_BYTES_A_CHANNEL = 2 * 4  # In float32: the two sums that the input's gradient needs.


class _Job(NamedTuple):
    step: Step
    launching_ms: float  # The host's time to queue the model's own operations.
    channels: float = 0  # In a batch-norm layer, on average.


def _gpu_step(compute_ms: float, backward_ms: float, shapes: list[Shape]) -> Step:
    """Gradients arrive from the last parameter to the first."""
    nbytes = dict(enumerate(4 * math.prod(shape) for shape in reversed(shapes)))
    runs = sizes.cut(nbytes, on_gpu=True, small_ends=True)
    buckets: list[float] = [sum(nbytes[index] for index in run) for run in runs]
    window_bytes = sizes.spare_bytes(sum(nbytes.values()), int(max(buckets)))
    return Step(compute_ms, backward_ms, buckets, window_bytes=window_bytes)


_RESNET = _gpu_step(80, 50, resnet50_shapes())
_JOBS = {
    "ResNet-50, 80 ms a step": _Job(_RESNET._replace(norm_layers=53), 20, 26560 / 53),
    "ResNet-50, unsynchronised batch norm": _Job(_RESNET, 20),
    "GPT-2, 120 ms a step": _Job(_gpu_step(120, 75, gpt2_shapes()), 20),
}


def _costs(job: _Job, link: Link, gpus: int) -> Row:
    """The parts of a step in ms. The host never waits for the GPU, so the slower sets the pace."""
    step, hosts, layers = job.step, gpus // _GPUS_A_HOST, job.step.norm_layers

    def norm_ms(bytes_a_channel: int) -> float:
        nbytes = bytes_a_channel * job.channels
        return _INSIDE_HOST.allreduce_ms(nbytes, _GPUS_A_HOST) + link.allreduce_ms(nbytes, hosts)

    operations = _OPERATIONS_A_WINDOW * sum(map(step.windows, step.buckets))
    operations += (_NORM_FORWARD_OPERATIONS + _NORM_BACKWARD_OPERATIONS) * layers
    backward_ms = norm_ms(_NORM_BACKWARD_BYTES_A_CHANNEL)
    # Packing and the sum inside a host are taken not to overlap with anything.
    local_ms = sum(
        2 * nbytes / _COPY_BYTES_PER_MS + step.bucket_ms(nbytes, _INSIDE_HOST, _GPUS_A_HOST)
        for nbytes in step.buckets
    )
    on_gpu = {
        "compute": float(step.compute_ms),
        "gradients": local_ms + exposed_ms(step, link, hosts, backward_ms) - layers * backward_ms,
        "batch norm": layers * (norm_ms(_NORM_FORWARD_BYTES_A_CHANNEL) + backward_ms),
        "small kernels": operations * _KERNEL_MS,
    }
    header_ms = _HEADER_PYTHON_MS + _INSIDE_HOST.header_ms(_GPUS_A_HOST) + link.header_ms(hosts)
    on_host = {
        "headers": _HEADERS * header_ms,
        "launches": job.launching_ms + operations * _LAUNCH_MS,
    }
    return {**on_gpu, "GPU": sum(on_gpu.values()), **on_host, "host": sum(on_host.values())}


def projection() -> list[Row]:
    """Weak-scaling efficiency: compute time as a share of step time, with a fixed batch a GPU."""
    rows = []
    for (name, job), (network, link) in product(_JOBS.items(), _NETWORKS.items()):
        row: Row = {"job": name, "network": network}
        for gpus in (8, 64, 256, 1024):
            costs = _costs(job, link, gpus)
            row[f"{gpus} GPUs"] = costs["compute"] / max(costs["GPU"], costs["host"])
        rows.append(row)
    return rows


def breakdown(gpus: int = 1024) -> list[Row]:
    """Where the projected time goes."""
    return [
        {"job": name, "network": network, **_costs(job, link, gpus)}
        for (name, job), (network, link) in product(_JOBS.items(), _NETWORKS.items())
    ]
