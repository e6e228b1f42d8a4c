"""`shard`, where no rank has the whole mean gradient. These run in test_training.py's launch."""

import json
import math
from unittest import mock

import pytest
import torch
from torch import nn

from dpar import Checkpointer, JobError
from dpar.sync.arriving import arriving as mode
from dpar.train.verification import verify
from tests import simulated_gpu
from tests.simulated_gpu import counts
from tests.support.suite import Suite
from tests.train import user_job
from tests.train.folders import folder, two_gpus
from tests.train.runs import assert_weights, rows

suite = Suite(__file__)
WIDE = [f"model={{name: '{__file__}:Wide'}}", "shard=true"]
ADAMW = {"name": "AdamW", "lr": 0.01, "eps": 0.001}
SGD = {"name": "SGD", "lr": 0.05, "momentum": 0.9}
some_setups = {"only": ["shm", "two hosts"], "ranks": [3]}


class Wide(nn.Module):
    """Large enough for its tensors to be cut between the ranks."""

    def __init__(self, sparse=False):
        super().__init__()
        self.first, self.last = nn.Linear(16, 768), nn.Linear(768, 3)
        self.table, self.sparse = nn.Parameter(torch.randn(16, 768)), sparse
        # With gaps in memory, this one stays with every rank. A move to a GPU closes them.
        self.offset = nn.Parameter(torch.zeros(6, dtype=torch.float64)[::2])
        self.scripted = torch.jit.CompilationUnit(
            "def linear(x, weight, bias):\n  return torch.addmm(bias, x, weight.t())\n"
        )
        self.double()

    def forward(self, x):
        x = x.flatten(1)
        if self.training:
            hidden = self.first(x)
        else:  # TorchScript reads a parameter without waiting for it.
            hidden = self.scripted.linear(x, self.first.weight, self.first.bias)
        hidden = hidden + torch.embedding(self.table, x.argmax(1), sparse=self.sparse)
        return self.last(hidden.tanh()) + self.offset


def assert_plain_result(run, **options):
    model, expected = user_job.plain_run(kind=Wide, **options)
    assert_weights(run.output, model)
    found = [[row["train_loss"], row["val_loss"]] for row in rows(run.output)]
    assert found == [pytest.approx(row[:2], abs=1e-9) for row in expected]


@suite.case(**some_setups, each=["dense", "sparse"])
def shards_are_unscaled_clipped_and_skipped_as_one_gradient(comm, kind):
    """Autocast leaves float64 alone, so mixed16 adds only its loss scale here."""
    optimizer = ADAMW if kind == "dense" else SGD
    overrides = [*WIDE, f"model.sparse={kind == 'sparse'}", f"optimizer={json.dumps(optimizer)}"]
    overrides += ["precision=mixed16", "dtype=null", "clip_grad_norm=0.1", "micro_batches=2"]
    overrides += ["data.poisoned=[15]", "loader.shuffle=false"]
    overrides += ["checks.drift_every_steps=3", "checkpoint.every_steps=5"]
    with folder(comm) as run:
        run.train(*overrides)
        batches = user_job.batches_in_order(poisoned=[15])
        assert_plain_result(run, optimizer=optimizer, clip=0.1, batches=batches)
        assert [row["skipped_steps"] for row in rows(run.output)] == [1, 1]


def last_row_overflows():
    model = Wide()
    limit = torch.zeros(768, 1, dtype=torch.float64)
    limit[-1] = math.inf
    model.first.weight.register_hook(lambda gradient: gradient + limit.to(gradient.device))
    return model


@suite.case(**some_setups)
def all_ranks_skip_a_step_that_is_bad_in_one_shard(comm):
    with folder(comm) as run:
        model = f"model={{name: '{__file__}:last_row_overflows'}}"
        with pytest.raises(JobError, match="nothing was trained"):
            run.train(model, "shard=true", "optimizer=AdamW", "epochs=1")
        with Checkpointer(run.output / "checkpoints", comm) as checkpointer:
            checkpointer.restore(model=(saved := {}))
        torch.manual_seed(0)
        torch.testing.assert_close(saved, Wide().state_dict(), rtol=0, atol=0, check_device=False)
        assert rows(run.output)[0]["skipped_steps"] == 4


def clips_in_a_hook(parameters):
    def clip(*_):
        nn.utils.clip_grad_norm_(parameters, 0.1, error_if_nonfinite=True)

    optimizer = torch.optim.SGD(parameters, lr=SGD["lr"], momentum=SGD["momentum"])
    optimizer.register_step_pre_hook(clip)
    return optimizer


def clips_in_its_step(parameters):
    optimizer = torch.optim.SGD(parameters, lr=SGD["lr"], momentum=SGD["momentum"])

    def clip_and_step(step=optimizer.step):
        nn.utils.clip_grad_norm_(parameters, 0.1, error_if_nonfinite=True)
        step()

    optimizer.step = clip_and_step
    return optimizer


@suite.case(**some_setups, each=["clips_in_a_hook", "clips_in_its_step"])
def whole_gradients_and_no_skipped_step_reach_an_optimizer_that(comm, factory):
    hooked = f"optimizer={{name: '{__file__}:{factory}'}}"
    with folder(comm) as run:
        run.train(*WIDE, hooked, "data.poisoned=[15]", "loader.shuffle=false")
        assert_plain_result(run, clip=0.1, batches=user_job.batches_in_order(poisoned=[15]))


@suite.case(**some_setups)
def verify_accepts_a_sharded_job(comm):
    with folder(comm) as run:
        code = run.call(lambda *job: verify(*job, 4, False), *WIDE, "clip_grad_norm=0.1")
        assert code == 0 and "SAME" in run.printed, run.printed


@suite.case(**two_gpus)
def each_element_travels_once_and_forward_does_not_wait_for_all(comm):
    arriving, call = [], nn.Module.__call__

    def watch(module, *inputs):
        if type(module).__name__ == "Wide" and module.training:
            arriving.append(all(id(each) in mode.waiting for each in module.parameters()))
        return call(module, *inputs)

    two_buckets = mock.patch("dpar.sync.sizes.GPU_BUCKET_BYTES", 100_000)
    with folder(comm) as run, mock.patch.object(nn.Module, "__call__", watch), two_buckets:
        run.train(*WIDE, "epochs=1", "checks.drift_every_steps=0")  # A check waits for them all.
    assert arriving[-2:] == [True, True]
    with folder(comm) as run:
        run.train(*WIDE, "epochs=1")
    if simulated_gpu.is_on():
        # Of two ranks, each sends half in the reduce-scatter and half in the allgather.
        nbytes = sum(each.nbytes for each in Wide().parameters())
        assert nbytes <= counts.steps[-1].bytes_sent < 1.1 * nbytes, counts.steps[-1]
