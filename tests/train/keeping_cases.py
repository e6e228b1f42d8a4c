"""What a run must not keep, such as NaN and secrets. These run in test_training.py's launch."""

import math
import os
from unittest import mock

import pytest
import torch
from torch import nn

from dpar import InputError, JobError
from dpar.train import running_statistics
from dpar.train.check import check
from dpar.train.running_statistics import RunningStatistics
from tests import simulated_gpu
from tests.support.suite import Suite
from tests.train import user_job
from tests.train.folders import folder, two_ranks
from tests.train.runs import assert_weights, weights
from tests.train.step_cases import waits_so_far

suite = Suite(__file__)
LARGE = 1 << 15
one_rank = {"only": ["shm"], "ranks": [1], "gpu": False}


class Stateful(nn.Module):
    """Buffers that forward changes in every way. `late` changes from step `begins` on."""

    def __init__(self, begins=0):
        super().__init__()
        self.linear, self.begins = nn.Linear(16, 3), begins
        for name in ("in_place", "replaced", "through_data", "late"):
            self.register_buffer(name, torch.zeros(4))
            self.register_buffer(f"large_{name}", torch.zeros(LARGE))
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)
        self.register_buffer("mask", torch.full((LARGE,), -math.inf))
        self.register_buffer("unset", torch.tensor([math.nan, math.inf]))
        self.register_buffer("repeated", torch.zeros(1).expand(3), persistent=False)

    def forward(self, x, step=0):
        if self.training:
            mean = x.mean()
            for size in ("", "large_"):
                getattr(self, f"{size}in_place").add_(mean)
                getattr(self, f"{size}through_data").data.add_(mean)
                setattr(self, f"{size}replaced", getattr(self, f"{size}replaced") + mean)
                if step >= self.begins:
                    getattr(self, f"{size}late").add_(mean)
            self.steps += 1
            self.unsaved += mean
        return self.linear(x.flatten(1) - self.in_place[0] - self.unsaved)


def assert_same_buffers(model, expected):
    found, wanted = ({k: v.cpu() for k, v in m.named_buffers()} for m in (model, expected))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@suite.case(**two_ranks, each=["host", "device"])
def a_skipped_step_leaves_every_buffer_as_it_was(comm, decider):
    for skipped in (0, 3, 5):
        model, plain = Stateful(begins=3).to(comm.device), Stateful(begins=3)
        statistics, waits = RunningStatistics(model), []
        for step in range(7):
            x = torch.full((1, 16), math.nan if step == skipped else step + 1.0)
            on_device, before = x.to(comm.device), waits_so_far()
            statistics.save()
            model(on_device, step)
            if decider == "device":
                statistics.restore_unless(on_device.isfinite().all())
            elif step == skipped:
                statistics.restore()
            waits.append(waits_so_far() - before)
            if step != skipped:
                plain(x, step)
            assert_same_buffers(model, plain)
        assert not simulated_gpu.is_on() or waits[-2:] == [0, 0], waits


@suite.case(**one_rank)
def constants_are_not_copied_and_caches_stay(comm):
    model, batch = Stateful(), torch.ones(4)
    statistics = RunningStatistics(model)
    with mock.patch.object(
        running_statistics, "copy_all", wraps=running_statistics.copy_all
    ) as spy:
        for _ in range(3):
            model.mask.copy_(model.mask.clone())  # As validation's broadcast does.
            statistics.save()
    assert max(each.numel() for call in spy.call_args_list for each in call.args[1]) == 4
    model.replaced, model.in_place, model.unsaved = batch, torch.ones(9), torch.ones(())
    statistics.restore()
    assert batch.tolist() == [1] * 4 and model.replaced.tolist() == [0] * 4
    assert model.in_place.tolist() == [1] * 9 and model.unsaved == 1


class Spoil:
    def __init__(self, value):
        self.value = value

    def on_step(self, run):
        if run.step == 4:
            run.model.mask[0], run.model.late[0] = self.value, self.value


