"""Steps that cannot be replayed run eagerly, with the same result and one message."""

import itertools
import random
import re
from unittest import mock

import numpy as np
import pytest
import torch
from torch import optim

import dpar
from tests.graphs.loop import ALSO_ALONE, ON_NCCL, TOLERANCE, Loop, assert_exact, sgd
from tests.support import oracle

topic = oracle.Topic()
TICKS, HISTORY, ON_HOST = itertools.count(), [], torch.zeros(())


def at_line_of(function):
    return f"{re.escape(__file__)}:{function.__code__.co_firstlineno}\\b"


# Each is done to the step's input, and adds 0 to it.
HABITS = {
    "item": ("reads the device at", lambda x: x + 0 * x.sum().item()),
    "a branch": ("reads the device at", lambda x: x if x.sum() > -1e9 else -x),
    "a mask": ("reads the device at", lambda x: x + 0 * x[x > 0].sum()),
    "cpu": ("reads the device at", lambda x: x.cpu().to(x.device)),
    "an upload": ("copies from the host at", lambda x: x + torch.zeros(4).to(x.device)),
    "a CPU tensor": ("not on the GPU at", lambda x: x + ON_HOST),
    "torch.rand": ("draws a random number on the host at", lambda x: x + 0 * torch.rand(())),
    "random": ("draws a random number on the host, .*", lambda x: x + 0 * random.random()),
    "NumPy": ("draws a random number on the host, .*", lambda x: x + 0 * np.random.rand()),
    "a counter": ("does other work.* at", lambda x: x + x.new_zeros(4) * next(TICKS)),
    "a write": ("writes to one of its arguments at", lambda x: x.add_(0)),
}


@topic.case(**ON_NCCL, each=HABITS)
def one_ranks_habit_is_named_with_its_line(comm, name):
    reason, habit = HABITS[name]

    def program(loop):
        has_habit = loop.comm is not None and loop.comm.rank == 1
        loop.use(lambda x, y: loop.usual_step(habit(x) if has_habit else x, y))
        assert loop.train(8) == 0

    assert_exact(comm, program, f"runs eagerly.*{reason} {at_line_of(habit)}")


def a_scheduler_inside(loop):
    schedule = optim.lr_scheduler.StepLR(loop.optimizer, 10)
    return lambda x, y: (loop.usual_step(x, y), schedule.step())[0]


def a_rate_inside(loop):
    def step(x, y):
        loop.optimizer.param_groups[0]["lr"] = 0.01
        return loop.usual_step(x, y)

    return step


def a_count_in_a_dict(loop):
    def step(x, y):
        counts["samples"] += len(y)
        return loop.usual_step(x, y)

    counts = {"samples": 0}
    return step


def a_rare_branch(loop):
    generator = np.random.default_rng(0)
    return lambda x, y: loop.usual_step(-x if generator.random() > 0.92 else x, y)


def a_list_of_losses(loop):
    return lambda x, y: HISTORY.append(loop.usual_step(x, y))


def a_carried_tensor(loop):
    carried = [torch.zeros((), dtype=loop.dtype, device=loop.device)]

    def step(x, y):
        carried[0] = carried[0] + loop.usual_step(x, y)
        return carried[0]

    return step


def a_closure(loop):
    def closure(x, y):
        loop.optimizer.zero_grad()
        loop.loss(x, y).backward()

    return lambda x, y: loop.optimizer.step(lambda: closure(x, y))


def no_update(loop):
    return loop.loss


def another_optimizer(loop):
    other = sgd([torch.ones(1, device=loop.device, requires_grad=True)])
    return lambda x, y: (loop.usual_step(x, y), other.step())[0]


def a_sum_on_the_host(loop):
    def step(x, y):
        if loop.comm is not None:
            loop.comm.allreduce(np.ones(1))
        return loop.usual_step(x, y)

    return step


def uneven_rows(loop):
    def step(x, y):
        rows = dpar.global_cat(x, loop.comm) if loop.comm else x
        return loop.usual_step(x - rows.mean(0), y)

    return step


STEPS = {
    a_scheduler_inside: "changes StepLR.last_epoch, which a replay would not",
    a_rate_inside: "changes the learning rate",
    a_count_in_a_dict: r"changes counts\['samples'\]",
    a_rare_branch: "draws a random number on the host, from generator",
    a_list_of_losses: "changes HISTORY, which a replay would not",
    a_carried_tensor: "uses other tensors",
    a_closure: "passes a closure",
    no_update: r"does not call step\(\)",
    another_optimizer: "steps an optimizer that is not wrapped",
    a_sum_on_the_host: r"could not be captured at .*refusals.py:\d+ .*host memory",
    uneven_rows: "other numbers of rows",
}


@topic.case(**ON_NCCL, each=STEPS)
def a_step_that_needs_its_python_keeps_it(comm, make_step):
    def program(loop):
        loop.use(make_step(loop))
        assert loop.train() == 0

    assert_exact(comm, program, STEPS[make_step])


