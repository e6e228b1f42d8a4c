"""Steps that are replayed give the eager loop's result."""

import copy
import itertools
import sys
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import dpar
from tests.graphs.loop import ALSO_ALONE, ON_NCCL, TOLERANCE, Loop, adamw, assert_exact, sgd
from tests.nn.cases.steady_steps import CallCounter, rounds_of, stack
from tests.support import oracle

topic = oracle.Topic()


def rmsprop(parameters):
    return optim.RMSprop(parameters, lr=0.01, eps=1e-3)


def unfused_sgd(parameters):
    return optim.SGD(parameters, lr=0.1, momentum=0.9, foreach=True)


def graphs_of(loop):
    return [each.graph for each in loop.step._variants.values() if each.graph]


@topic.case(ranks=[2], only=["shm"], gpu=False)
def on_a_cpu_the_step_is_just_called(comm):
    assert dpar.graphed(print, comm) is print
    assert_exact(comm, Loop.train)


@topic.case(**ALSO_ALONE, each=[adamw, sgd, rmsprop, unfused_sgd])
def schedules_and_rates_set_by_hand_work(comm, optimizer):
    def program(loop):
        schedule = optim.lr_scheduler.CosineAnnealingLR(loop.optimizer, 20)
        loop.replays_at_last(after=schedule.step)
        loop.optimizer.param_groups[0]["lr"] = 0.003
        assert loop.train(2) == 2 or loop.step_is_plain

    [graph] = graphs_of(assert_exact(comm, program, optimizer=optimizer))
    assert len(graph._graphs) == (1 if optimizer in (adamw, sgd) else 2)


@topic.case(**ON_NCCL)
def a_schedule_of_the_momentum_works(comm):
    def program(loop):
        schedule = optim.lr_scheduler.OneCycleLR(loop.optimizer, 0.02, total_steps=20)
        loop.replays_at_last(after=schedule.step)

    assert_exact(comm, program)


@topic.case(**ALSO_ALONE)
def float64_keeps_its_precision(comm):
    assert_exact(comm, Loop.replays_at_last, dtype=torch.float64, tolerance=oracle.TOLERANCE)


@topic.case(**ON_NCCL)
def a_replay_runs_none_of_the_steps_python_and_leaves_the_gradients(comm):
    def program(loop):
        calls = itertools.count()
        loop.use(lambda x, y: (next(calls), loop.usual_step(x, y))[1])
        loop.replays_at_last()
        before = next(calls)
        for samples in (8, 5, 8):
            loop.train(1, samples)
            loop.results.append([each.grad.clone() for each in loop.model.parameters()])
        assert next(calls) - before == (4 if loop.step_is_plain else 2)

    assert_exact(comm, program)


OPTIONS = {
    "small buckets": {},
    "shard": {"shard": True},
    "shard, SGD": {"shard": True, "optimizer": sgd},
    "shard, RMSprop": {"shard": True, "optimizer": rmsprop},
    "shard_gradients": {"shard": True, "shard_gradients": True},
    "shard_gradients, RMSprop": {"shard": True, "shard_gradients": True, "optimizer": rmsprop},
    "wire_dtype": {"wire_dtype": "fp16", "tolerance": 2e-3},
}


@topic.case(**ON_NCCL, each=OPTIONS)
def buckets_that_leave_during_backward_are_captured(comm, name):
    def program(loop):
        def step(x, y):
            loop.loss(x, y).backward()
            loop.optimizer.step()
            loop.optimizer.zero_grad()

        loop.use(step)
        loop.replays_at_last(14)
        loop.train(1, samples=5)
        assert loop.train(3) == 3 or loop.step_is_plain

    with oracle.a_bucket_for_each_tensor():
        assert_exact(comm, program, **OPTIONS[name])


@topic.case(**ON_NCCL, each=["at the start", "in place", "outside"])
def no_sync_accumulates(comm, zeroing):
    def program(loop):
        def step(x, y):
            if zeroing != "outside":
                loop.optimizer.zero_grad(set_to_none=zeroing == "at the start")
            with loop.optimizer.no_sync():
                loop.loss(2 * x, y).backward()
            loop.loss(x, y).backward()
            loop.optimizer.step()

        loop.use(step)
        after = loop.optimizer.zero_grad if zeroing == "outside" else lambda: None
        loop.replays_at_last(after=after)

    assert_exact(comm, program, optimizer=sgd)