@suite.case(**one_rank)
def a_bad_sample_does_not_reach_the_exported_buffers(comm):
    overrides = [f"model={__file__}:Stateful", "data.poisoned=[25]", "loader.shuffle=false"]
    with folder(comm) as run:
        run.train(*overrides, "epochs=1")
        means = [each.double().mean() for each in user_job.tensors(26, 0)[0][:24].split(8)]
        found = weights(run.output)
        assert found["steps"] == 3 and found["mask"].isneginf().all()
        assert found["in_place"].tolist() == pytest.approx([sum(means).item()] * 4, abs=1e-12)


@suite.case(**two_ranks)
def values_that_became_non_finite_are_not_exported(comm):
    overrides = [f"model={__file__}:Stateful", "epochs=1", "checks.local_buffers=['*']"]
    for value, names in ((".nan", "late, mask"), ("-.inf", "late")):
        spoil = f"callbacks=[{{name: '{__file__}:Spoil', value: {value}}}]"
        with folder(comm) as run:
            for _ in range(2):  # The second finds them in the checkpoint.
                with pytest.raises(JobError, match=f"not finite in {names}, so"):
                    run.train(*overrides, "checks.exactness=false", spoil)
                assert not (run.output / "model.safetensors").exists()
            assert comm.rank or '"failed"' in (run.output / "status.json").read_text()


def guarded_data(token, url):
    assert token == os.environ["VALID"] and url == f"db://me:{token}@localhost/a"
    return user_job.data()


class WriteConfig:
    def on_start(self, run):
        (run.output / f"config-{run.comm.rank}.txt").write_text(str(run.config))


@suite.case(**two_ranks, gpu=False, each=["this release", "one that stored secrets"])
def a_secret_is_not_stored_and_may_be_rotated(comm, writer):
    def train(token, *overrides):
        url = f"db://me:{token}@localhost/a"
        data = f"{{name: '{__file__}:guarded_data', token: {token}, url: '{url}'}}"
        callbacks = f"callbacks=['{__file__}:WriteConfig']"
        with mock.patch.dict(os.environ, VALID=token):
            run.train(f"data={data}", callbacks, "checkpoint.keep=1", *overrides)
        comm.barrier()

    def leaks():
        files = [each for each in run.output.rglob("*") if each.is_file()]
        found = {each for each in files if b"FAKE" in each.read_bytes()}
        comm.barrier()
        return found

    with folder(comm) as run:
        if writer == "this release":
            train("FAKE1", "epochs=1", "report.tensorboard=true")
        else:
            with mock.patch("dpar.train.config.component.hidden", lambda value, _: value):
                train("FAKE1", "epochs=1")
        assert bool(leaks()) == (writer != "this release")
        with pytest.raises(InputError, match="changes:\n  seed: 0 -> 1\nChange"):
            train("FAKE2", "seed=1")
        train("FAKE2")
        assert_weights(run.output, user_job.plain_run()[0])
        assert all("-step-4" in str(each) for each in leaks())  # It may be kept as the best.


def top_two(output, target):
    return (output.topk(2).indices == target[:, None]).any(1).double()


@suite.case(**one_rank)
def the_best_checkpoint_is_not_picked_by_a_guess(comm):
    metrics = f"metrics={{top1: accuracy, top2: '{__file__}:top_two'}}"
    with folder(comm) as run:
        run.call(check, metrics, "best.metric=val_top1")
        assert "the highest val_top1" in run.printed
        with pytest.raises(InputError, match="val_top2 does not say whether a higher or a lower"):
            run.call(check, metrics, "best.metric=val_top2")


@suite.case(**two_ranks, gpu=False, each=["top1", "top2"])
def a_stored_run_keeps_its_best_mode(comm, name):
    metrics = f"metrics={{top1: accuracy, top2: '{__file__}:top_two'}}"
    overrides = [metrics, f"best.metric=val_{name}"]
    with folder(comm) as run:
        run.train(*overrides, "max_steps=1", "best.mode=min")  # An earlier release's default.
        run.train(*overrides, "max_steps=2")
        assert "mode: min" in (run.output / "config.resolved.yaml").read_text()
