"""Runs one GPU benchmark on this rank. `make gpu-check` starts it for each of them."""

import argparse
import gc
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import gpu_kernels, graphs, host_profile, steps, worker
from benchmarks.running import Row, table
from benchmarks.workloads import WORKLOADS
from dpar import Communicator


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("benchmark", choices=["kernels", "compiled", *WORKLOADS])
    parser.add_argument("--profile", action="store_true", help="also profile a model's step")
    parser.add_argument("--graphs", action="store_true", help="time it replayed from CUDA graphs")
    parser.add_argument("--rounds", type=int, default=11, help="turns for each contender")
    parser.add_argument("--device", default="cuda", help="cpu, to try the benchmark itself")
    parser.add_argument("--output", type=Path, help="add each table to this file, as a JSON line")
    arguments = parser.parse_args(words)
    if (arguments.profile or arguments.graphs) and arguments.benchmark not in WORKLOADS:
        parser.error("--profile and --graphs need a model")

    with worker.joined(arguments.device) as comm:
        for title, rows in _tables(comm, arguments):
            if comm.rank == 0 and arguments.output:
                with arguments.output.open("a") as file:
                    print(json.dumps([title, rows]), file=file)
            elif comm.rank == 0:
                print(table(title, rows), flush=True)


def _tables(comm: Communicator, arguments: argparse.Namespace) -> Iterator[tuple[str, list[Row]]]:
    name = arguments.benchmark
    if name == "kernels":
        yield "kernels", gpu_kernels.measure()
    elif name == "compiled":
        yield "compiled steps", list(steps.under_compile(comm, arguments.rounds, []))
    elif arguments.graphs:
        yield "graphed steps", list(graphs.measure(comm, arguments.rounds, name))
    else:
        yield "steps", list(steps.on_one_host(comm, arguments.rounds, [name]))
    if arguments.profile:
        gc.collect()  # The other contenders.
        yield "host profile", host_profile.measure(steps.dpar_step(comm, name), comm.device)


if __name__ == "__main__":
    main()