def eager_and_graphed(comm, program, **options):
    """For what one process in float64 cannot show: random numbers, and 16 bits."""
    loops = []
    for graphed in (False, True):
        loops.append(loop := Loop(comm, **options))
        loop.use(program(loop), graphed)
        with oracle.warnings_of():
            replays = loop.train(16)
    assert replays >= 3
    return [loop.outcome() for loop in loops]


@topic.case(**ALSO_ALONE)
def dropout_draws_what_the_eager_loop_draws(comm):
    model = partial(oracle.mlp, nn.Dropout())
    outcomes = eager_and_graphed(comm, lambda loop: loop.usual_step, model=model)
    oracle.assert_close(*outcomes, TOLERANCE)


@topic.case(**ALSO_ALONE, each=[adamw, sgd, rmsprop])
def autocast_and_a_grad_scaler_skip_the_same_overflows(comm, optimizer):
    scalers = []

    def program(loop):
        # It overflows in the first steps, and again whenever it has grown.
        scalers.append(scaler := torch.amp.GradScaler(init_scale=2.0**20, growth_interval=2))

        def step(x, y):
            loop.optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = loop.loss(x, y)
            scaler.scale(loss).backward()
            scaler.step(loop.optimizer)
            scaler.update()
            return loss

        return step

    outcomes = eager_and_graphed(comm, program, optimizer=optimizer, model=oracle.mlp)
    oracle.assert_close(*outcomes, 5e-3)
    assert scalers[0].get_scale() == scalers[1].get_scale() <= 2.0**21


@topic.case(**ON_NCCL)
def autocast_may_be_opened_outside_the_step(comm):
    loops = [Loop(comm, model=oracle.mlp) for _ in range(2)]
    loops[0].use(loops[0].usual_step, graphed=False)
    for loop in loops:
        for _ in range(12):
            with torch.autocast("cuda", torch.bfloat16):
                loop.train(1)
    assert loops[1].replays >= 3
    oracle.assert_close(loops[0].outcome(), loops[1].outcome(), 2e-2)


@topic.case(**ON_NCCL, each=["the model", "the step"])
def compiled_code_is_captured(comm, part):
    def program(loop):
        if loop.comm is not None and part == "the model":
            loop.model.compile(backend="aot_eager")
        elif loop.comm is not None:
            loop.use(torch.compile(loop.usual_step, backend="aot_eager"))
        loop.replays_at_last()

    assert_exact(comm, program, model=oracle.mlp)


@topic.case(**ON_NCCL)
def two_optimizers_take_turns_in_one_step(comm):
    def program(loop):
        other = Loop(loop.comm, optimizer=rmsprop)

        def step(x, y):
            return loop.usual_step(x, y), other.usual_step(-x, y), loop.usual_step(2 * x, y)

        loop.use(step)
        loop.replays_at_last()

    assert_exact(comm, program)


@topic.case(**ON_NCCL)
def a_loss_may_gather_equal_shares_of_the_batch(comm):
    def program(loop):
        def loss(x, y):
            rows = dpar.global_cat(loop.model(x), loop.comm) if loop.comm else loop.model(x)
            return F.softplus(rows @ rows.T).mean()

        loop.loss = loss
        loop.replays_at_last(samples=9)

    assert_exact(comm, program, model=oracle.mlp)


@topic.case(**ALSO_ALONE)
def sums_kept_by_the_program_count_each_step_once(comm):
    def program(loop):
        def step(x, y):
            totals[0].add_(loop.usual_step(x, y))

        loop.use(step)
        totals = [None]
        for _ in range(2):
            totals[0] = torch.zeros((), dtype=loop.dtype, device=loop.device)
            loop.replays_at_last()
            loop.results.append(totals[0].clone())

    assert_exact(comm, program)


def restore_state(loop):
    model, optimizer = copy.deepcopy((loop.model.state_dict(), loop.optimizer.state_dict()))
    loop.train(2)
    loop.earlier_state = loop.optimizer.state_dict()  # This keeps the old tensors alive.
    loop.model.load_state_dict(model)
    loop.optimizer.load_state_dict(optimizer)


def replace_the_optimizer(loop):
    loop.earlier_optimizer, loop.optimizer = loop.optimizer, sgd(loop.model.parameters())
    if loop.comm is not None:
        dpar.create_multi_node_optimizer(loop.optimizer, loop.comm, model=loop.model)


