"""Optimizers and ways of loading that go around the usual `step()` and `load_state_dict()`."""

import copy
import tempfile
from contextlib import contextmanager

import pytest
import torch
from torch import optim

import dpar
from dpar import MismatchError
from tests.nn.cases import drift, sharded_gradients
from tests.support import oracle
from tests.support.oracle import FEW, ONCE, Parallel, Plain, Topic, mlp, normed_mlp, sgd

topic = Topic()


class ScheduleFree(optim.Optimizer):
    """Trains at a point between its iterate and their average, and evaluates at the average."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.3, "beta": 0.8})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        for point in group["params"]:
            state = self.state[point]
            if not state:
                state.update(steps=0, iterate=point.clone(), average=point.clone())
            state["steps"] += 1
            state["iterate"] -= group["lr"] * point.grad
            state["average"].lerp_(state["iterate"], 1 / state["steps"])
        self.train()

    def train(self):
        for point, state in self.state.items():  # Through `.data`, which leaves no trace.
            point.data.copy_(state["iterate"].lerp(state["average"], self.defaults["beta"]))

    def eval(self):
        for point, state in self.state.items():
            point.data.copy_(state["average"])

    @torch.no_grad()
    def restart(self):
        self.eval()
        for point, state in self.state.items():
            state["iterate"].copy_(point.mul_(0.9))

    def rate(self):
        return self.param_groups[0]["lr"]


def with_evaluations(job):
    model, seen = job.place(mlp()), []
    optimizer = job.wrap(ScheduleFree(model.parameters()), model)
    for move in (optimizer.eval, optimizer.restart):
        optimizer.train()
        job.train(model, optimizer, 2)
        move()
        seen.append(copy.deepcopy(model.state_dict()))
        if job.rank == 0:  # A method that moves nothing needs no other rank.
            assert optimizer.rate() == 0.3
    assert len(optimizer.state) < 4 or job.size == 1
    return seen


@topic.case(ranks=[3], only=["mpi"], each=["state", "gradients too"])
def a_sharded_optimizer_may_move_parameters_outside_step(comm, kind):
    with sharded_gradients.as_a_large_model():
        options = {"shard": "tensors", "shard_gradients": kind != "state"}
        oracle.assert_exact(comm, with_evaluations, **options)


@topic.case(**ONCE)
def moving_sharded_parameters_on_one_rank_alone_is_named(comm):
    optimizer = Parallel(comm, shard="tensors").wrap(ScheduleFree(mlp().parameters()))
    with pytest.raises(MismatchError, match=r"eval\(\) of a sharded optimizer, which every rank"):
        optimizer.eval() if comm.rank == 0 else comm.barrier()


class Lookahead(optim.Optimizer):
    """Like the published ones, it wraps another optimizer and skips `Optimizer.__init__`."""

    def __init__(self, fast):
        self.fast, self.defaults, self.steps = fast, fast.defaults, 0
        self.state = {p: {"slow": p.detach().clone()} for p in self.param_groups[0]["params"]}

    @property
    def param_groups(self):
        return self.fast.param_groups

    @torch.no_grad()
    def step(self):
        self.fast.step()
        self.steps += 1
        for each in self.param_groups[0]["params"] if self.steps % 2 == 0 else ():
            each.copy_(self.state[each]["slow"].lerp_(each, 0.5))

    def zero_grad(self):
        self.fast.zero_grad()

    def state_dict(self):
        slow = [state["slow"] for state in self.state.values()]
        return {**self.fast.state_dict(), "slow": slow, "steps": self.steps}

    def load_state_dict(self, saved):
        self.fast.load_state_dict(saved)
        self.steps = saved["steps"]
        for state, slow in zip(self.state.values(), saved["slow"], strict=True):
            state["slow"].copy_(slow)


@contextmanager
def checkpointer_of(comm):
    with tempfile.TemporaryDirectory() as folder, dpar.Checkpointer(folder, comm) as checkpointer:
        yield checkpointer


@topic.case(**ONCE, each=["outer", "inner", "outer, asked to shard"])
def a_wrapper_optimizer_trains_and_resumes(comm, wrapped):
    def build(job, seed):
        torch.manual_seed(seed + job.rank * (wrapped != "inner"))
        model = job.place(mlp())
        if wrapped == "inner":
            return {"model": model, "optimizer": Lookahead(job.wrap(sgd(model), model))}
        return {"model": model, "optimizer": job.wrap(Lookahead(sgd(model)), model)}

    def program(job):
        run = build(job, 0)
        job.train(**run)
        if isinstance(job, Parallel):
            with checkpointer_of(comm) as checkpointer:
                checkpointer.save(3, **run)
                checkpointer.restore(**(run := build(job, 10)))
        job.train(**run)
        return run["model"]

    # Rank 0's slow weights would be saved, which are stale where another rank updates them.
    shard = "shard" in wrapped and "tensors"
    with drift.on_rank_0(comm, *["Lookahead is not sharded.*'slow'"] * 2 * bool(shard)):
        oracle.assert_exact(comm, program, shard=shard)


@contextmanager
def swapping_tensors():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def loading_and_converting(job):
    """Only the first layer has an optimizer, yet the others' gradients must stay averaged."""
    model, saved = job.place(normed_mlp()), Plain(job.device).place(normed_mlp()).state_dict()
    optimizer = job.wrap(sgd(model[:2]), model)
    for change in (
        lambda: model.load_state_dict(copy.deepcopy(saved), assign=True),
        lambda: model.load_state_dict(saved),
        lambda: model.float().double(),
    ):
        with swapping_tensors():
            change()
        job.train(model, optimizer, 2)
    return model


@topic.case(**FEW)
def parameters_may_be_swapped(comm):
    oracle.assert_exact(comm, loading_and_converting)


@topic.case(ranks=[2], only=["mpi"])
def parameters_may_be_swapped_while_they_arrive(comm):
    sharded_gradients.assert_exact(comm, loading_and_converting)


def swapping_in_mid_step(job, loss_of, zeroes_afterwards):
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model), model)
    for x in torch.randn(3, 6, 4, dtype=torch.float64):
        optimizer.zero_grad()
        with swapping_tensors():
            model.float().double()  # The second swap may put each tensor back at its old address.
        if zeroes_afterwards:
            optimizer.zero_grad()
        loss_of(job, model(job.mine(x, step=2)).square()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return model


@topic.case(**FEW)
def gradients_are_global_after_a_swap_or_the_step_is_refused(comm):
    def plain(job, losses):
        return losses.mean()

    def weighted(job, losses):
        return job.mean(losses.sum(), len(losses))

    oracle.assert_exact(comm, lambda job: swapping_in_mid_step(job, weighted, False))
    oracle.assert_exact(comm, lambda job: swapping_in_mid_step(job, plain, True))
    with pytest.raises(dpar.JobError, match=r"Call optimizer.zero_grad\(\) after such a swap"):
        swapping_in_mid_step(Parallel(comm), plain, False)
    assert torch.utils.swap_tensors.__code__.co_filename == torch.utils.__file__
