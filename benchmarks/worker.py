"""Runs one section of the benchmarks on this rank. `python -m benchmarks` starts it."""

import json
import sys
import warnings
from pathlib import Path

import torch.distributed as dist

import dpar
from benchmarks import allreduce, footprint, steps, trainer
from benchmarks.timing import start_torch_distributed

SECTIONS = {
    "allreduce": allreduce.measure,
    "steps": steps.on_one_host,
    "network": steps.across_hosts,
    "trainer": trainer.measure,
    "footprint": footprint.measure,
}


def main(section: str, device: str, rounds: str, output: str, *only: str) -> None:
    warnings.simplefilter("ignore")
    comm = dpar.create_communicator(device=device)
    start_torch_distributed(comm)
    rows = list(SECTIONS[section](comm, int(rounds), list(only)))
    if comm.rank == 0:
        Path(output).write_text(json.dumps(rows))
    comm.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