def replace_a_weight(loop):
    loop.earlier_weight = weight = loop.model[0].weight.data
    loop.model[0].weight.data = weight / 2


CHANGES = {
    "mode": lambda loop: loop.model[1].eval(),
    "frozen": lambda loop: loop.model[0].requires_grad_(False),
    "weight decay": lambda loop: loop.optimizer.param_groups[0].update(weight_decay=0.5),
    "a layer's setting": lambda loop: setattr(loop.model[1], "eps", 0.1),
    "a hook": lambda loop: loop.model[0].register_forward_hook(lambda _, __, out: out.sin()),
    "a gradient hook": lambda loop: loop.model[0].weight.register_hook(torch.neg),
    "restored state": restore_state,
    "another optimizer": replace_the_optimizer,
    "a weight's memory": replace_a_weight,
}


@topic.case(**ON_NCCL, each=CHANGES)
def a_change_is_captured_again(comm, name):
    def program(loop):
        loop.replays_at_last()
        CHANGES[name](loop)
        loop.replays_at_last(14)

    assert_exact(comm, program)


@topic.case(**ON_NCCL)
def a_change_for_one_call_keeps_the_graph(comm):
    def program(loop):
        loop.replays_at_last()
        loop.model.eval()
        assert loop.train(1) == 0
        loop.model.train()
        loop.replays_at_last(2)

    assert_exact(comm, program)


@topic.case(**ON_NCCL)
def a_variable_of_the_step_may_change_on_one_rank(comm):
    def program(loop):
        factor, unused = 1.0, 0
        loop.use(lambda x, y: loop.usual_step(x * factor + unused * 0, y))
        loop.replays_at_last(18)
        factor = 2.0
        loop.replays_at_last(18)
        unused = loop.comm.rank if loop.comm else 0
        assert loop.train(1) == 0
        loop.replays_at_last()

    assert_exact(comm, program)


class Trainer:
    def __init__(self, loop):
        self.loop, self.settings, self.scale, self.step = loop, {"shift": 0.0}, 1.0, 0

    def train(self, x, y):
        self.loop.optimizer.zero_grad()
        self.loop.loss(sum(x * self.scale for _ in [0]) + self.settings["shift"], y).backward()
        self.loop.optimizer.step()


@topic.case(**ON_NCCL)
def so_may_an_attribute_or_a_key_that_it_spells_out(comm):
    def program(loop):
        def count():
            trainer.step += 1  # The step does not read this.

        loop.use((trainer := Trainer(loop)).train)
        loop.replays_at_last(18, after=count)
        trainer.scale = 2.0
        loop.replays_at_last(18)
        trainer.settings["shift"] = 1.0
        loop.replays_at_last()

    assert_exact(comm, program, model=oracle.mlp)


@topic.case(**ON_NCCL)
def a_graph_outlives_another_that_is_dropped(comm):
    def program(loop):
        for samples in (8, 6):
            loop.replays_at_last(samples=samples)
        with mock.patch("dpar.graphs.step._REMEMBERED_CALLS", 5):
            loop.train(1, samples=5)
        loop.replays_at_last(2, samples=6)

    assert len(graphs_of(assert_exact(comm, program))) == 1


@topic.case(**ON_NCCL)
def two_steps_may_share_a_model_as_a_gans_do(comm):
    def program(critic):
        generator = Loop(critic.comm, model=partial(nn.Linear, 4, 4))
        loss = critic.loss
        critic.loss = lambda x, y: loss(generator.model(x).detach(), y)
        generator.loss = lambda x, y: -loss(generator.model(x), y)
        for _ in range(26):
            replays = critic.train(1) + generator.train(1)
        assert replays == 2 or critic.step_is_plain
        critic.results += generator.results

    assert_exact(comm, program, model=oracle.mlp)


@topic.case(**ON_NCCL)
def a_step_hook_on_one_rank_runs_in_every_step(comm):
    def program(loop):
        calls = itertools.count()
        if loop.comm is None or loop.comm.rank == 0:
            loop.optimizer.register_step_post_hook(lambda *_: next(calls))
        loop.replays_at_last()
        assert next(calls) == 12 or loop.comm.rank

    assert_exact(comm, program)


@topic.case(only=["nccl"], ranks=[2])
def a_library_may_read_the_device_unless_it_is_captured(comm):
    library = {"torch": torch, "__name__": "library"}
    source = "def check(x): return torch.cuda.is_current_stream_capturing() or x.sum().item()"
    exec(compile(source, "/site-packages/library.py", "exec"), library)

    def program(loop):
        loop.use(lambda x, y: (library["check"](x), loop.usual_step(x, y))[1])
        loop.replays_at_last()

    assert_exact(comm, program)


