"""What a step costs the host once it repeats, and what happens when one rank stops repeating."""

import gc
import os
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpar
from dpar import InputError, MismatchError
from tests import simulated_gpu
from tests.simulated_gpu import counts
from tests.support import oracle
from tests.support.oracle import Parallel, Plain, Topic, sgd

topic = Topic()
ON_NCCL = {"only": ["nccl"], "ranks": [2]}
PACKAGE = os.path.dirname(dpar.__file__)
POLLING = {"wait_until", "_all_arrived", "park_if_failed"}


class CallCounter:
    """Counts dpar's functions that are entered, and the built-ins that they call."""

    def __init__(self):
        self.by_file, self.is_on = Counter(), True

    def __call__(self, frame, event, _):
        code = frame.f_code
        is_ours = code.co_filename.startswith(PACKAGE) and code.co_name not in POLLING
        # The simulator works out batch norm's kernels with their CPU twin.
        if self.is_on and is_ours and event in ("call", "c_call") and not in_the_simulator(frame):
            self.by_file[code.co_filename] += 1


def in_the_simulator(frame):
    while frame.f_code.co_filename.startswith(PACKAGE) and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_filename.endswith("simulated_gpu/kernels.py")


def step(job, model, optimizer, x, y, profiler=None):
    """Backward runs on another thread, which a hook gives the profiler to."""
    sys.setprofile(profiler)
    try:
        optimizer.zero_grad()
        loss = (job.loss if isinstance(job, Parallel) else F.cross_entropy)(model(x), y)
        loss.register_hook(lambda _: sys.setprofile(profiler))
        loss.backward()
        optimizer.step()
    finally:
        sys.setprofile(None)


def stack(width, layers, *kinds):
    parts = [(nn.Linear(width, width), *(kind(width) for kind in kinds)) for _ in range(layers)]
    return nn.Sequential(*(part for each in parts for part in each), nn.Linear(width, 3))


# Each with the most calls, and the most device operations beyond one process's.
MODELS = {
    "20 tensors, 36 MiB": (lambda: stack(1024, 9), 400, 12),
    "20 tensors, 81 MiB": (lambda: stack(1536, 9), 800, 20),
    "302 small tensors": (lambda: stack(8, 150), 1300, 12),
    "20 batch-norm layers": (lambda: stack(8, 20, nn.BatchNorm1d), 2000, None),
}


@contextmanager
def rounds_of(comm):
    """Yields a mock whose calls are the times that the hosts have met."""
    host = comm._group.host
    with mock.patch.object(host, "combine", wraps=host.combine) as combine:
        yield combine


