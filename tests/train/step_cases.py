"""Skipping, clipping and the cost of a step. These cases run in test_training.py's launch."""

import itertools
import json
import math
import re
from unittest import mock

import pytest
import torch

from dpar import JobError
from dpar.train import gradients
from dpar.train.config import load_config
from dpar.train.job import Job
from dpar.train.readback import Readback
from dpar.train.report.console import Console
from dpar.train.step import Stepper
from dpar.util import stop_signals
from tests import simulated_gpu
from tests.simulated_gpu import counts
from tests.support.suite import Suite
from tests.train import user_job
from tests.train.folders import JOB, folder, two_gpus, two_ranks
from tests.train.runs import assert_weights, rows, weights

suite = Suite(__file__)


@suite.case(**two_ranks)
def a_non_finite_step_is_skipped_and_a_run_of_them_stops(comm):
    with folder(comm) as run:
        run.train("data.poisoned=[15]", "loader.shuffle=false")
        batches = user_job.batches_in_order(poisoned=[15])
        assert_weights(run.output, user_job.plain_run(batches=batches)[0])
        assert [row["skipped_steps"] for row in rows(run.output)] == [1, 1]
        assert "Skipped step 2: the gradient is not finite" in run.printed
    with folder(comm) as run, pytest.raises(JobError, match="not finite in 3 steps in a row"):
        run.train(
            "data.poisoned=[0, 8, 16]", "loader.shuffle=false", "checks.max_nonfinite_steps=3"
        )


class LateReadback(Readback):
    """As on a GPU that is far behind its host: nothing arrives until the host waits."""

    waited = False

    def wait(self):
        super().wait()
        self.waited = True

    def take(self):
        waited, self.waited = self.waited, False
        return super().take() if waited else []


def late_results():
    return mock.patch("dpar.train.step.Readback", LateReadback)


# The large eps keeps these from amplifying a gradient that is zero but for rounding.
OPTIMIZERS = {
    "SGD": {"lr": 0.05, "momentum": 0.9, "dampening": 0.5},
    "AdamW": {"lr": 0.01, "eps": 0.001},
    "Adagrad": {"lr": 0.05, "eps": 0.001, "lr_decay": 0.1},
}


@suite.case(**two_gpus, each=OPTIMIZERS)
def a_skipped_first_step_leaves_no_trace(comm, name):
    optimizer, sparse = {"name": name, **OPTIMIZERS[name]}, name != "AdamW"
    overrides = [
        f"model={{name: '{JOB}:Irregular', sparse: {sparse}}}",
        f"optimizer={json.dumps(optimizer)}",
        *("data.poisoned=[0]", "loader.shuffle=false", "shard=true"),
    ]
    with folder(comm) as unbroken, folder(comm) as run, late_results():
        unbroken.train(*overrides)
        run.stop_at_call(3, *overrides)
        assert "Skipped step 1:" in run.printed and "Stopped at step 3" in run.printed
        run.train(*overrides)
        assert re.findall(r"Skipped step (\d+)", run.printed) == ["5"]
        assert_weights(run.output, weights(unbroken.output), tolerance=0)
        model, expected = user_job.plain_run(
            batches=user_job.batches_in_order(poisoned=[0]),
            kind=user_job.Irregular,
            optimizer=optimizer,
            sparse=sparse,
        )
        assert_weights(run.output, model)
        found = [row["train_loss"] for row in rows(run.output)]
        assert found == pytest.approx([row[0] for row in expected], abs=1e-9)


@suite.case(**two_gpus, each=["checkpoint", "stop", "epoch"])
def nothing_is_saved_after_too_many_skipped_steps(comm, occasion):
    """Steps 1 and 2 are skipped, but the host has not heard of it when step 3 succeeds."""
    overrides = ["data.poisoned=[0, 8]", "loader.shuffle=false", "checks.max_nonfinite_steps=2"]
    overrides += ["optimizer=AdamW", *["checkpoint.every_steps=3"] * (occasion == "checkpoint")]
    with folder(comm) as run, late_results():
        with pytest.raises(JobError, match="2 steps in a row, up to step 2"):
            run.stop_at_call(3, *overrides) if occasion == "stop" else run.train(*overrides)
        stop_signals._received.clear()
        assert not list((run.output / "checkpoints").glob("*step*"))


@suite.case(**two_gpus)
def a_step_is_reported_once_the_device_is_done_with_it(comm):
    """The host need not wait for that, so slow steps keep status.json and the progress fresh."""
    seen, measure = [], Job.measure

    def slow_measure(job, batch, **options):
        measured = measure(job, batch, **options)
        torch.cuda.synchronize()
        return measured

    with (
        folder(comm) as run,
        mock.patch.object(Job, "measure", slow_measure),
        mock.patch("dpar.train.report.reporter._REFRESH_S", 0),
        mock.patch.object(Console, "progress", lambda _, shown: seen.append(shown.step)),
        mock.patch.object(Readback, "wait", lambda _: (seen.append(0), torch.cuda.synchronize())),
    ):
        run.train("epochs=1", "optimizer=AdamW", "checks.drift_every_steps=0")  # A check waits.
    assert comm.rank or (seen[:3] == [1, 2, 3] and sorted(seen[3:]) == [0, 4])