@topic.case(**ON_NCCL)
def a_few_shapes_get_a_graph_each(comm):
    def program(loop):
        # The first rank has 3 samples in both of the first two, and the last has none of 2.
        sizes = (8, 7, 12, 2, 15)
        for samples in itertools.islice(itertools.cycle(sizes), 40):
            loop.train(1, samples)
        replays = sum(loop.train(1, samples) for samples in sizes)
        assert replays == 4 or loop.step_is_plain

    loop = assert_exact(comm, program, model=oracle.mlp, optimizer=sgd)
    assert len({each.pool for each in graphs_of(loop)}) == 1


@topic.case(**ON_NCCL)
def a_borrowed_sample_counts_for_nothing(comm):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(11, 4, generator=generator), torch.randint(3, (11,), generator=generator)

    def program(loop):
        # Every rank has one sample of each batch, but in the last, one of those is borrowed.
        batches = list(zip(x.double().split(3), y.split(3), strict=True))
        if loop.comm is not None:
            data = torch.utils.data.TensorDataset(x, y)
            batches = dpar.create_loader(data, loop.comm, 3, shuffle=False, on_empty="borrow")
        for _ in range(5):
            loop.results += [loop.step(*batch) for batch in batches]
        assert loop.replays >= 6 or loop.step_is_plain

    assert_exact(comm, program, model=oracle.mlp)


@topic.case(**ON_NCCL, each=["plain", "sharded"])
def drift_is_found_between_replays(comm, kind):
    loop = Loop(comm, shard=kind == "sharded")
    loop.replays_at_last(14)
    with torch.no_grad():
        loop.model[0].weight += comm.rank
    with pytest.raises(dpar.MismatchError, match="drifted apart"):
        loop.train(2)


@topic.case(**ON_NCCL)
def ranks_with_other_rates_are_stopped(comm):
    loop = Loop(comm)
    loop.replays_at_last()
    loop.optimizer.param_groups[0]["lr"] = 0.01 * (comm.rank + 1)
    with pytest.raises(dpar.MismatchError, match=r"lr 0\.02"):
        loop.train(1)


@topic.case(**ON_NCCL, each=["plain", "sharded"])
def the_state_is_the_eager_loops_and_resumes_either_way(comm, kind):
    options = {"shard": kind == "sharded"}
    graphed, eager = Loop(comm, **options), Loop(comm, **options)
    eager.use(eager.usual_step, graphed=False)
    for _ in range(2):
        for loop in (graphed, eager):
            loop.train()
        states = [copy.deepcopy(each.optimizer.state_dict()) for each in (graphed, eager)]
        assert states[0]["param_groups"] == states[1]["param_groups"]
        assert states[0].keys() == states[1].keys()
        oracle.assert_close(states[0]["state"], states[1]["state"], TOLERANCE)
        eager.optimizer.load_state_dict(states[0])
        graphed.optimizer.load_state_dict(states[1])
    assert graphed.replays >= 6
    oracle.assert_close(graphed.outcome(), eager.outcome(), TOLERANCE)


@topic.case(only=["nccl"], ranks=[2], each=["2 layers", "20 layers", "20 layers, sharded"])
def a_replay_costs_at_most_100_calls_and_one_round(comm, size):
    model = partial(stack, 4, int(size[:2]), nn.BatchNorm1d)
    loop = Loop(comm, model=model, shard="sharded" in size)
    loop.replays_at_last()
    batch, counter = loop.batch(), CallCounter()
    loop.optimizer.param_groups[0]["lr"] = 0.002
    with rounds_of(comm) as rounds:
        sys.setprofile(counter)
        loop.step(*batch)
        sys.setprofile(None)
    assert rounds.call_count == 1
    assert 0 < counter.by_file.total() <= 100, counter.by_file


@topic.case(**ON_NCCL, each=["kept", "raising"])
def closing_never_waits_for_a_graph(comm, ending):
    own = comm.split(0)
    with pytest.raises(KeyError) if ending == "raising" else nullcontext(), own:
        loop = Loop(own)
        loop.replays_at_last()
        if ending == "raising":
            raise KeyError
    own.close()
    with pytest.raises(dpar.JobError, match="closed"):
        loop.train(1)
