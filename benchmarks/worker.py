"""Runs one section of the benchmarks on this rank. `python -m benchmarks` starts it."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

import torch.distributed as dist

import dpar
from benchmarks.timing import start_torch_distributed
from dpar.comm import group

# Imported when asked for, so that a GPU node needs none of the train command's packages.
_SECTIONS = {
    "allreduce": "benchmarks.allreduce:measure",
    "steps": "benchmarks.steps:on_one_host",
    "network": "benchmarks.steps:across_hosts",
    "trainer": "benchmarks.trainer:measure",
    "logical": "benchmarks.logical:measure",
    "loader": "benchmarks.loader:measure",
    "drift": "benchmarks.drift:measure",
    "checkpoints": "benchmarks.checkpoints:measure",
    "scale": "benchmarks.scale:measure",
    "footprint": "benchmarks.footprint:measure",
}


@contextmanager
def joined(device: str) -> Iterator[dpar.Communicator]:
    """Starts dpar and torch.distributed. Even one rank runs the code for many."""
    warnings.simplefilter("ignore")
    group.ONE_RANK_IS_PLAIN = False
    comm = dpar.create_communicator(device=device)
    start_torch_distributed(comm)
    yield comm
    comm.barrier()
    dist.destroy_process_group()


def main(section: str, rounds: str, output: str, *only: str) -> None:
    with joined("cpu") as comm:
        rows = list(resolve_name(_SECTIONS[section])(comm, int(rounds), list(only)))
        if comm.rank == 0:
            Path(output).write_text(json.dumps(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