EXTRAS = ["dtype=float32", "clip_grad_norm=0.1", "micro_batches=2"]
WAITS_A_STEP = {
    "bf16, sharded": ([*EXTRAS, "precision=bf16", "shard=true"], 0),
    "mixed16": ([*EXTRAS, "precision=mixed16", "optimizer=Adam"], 0),
    "double_buffering": ([*EXTRAS, "double_buffering=true"], 0),
    "no fused kernel": ([*EXTRAS, "precision=mixed16", "optimizer=RMSprop"], 1),
    "fused turned off": (["optimizer.fused=false"], 1),
}


def waits_so_far():
    return sum(each.host_synchronisations for each in [*counts.steps, counts.current])


@suite.case(**two_gpus, each=WAITS_A_STEP)
def the_host_waits_only_for_an_unfused_optimizer(comm, variant):
    (overrides, expected), step, waits = WAITS_A_STEP[variant], Stepper.step, []

    def counted_step(*arguments):
        before = waits_so_far()
        step(*arguments)
        waits.append(waits_so_far() - before)

    with (
        folder(comm) as run,
        mock.patch.object(Stepper, "step", counted_step),
        mock.patch.object(Readback, "put", autospec=True, side_effect=Readback.put) as put,
    ):
        run.train("epochs=1", "model.norm=none", *overrides)
    assert torch.is_tensor(put.call_args.args[1]) == (expected == 0)
    if simulated_gpu.is_on():
        assert waits[-2:] == [expected] * 2, waits


@suite.case(**two_gpus)
def a_stale_gradient_is_corrected_clipped_and_skipped_as_on_the_host(comm):
    overrides = ["double_buffering=true", "clip_grad_norm=0.1", "micro_batches=2", "epochs=1"]
    overrides += ["data.poisoned=[8]", "loader.shuffle=false", "optimizer.momentum=0"]
    overrides += [f"model={{name: '{JOB}:Irregular', sparse: false}}"]
    with folder(comm) as on_device, folder(comm) as on_host:
        on_device.stop_at_call(2, *overrides)  # The gradient in flight is saved without strides.
        on_device.train(*overrides)
        on_host.train(*overrides, "optimizer.fused=false")
        assert "Skipped step 3:" in on_device.printed
        assert_weights(on_device.output, weights(on_host.output))


@suite.case(**two_gpus, each=["clip_grad_norm=0.1", "clip_grad_norm=null"])
def launches_after_backward_do_not_grow_with_the_tensors(comm, clipping):
    backward, launches = Stepper._backward, []

    def count_from_here(*arguments):
        backward(*arguments)
        counts.current.operations = 0

    for pairs in (1, 4):
        overrides = [f"model={{name: '{JOB}:layers', pairs: {pairs}}}", "sync_batchnorm=false"]
        overrides += ["dtype=float32", "precision=mixed16", "micro_batches=2", "optimizer=AdamW"]
        with folder(comm) as run, mock.patch.object(Stepper, "_backward", count_from_here):
            job = Job(load_config(run.path / "job.yaml", [*overrides, clipping]), comm)
            stepper, parts = Stepper(job), next(job.train_loader.steps(2))
            for _ in range(2):  # The first makes the optimizer's state.
                stepper.step(parts)
            if simulated_gpu.is_on():
                launches.append(counts.steps[-1].operations + counts.current.operations)
            stepper.wait()
            assert [each.samples for each in stepper.results()] == [user_job.BATCH] * 2
    if simulated_gpu.is_on():
        assert launches[0] == launches[1] < 60, launches


@suite.case(only=["shm"], ranks=[1])
def gradients_of_any_kind_are_measured_and_scaled(comm):
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)
    dense = [torch.tensor([3, -4], dtype=dtype).to(comm.device) for dtype in dtypes]
    twice = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [2], check_invariants=True)
    every = [*dense, torch.empty(0, device=comm.device), twice.to(comm.device)]
    assert float(gradients.squared_norm(every)) == 6 * 25
    gradients.scale(every, torch.tensor(4.0, dtype=torch.float64, device=comm.device))
    gradients.scale(every, 0.5)
    assert float(gradients.squared_norm(every)) == 6 * 100
    for each in dense:
        each.fill_(torch.finfo(each.dtype).max ** 0.75)  # Its square overflows.
    assert math.isfinite(gradients.probe(every))
    for each, bad in itertools.product(dense, (math.nan, -math.inf)):
        each[1:].fill_(bad)
        assert not math.isfinite(gradients.probe(every))
        each.zero_()
