"""Buffers that each rank updates in its own way. This file is also the program of the launch."""

import json
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import dpar
from tests.support import launch, oracle


class Centre(nn.Module):
    """Follows the mean of this rank's rows, in a buffer and in a frozen parameter."""

    def __init__(self):
        super().__init__()
        self.register_buffer("fast", torch.zeros(6))
        self.register_buffer("constant", torch.rand(6))
        self.slow = nn.Parameter(torch.zeros(6), requires_grad=False)

    def forward(self, z):
        mean = z.detach().sum(0) / max(len(z), 1)
        return z - self.fast.lerp_(mean, 0.5) - self.slow.lerp_(mean, 0.1) + self.constant


def training(comm, seed):
    torch.manual_seed(seed)
    job = oracle.Parallel(comm, drift_every_steps=0)
    model = job.place(oracle.mlp(Centre()))
    return {"model": model, "optimizer": job.wrap(oracle.sgd(model), model)}


def outcome(comm, model, caught=()):
    """For each rank."""
    state = {name: each.tolist() for name, each in model.state_dict().items()}
    return comm.allgather_object({"state": state, "warnings": [str(w.message) for w in caught]})


def resume(folder, comm, steps):
    run = training(comm, seed=1)
    with (
        dpar.Checkpointer(folder, comm) as checkpointer,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        checkpointer.restore(optimizer=run["optimizer"])  # No buffer is loaded, so none is lost.
        checkpointer.restore(**run)
    oracle.Parallel(comm).train(**run, steps=steps)
    return outcome(comm, run["model"], caught)


def with_weights_apart(folder, comm, run):
    run["model"][0].weight.data += comm.rank
    with (
        dpar.Checkpointer(folder, comm) as checkpointer,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        checkpointer.save(1, average=run["model"])  # No optimizer trains it, so that is no fault.
        checkpointer.save(2, **run)
        checkpointer.restore(**run)
    return outcome(comm, run["model"], caught)


def main(folder):
    comm = dpar.create_communicator(device="cpu")
    job, run, results = oracle.Parallel(comm), training(comm, seed=0), {}
    job.train(**run)
    with dpar.Checkpointer(folder, comm) as checkpointer:
        checkpointer.save(3, **run)
    results["saved"] = outcome(comm, run["model"])
    job.train(**run)
    results["unbroken"] = outcome(comm, run["model"])
    results["resumed"] = resume(folder, comm, steps=3)
    pair = comm.split(comm.rank // 2)
    if pair.size == 2:
        results["resized"] = resume(folder, pair, steps=0)
    results["apart"] = with_weights_apart(Path(folder, "apart"), comm, run)
    if comm.rank == 0:
        Path(folder, "results.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rank_state")
    launch.run(3, __file__, folder).succeeded()
    return json.loads((folder / "results.json").read_text())


def test_the_same_ranks_resume_bit_for_bit_and_in_silence(results):
    assert len({str(rank["state"]["1.fast"]) for rank in results["saved"]}) == 3
    assert results["resumed"] == results["unbroken"]


def test_other_ranks_go_on_with_rank_0s_buffers_and_say_which(results):
    first, second = results["resized"]
    assert first["state"] == second["state"] == results["saved"][0]["state"]
    [warning] = first["warnings"] + second["warnings"]
    assert "3 ranks had its own model.1.fast, model.1.slow. This job has 2" in warning


def test_a_model_whose_weights_differ_is_rank_0s_whole(results):
    assert len({str(rank["state"]) for rank in results["apart"]}) == 1
    [warning] = [text for rank in results["apart"] for text in rank["warnings"]]
    assert "drifted apart in 0.weight" in warning


if __name__ == "__main__":
    main(sys.argv[1])