@topic.case(**ON_NCCL, each=MODELS)
def a_steady_step_costs_the_host_little(comm, name):
    make, most_calls, most_operations = MODELS[name]
    model = make().to(comm.device)
    x = torch.randn(2, model[0].in_features, device=comm.device)
    y = torch.zeros(2, dtype=torch.long, device=comm.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(2):
        step(Plain(comm.device), model, optimizer, x, y)
    alone = counts.steps[-1].operations if simulated_gpu.is_on() else 0

    job, counter = Parallel(comm), CallCounter()
    job.wrap(optimizer, job.place(model, torch.float32))
    for _ in range(2):  # The third is the first with no drift check.
        step(job, model, optimizer, x, y)
    held = [each.grad for each in model.parameters()]  # So the allocator must move them all.
    gc.collect()  # Or it might clear up after earlier cases in the middle of the step.
    with rounds_of(comm) as rounds:
        step(job, model, optimizer, x, y, counter)
    counter.is_on = False

    assert all(
        old.data_ptr() != new.grad.data_ptr()
        for old, new in zip(held, model.parameters(), strict=True)
    )
    assert rounds.call_count == 2
    assert 100 < counter.by_file.total() <= most_calls, counter.by_file
    if simulated_gpu.is_on():
        cost, buckets = counts.steps[-1], len(comm._group._early_buckets.buckets)
        assert (cost.events_created, cost.streams_created, cost.uploads) == (0, 0, 0)
        assert cost.host_synchronisations == 0 and cost.cupy_blocks <= buckets
        assert most_operations is None or 0 < cost.operations - alone <= most_operations


def normed_branches(job):
    layers = {name: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for name in "abc"}
    model = job.place(nn.ModuleDict(layers))
    return model, job.wrap(sgd(model), model)


def through(model, route):
    return nn.Sequential(*(model[name] for name in route))


@topic.case(only=["nccl"], ranks=[2, 3], each=["in one pass", "accumulated", "stale", "sharded"])
def the_hosts_do_not_meet_for_batch_norm(comm, kind):
    options = {"stale": {"double_buffering": True}, "sharded": {"shard": True}}.get(kind, {})
    job, passes = Parallel(comm, **options), 3 if kind == "accumulated" else 1
    with oracle.a_bucket_for_each_tensor():
        model, optimizer = normed_branches(job)
        for x, y in job.batches(6, samples=12):
            with rounds_of(comm) as rounds:
                optimizer.zero_grad()
                for left in reversed(range(passes)):
                    with optimizer.no_sync() if left else nullcontext():
                        job.loss(through(model, "abcab")(x), y).backward()
                optimizer.step()
    optimizer.state_dict()  # Waits for what is in flight.
    # For each loss, for the gradients, and to compare what a sharded update would hide.
    assert rounds.call_count == passes + 1 + (kind == "sharded")


@topic.case(only=["nccl"], ranks=[3])
def all_ranks_may_leave_the_usual_route_together(comm):
    def program(job):
        model, optimizer = normed_branches(job)
        for route in ["abc", "ab", "abc", "acb", "abca"]:
            job.train(through(model, route), optimizer, 4)
        return model

    with oracle.a_bucket_for_each_tensor():
        oracle.assert_exact(comm, program)


OTHER_ROUTES = {
    "ac": r"batch norm 'b\.1'.*\n  rank 1 on .*: batch norm 'c\.1'",
    "ab": r"batch norm 'c\.1'.*\n  rank 1 on .*: global_mean",
    "abca": r"global_mean.*\n  rank 1 on .*: batch norm 'a\.1'",
}


@topic.case(only=["nccl"], ranks=[3], each=OTHER_ROUTES)
def one_rank_that_leaves_it_is_named_before_any_weight_changes(comm, route):
    job = Parallel(comm)
    model, optimizer = normed_branches(job)
    job.train(through(model, "abc"), optimizer, 3)
    weights = oracle.bits_of(list(model.parameters()))
    with pytest.raises(MismatchError, match=rf"rank 0 on .*: {OTHER_ROUTES[route]}"):
        job.train(through(model, route if comm.rank == 1 else "abc"), optimizer, 1)
    assert oracle.bits_of(list(model.parameters())) == weights

    # The communicator can still be used, but the layers that ran have moved their statistics.
    dpar.copy_from_rank_0(dict(model.named_buffers()), comm)
    job.train(through(model, "abc"), optimizer, 3)
    oracle.assert_identical_on_all_ranks(comm, list(model.parameters()))


@topic.case(only=["nccl"], ranks=[3])
def a_rank_that_leaves_it_in_backward_joins_the_buckets_that_have_left(comm):
    job = Parallel(comm)
    with oracle.a_bucket_for_each_tensor():
        model, optimizer = normed_branches(job)
        job.train(through(model, "abc"), optimizer, 3)

        def cut_on_rank_1(x):
            hidden = through(model, "ab")(x)
            return model["c"](hidden.detach().requires_grad_() if comm.rank == 1 else hidden)

        both_sides = r"'b\.1'.* backward\n  rank 1 on .*: gradient exchange"
        with pytest.raises(MismatchError, match=both_sides):
            job.train(cut_on_rank_1, optimizer, 1)
        job.train(through(model, "abc"), optimizer, 3)
    oracle.assert_identical_on_all_ranks(comm, list(model.parameters()))


@topic.case(only=["nccl"], ranks=[3])
def a_single_value_is_refused_in_a_steady_step_too(comm):
    job = Parallel(comm)
    model, optimizer = normed_branches(job)
    job.train(model["a"], optimizer, 3)
    variance = model["a"][1].running_var.clone()
    x, y = (each[: comm.rank == 1] for each in next(job.batches()))
    with pytest.raises(InputError, match=r"more than 1 value.*'a\.1'"):
        job.loss(model["a"](x), y)
    assert torch.equal(model["a"][1].running_var, variance)


@topic.case(only=["two hosts"], ranks=[3], gpu=False)
def only_one_rank_a_host_takes_a_check_over_the_network(comm):
    from dpar.comm.backends.mpi import MpiBackend

    real = MpiBackend.combine
    with mock.patch.object(MpiBackend, "combine", autospec=True, side_effect=real) as sent:
        notes = comm._group.check("a check", 10 + comm.rank)
    assert (notes, sent.call_count) == ((10, 12), comm.rank != 1)