@topic.case(**ON_NCCL)
def a_setting_that_changes_in_every_step_is_named(comm):
    def program(loop):
        layer = loop.model[1]
        with mock.patch("dpar.graphs.step._CALLS_WITHOUT_A_WORD", 12):
            loop.train(14, after=lambda: setattr(layer, "eps", layer.eps * 1.1))

    assert_exact(comm, program, r"depends on \w+\.eps, which keeps changing")


@topic.case(**ON_NCCL)
def an_argument_that_cannot_be_compared_is_named(comm):
    def program(loop):
        loop.use(lambda x, y, factors: loop.usual_step(x * factors[0], y))
        for factor in range(8):
            loop.results.append(loop.step(*loop.batch(), factors=np.array([factor], float)))

    assert_exact(comm, program, "takes or returns a ndarray")


@topic.case(**ON_NCCL)
def a_second_communicator_is_named(comm):
    def program(loop):
        meet = other.barrier if loop.comm else lambda: None
        loop.use(lambda x, y: (meet(), loop.usual_step(x, y))[1])
        assert loop.train(8) == 0

    with comm.split(0) as other:
        assert_exact(comm, program, "uses another communicator")


@topic.case(ranks=[2], only=None)
def only_nccl_can_be_captured(comm):
    is_staged = comm.device != "cpu" and comm.backend != "nccl"
    assert_exact(comm, Loop.train, *["needs the nccl back end"] * is_staged)


@topic.case(**ON_NCCL)
def double_buffering_runs_eagerly(comm):
    loops = [Loop(comm, double_buffering=True) for _ in range(2)]
    loops[0].use(loops[0].usual_step, graphed=False)
    with oracle.warnings_of(*["double_buffering"] * (comm.rank == 0)):
        for loop in loops:
            loop.train()
    oracle.assert_close(loops[0].outcome(), loops[1].outcome(), TOLERANCE)


def fail():
    raise ValueError("not in a graph")


FAILURES = {"an error": fail, "a wait": torch.cuda.synchronize}


PLACES = ("backward", "the update", "the end")


@topic.case(**ALSO_ALONE, each=[f"{how} in {where}" for how in FAILURES for where in PLACES])
def a_failed_capture_changes_no_state(comm, failure):
    how, where = failure.split(" in ")

    def maybe_fail(place):
        if place == where and torch.cuda.is_current_stream_capturing() and comm.rank == 0:
            FAILURES[how]()

    def make_step(loop):
        scaler = torch.amp.GradScaler(init_scale=4.0)
        loop.model[0].weight.register_hook(lambda _: maybe_fail("backward"))

        prepare = loop.optimizer.prepare_gradients
        loop.optimizer.prepare_gradients = lambda: (maybe_fail("the update"), prepare())

        def step(x, y):
            loop.optimizer.zero_grad()
            loss = loop.loss(x, y)
            scaler.scale(loss).backward()
            scaler.step(loop.optimizer)
            maybe_fail("the end")
            scaler.update()
            return loss

        return step

    def model():
        return oracle.mlp(torch.nn.BatchNorm1d(6), torch.nn.Dropout(), bias=False)

    outcomes = []
    for graphed in (False, True):
        warned = ["could not be captured at .*refusals.py"] * (graphed and comm.rank == 0)
        with oracle.a_bucket_for_each_tensor(), oracle.warnings_of(*warned):
            loop = Loop(comm, model=model)
            loop.use(make_step(loop), graphed)
            assert loop.train() == 0
        outcomes.append(loop.outcome())
    oracle.assert_close(*outcomes, TOLERANCE)


@topic.case(**ON_NCCL)
def a_graph_must_leave_room_for_an_eager_step(comm):
    with mock.patch("torch.cuda.mem_get_info", side_effect=[(100, 100), (40, 100)]):
        assert not assert_exact(comm, Loop.train, "no room for an eager step").replays


@topic.case(**ON_NCCL, each=["AdamW", "RMSprop"])
def a_replay_that_differs_from_the_eager_step_is_dropped(comm, name):
    def program(loop):
        def step(x, y):
            is_captured = loop.comm is not None and torch.cuda.is_current_stream_capturing()
            loop.optimizer.zero_grad()
            (loop.loss(x, y) * (-1 if is_captured else 1)).backward()
            loop.optimizer.step()

        loop.use(step)
        assert loop.train() == 0

    def optimizer(parameters):
        return getattr(optim, name)(parameters, lr=0.01, eps=1e-3)

    assert_exact(comm, program, "differs in the .* when it is replayed", optimizer=optimizer)


@topic.case(**ON_NCCL)
def an_error_in_an_eager_call_is_the_programs(comm):
    loop = Loop(comm)
    loop.replays_at_last()
    x, y = loop.batch()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        loop.step(x[:, :3], y)
    loop.usual_step(x, y)  # The optimizer is its own again.
    loop.replays_at_last()
