"""Loops that would part the replicas give one process's result, or a message with the cause."""

import copy
import random
import tempfile
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpar
from dpar import MismatchError
from dpar.nn.fingerprints import differing
from tests.nn.cases import batches, loops, sharded_gradients
from tests.support import oracle
from tests.support.oracle import FEW, ONCE, Parallel, Topic, exact, mlp, sgd, warnings_of

topic = Topic()


def on_rank_0(comm, *patterns):
    return warnings_of(*patterns if comm.rank == 0 else ())


def adding_a_term(job, at=range(4), clip=False, steps=4, how="in place"):
    """Adds the gradient of a second loss, which each rank has only its own part of."""
    model = job.place(mlp())
    optimizer, weight = job.wrap(sgd(model), model), model[2].weight
    for step, (x, y) in enumerate(job.batches(steps)):
        optimizer.zero_grad()
        job.loss(model(x), y).backward()
        if step in at:
            term = torch.autograd.grad(job.mean(model(x).sin().sum(), len(x)), weight)[0]
            if how == "assigned":
                weight.grad = weight.grad + term
                getattr(optimizer, "prepare_gradients", lambda: None)()
            else:
                (weight.grad.data if how == "unseen" else weight.grad).add_(term)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return model, optimizer


GRADIENT = r"(?s)the gradient of \d\.\w+, which was changed in place.*p\.grad = p\.grad \+"
WEIGHTS = r"(?s)drifted apart:\n.*2\.weight.*\.grad in place"
MODES = {"whole": {}, "sharded": {"shard": True}, "scattered": sharded_gradients.OPTIONS}


@topic.case(**FEW)
def a_term_that_is_assigned_is_averaged(comm):
    oracle.assert_exact(comm, lambda job: adding_a_term(job, clip=True, how="assigned")[0])


@topic.case(ranks=[2], only=["mpi"], each=MODES)
def a_term_added_in_place_is_an_error_whenever_it_begins(comm, mode):
    """Step 10 comes between two regular checks, and the loop ends before the second."""
    for first in (0, 9):
        job, clips = Parallel(comm, **MODES[mode]), mode != "scattered"
        expected = WEIGHTS.replace(r"2\.weight", "") if first and mode == "whole" else GRADIENT
        with sharded_gradients.as_a_large_model(), pytest.raises(MismatchError, match=expected):
            adding_a_term(job, at=range(first, 11), clip=clips, steps=11)


@topic.case(**ONCE)
def a_term_added_in_place_in_one_step_is_named(comm):
    with pytest.raises(MismatchError, match=GRADIENT):
        adding_a_term(Parallel(comm), at=[1])
    # The third step has no check, so the fourth finds what it did.
    with pytest.raises(MismatchError, match=WEIGHTS):
        adding_a_term(Parallel(comm), at=[2])
    # Sharded replicas stay the same whatever they apply, so no later check would find it.
    with pytest.raises(MismatchError, match=GRADIENT):
        adding_a_term(Parallel(comm, shard=True), at=[2])


@topic.case(ranks=[2], only=["mpi"], gpu=False)
def a_term_that_recurs_between_the_checks_of_scattered_gradients_is_an_error(comm):
    with sharded_gradients.as_a_large_model(), pytest.raises(MismatchError, match=GRADIENT):
        adding_a_term(Parallel(comm, **MODES["scattered"]), at=[9, 13], steps=14)


@topic.case(**ONCE, gpu=False)
def passes_that_differ_bring_no_extra_checks(comm):
    job, choose = Parallel(comm), random.Random(comm.rank)
    experts = job.place(nn.ModuleList(nn.Linear(4, 3) for _ in range(6)))
    optimizer = job.wrap(sgd(experts))
    for step, (x, y) in enumerate(job.batches(15), 1):
        with oracle.collectives_of(comm) as labels:
            optimizer.zero_grad()
            for expert in experts if step == 1 else choose.choices(experts, k=3):
                job.loss(expert(x), y).backward()
            nn.utils.clip_grad_norm_(experts.parameters(), 0.05)
            optimizer.step()
        assert ("comparing the weights" in labels) == (step in (1, 2, 4, 8))


@topic.case(**ONCE, gpu=False)
def ranks_that_a_signal_stops_at_different_updates_are_not_compared(comm):
    with comm.split(0) as own:
        model, optimizer = adding_a_term(Parallel(own), at=[], steps=4)
        optimizer.zero_grad()
        model[0].bias.sum().backward()
        if own.rank == 0:
            optimizer.step()


@topic.case(ranks=[2], only=["mpi"])
def the_same_term_on_every_rank_may_be_added_to_scattered_gradients(comm):
    def program(job):
        model = job.place(mlp())
        optimizer = job.wrap(sgd(model), model)
        for x, y in job.batches(5):
            optimizer.zero_grad()
            job.loss(model(x), y).backward()
            model[2].weight.grad += 0.1 * model[2].weight.detach()
            optimizer.step()
        return model

    with warnings_of():
        sharded_gradients.assert_exact(comm, program)


@topic.case(**ONCE, each=["the model", "a dict", "closing"])
def replicas_are_compared_before_a_save_and_at_the_end(comm, way):
    own = comm.split(0)
    model, _ = adding_a_term(Parallel(own), at=[2], steps=3, how="unseen")
    with tempfile.TemporaryDirectory() as folder, dpar.Checkpointer(folder, own) as checkpointer:
        if way != "closing":
            with pytest.raises(MismatchError, match=WEIGHTS):
                checkpointer.save(3, model=model if way == "the model" else model.state_dict())
            assert checkpointer.restore() is None
    if way == "closing":
        with pytest.raises(MismatchError, match=WEIGHTS):
            own.close()
    own.close()


@topic.case(**ONCE, each=["loaded", "cast and cast back"])
def after_training_one_rank_may_make_the_model_its_own(comm, change):
    with comm.split(0) as own:
        model, _ = adding_a_term(Parallel(own), at=[], steps=3)
        if own.rank == 0:
            model.load_state_dict(
                mlp().state_dict()
            ) if change == "loaded" else model.half().double()


@topic.case(**ONCE, each=["as well", "never"])
def updates_from_gradient_hooks_are_named(comm, stepping):
    job = Parallel(comm)
    model = job.place(mlp())
    optimizer, unwrapped = job.wrap(sgd(model), model), sgd(model[2])

    def update(_):
        unwrapped.step()
        unwrapped.zero_grad()

    model[2].weight.register_post_accumulate_grad_hook(update)
    with pytest.raises(MismatchError, match=r"(?s)2\.weight has checksum.*a gradient hook"):
        for x, y in job.batches(2):
            job.loss(model(x), y).backward()
            if stepping == "as well":
                optimizer.step()


class Codebook(nn.Module):
    """Replaces each row by the nearest code, and moves the codes to the mean of their rows."""

    def __init__(self, mean, codes=3, width=6):
        super().__init__()
        self.mean = mean
        self.register_buffer("usage", torch.ones(codes, 1))
        self.register_buffer("sums", torch.randn(codes, width))

    def forward(self, z):
        with torch.no_grad():
            codes = self.sums / self.usage
            nearest = (z[:, None] - codes).square().sum(2).argmin(1)
            if self.training:
                members = F.one_hot(nearest, len(codes)).to(z.dtype).T
                self.usage.lerp_(self.mean(members.sum(1, keepdim=True), len(z)), 0.1)
                self.sums.lerp_(self.mean(members @ z, len(z)), 0.1)
        return z + (codes[nearest] - z).detach()


@topic.case(**FEW)
def a_codebook_that_learns_from_the_whole_batch_is_exact(comm):
    def program(job):
        model = job.place(mlp(Codebook(job.mean)))
        job.train(model, job.wrap(sgd(model), model), 4)
        return model

    with warnings_of():
        oracle.assert_exact(comm, program)


class Centring(nn.Module):
    """From its call number `start` on, it follows the mean of this rank's rows."""

    def __init__(self, how="in place", start=1):
        super().__init__()
        self.how, self.waits = how, start - 1
        if how == "frozen":
            self.centre = nn.Parameter(torch.zeros(6), requires_grad=False)
        else:
            self.register_buffer("centre", torch.zeros(6), persistent=how != "not saved")

    def forward(self, x):
        self.waits -= 1
        if self.waits < 0 and self.how == "replaced":
            self.centre = (self.centre + x.detach().mean(0)) / 2
        elif self.waits < 0:
            self.centre.lerp_(x.detach().mean(0), 0.5)
        return x - self.centre


def train_on_shares(comm, model, steps, **options):
    job = Parallel(comm, **options)
    optimizer = job.wrap(sgd(model.to(comm.device, torch.float64)), model)
    for _ in range(steps):
        optimizer.zero_grad()
        model(job.mine(torch.randn(9, 4, dtype=torch.float64), 2)).sin().sum().backward()
        optimizer.step()
    return optimizer


BUFFER = r"(?s)1\.centre.* has checksum.*dpar\.global_mean.*checks\.local_buffers"


@topic.case(**ONCE, each=["in place", "replaced", "not saved", "frozen"])
def a_buffer_that_learns_from_one_ranks_rows_is_an_error(comm, how):
    for shard in (False, True):
        with pytest.raises(MismatchError, match=BUFFER):
            train_on_shares(comm, mlp(Centring(how)), 1, shard=shard)
    own, model = comm.split(0), mlp(Centring(how, start=3))
    train_on_shares(own, model, 3)  # The third step has no check.
    with pytest.raises(MismatchError, match=BUFFER):
        own.close()
    own.close()


@topic.case(**ONCE)
def a_huge_element_hides_no_drift(comm):
    model, rounding = mlp(), 1 + comm.rank * 4e-16
    model.register_buffer("top", torch.zeros(3))
    optimizer = train_on_shares(comm, model, 0)
    model.top.copy_(model.top.new_tensor([-torch.inf, -1e18 * rounding, rounding]))
    optimizer.check_drift()
    assert model.top.tolist() == [-torch.inf, -1e18, 1]
    for huge in (-1e18, -1e18 * rounding):
        model.top.copy_(model.top.new_tensor([-1e18, huge, comm.rank]))
        with pytest.raises(MismatchError, match=r"(?s)top has checksum.*a frozen one a buffer"):
            optimizer.check_drift()


@topic.case(**ONCE, gpu=False)
def a_buffer_that_drifts_between_checks_is_not_saved(comm):
    train_on_shares(comm, model := mlp(Centring(start=3)), 3)
    with (
        tempfile.TemporaryDirectory() as folder,
        dpar.Checkpointer(folder, comm) as checkpointer,
        pytest.raises(MismatchError, match=BUFFER),
    ):
        checkpointer.save(3, model=model)


@topic.case(**ONCE, gpu=False, each=["in place", "replaced"])
def after_training_one_rank_may_run_the_model_alone(comm, how):
    with comm.split(0) as own:
        train_on_shares(own, model := mlp(Centring(how, start=4)), 3)
        if own.rank == 0:
            model(torch.ones(2, 4, dtype=torch.float64))


@topic.case(**ONCE, gpu=False)
def local_buffers_are_left_alone_by_every_optimizer(comm):
    with comm.split(0) as own, warnings_of():
        model = mlp(Centring("replaced"), nn.BatchNorm1d(6))
        model.register_buffer("later", None)
        model.register_buffer("identity", torch.tensor(own.rank))
        globs = ["*.centre", "2.*", "later", "identity"]
        first = train_on_shares(own, model, 1, local_buffers=globs)
        model.later = torch.tensor(own.rank)
        train_on_shares(own, model, 3)
        first.check_drift()
        assert model.identity == model.later == own.rank
    with pytest.raises(dpar.InputError, match=r"'center', which matches none.*1\.centre"):
        train_on_shares(comm, mlp(Centring()), 0, local_buffers=["center"])
    with pytest.raises(ValueError, match="pass model="):
        Parallel(comm, local_buffers=["*"]).wrap(sgd(mlp()))


@topic.case(**ONCE, gpu=False)
def batch_norm_that_is_not_synchronised_over_all_ranks_is_only_named(comm):
    with comm.split(comm.rank) as alone:
        for model in (oracle.normed_mlp(), dpar.convert_batchnorm(oracle.normed_mlp(), alone)):
            with on_rank_0(comm, r"1\.running_mean.*convert_batchnorm"):
                train_on_shares(comm, model, 2)


class Positions(nn.Module):
    """Keeps a table that is as long as the longest input so far."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(0), persistent=False)

    def forward(self, x):
        if len(x) > len(self.table):
            self.table = torch.arange(len(x)).to(x).cos()
        return x + self.table[: len(x), None]


@topic.case(**ONCE)
def caches_spectral_norm_and_a_teacher_raise_no_alarm(comm):
    job = Parallel(comm)
    student = job.place(mlp(Positions(), nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))))
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = job.wrap(sgd(student), nn.ModuleList([student, teacher]))
    with warnings_of():
        for x, _ in job.batches(4):
            optimizer.zero_grad()
            job.mean((student(x) - teacher(x + 1)).square().sum(), len(x)).backward()
            optimizer.step()
            for mean, weight in zip(teacher.parameters(), student.parameters(), strict=True):
                mean.lerp_(weight.detach(), 0.1)
        assert len(set(comm.allgather_object(len(student[1].table)))) > 1
        vector = next(student[2].buffers())
        vector.mul_(1 + 4e-16 * comm.rank)  # As another processor might round it.
        optimizer.check_drift()
    oracle.assert_identical_on_all_ranks(comm, vector)


@topic.case(**FEW)
def one_flipped_bit_is_found_wherever_it_is(comm):
    sizes = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp64": torch.float64}
    tensors = {name: torch.randn(70, 301).to(dtype).T for name, dtype in sizes.items()}
    model = nn.ParameterDict(tensors).to(comm.device)
    optimizer = Parallel(comm).wrap(sgd(model), model)
    optimizer.check_drift()
    # The lowest bit of the first element, a sign in the middle, and a bit of the last element.
    for name, byte, bit in [("fp32", 0, 1), ("bf16", 20_001, 128), ("fp64", -8, 1)]:
        raw = model[name].detach().T.view(-1).view(torch.uint8)
        raw[byte] ^= bit * (comm.rank == 1)
        with pytest.raises(MismatchError, match=rf"\n  rank 1 on [^,]*: {name} has checksum"):
            optimizer.check_drift()
        raw[byte] ^= bit * (comm.rank == 1)


@topic.case(**FEW)
@exact
def the_checks_wait_for_a_rank_that_skips_backward(job):
    """An optimizer that has yet to step is checked after backward, and the other in `step()`."""
    model = job.place(mlp())
    optimizer, idle = job.wrap(sgd(model[0])), job.wrap(sgd(model[2]))
    for x, y in job.batches():
        model.zero_grad()
        if len(x):
            (F.cross_entropy(model(x), y, reduction="sum") * job.size / 8).backward()
        optimizer.step()
    idle.step()
    return model


ORDINARY = [
    loops.stock_clipping.program,
    lambda job: loops.grad_scaler_with_an_overflow_on_one_rank.program(job, "unfused"),
    lambda job: batches.accumulation_with_a_short_last_window.program(job, "every pass"),
    lambda job: batches.accumulation_with_a_short_last_window.program(job, "no_sync to the end"),
]


@topic.case(**ONCE, gpu=False, each=["whole", "sharded"])
def ordinary_loops_raise_no_alarm(comm, kind):
    with warnings_of():
        for program in ORDINARY:
            oracle.assert_exact(comm, program, shard=kind == "sharded", drift_every_steps=1)


@topic.case(ranks=[2], only=["mpi"])
def scaling_sharded_gradients_raises_no_alarm(comm):
    job = Parallel(comm, **sharded_gradients.OPTIONS, drift_every_steps=1)
    with sharded_gradients.as_a_large_model(), warnings_of():
        model = job.place(oracle.normed_mlp())
        optimizer = job.wrap(sgd(model), model)
        for step, (x, y) in enumerate(job.batches(4)):
            with optimizer.no_sync() if step == 2 else nullcontext():
                job.loss(model(x), y).backward()
            if step % 2:
                nn.utils.clip_grad_value_(model.parameters(), 0.05)
                model[0].weight.grad /= 2
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)


@topic.case(**ONCE, gpu=False)
def checks_thin_out_and_0_turns_them_off(comm):
    def checked_steps(steps, **options):
        job, checked = Parallel(comm, **options), []
        model = job.place(mlp())
        optimizer = job.wrap(sgd(model), model)
        for step in range(1, steps + 1):
            with oracle.collectives_of(comm) as labels:
                job.train(model, optimizer, 1)
            found = {f"comparing the {each}" in labels for each in ("weights", "gradients")}
            assert len(found) == 1
            checked += [step] * found.pop()
        return checked

    assert checked_steps(20, drift_every_steps=6) == [1, 2, 4, 6, 12, 18]
    assert checked_steps(9, shard=True) == [1, 2, 4, 8]
    assert checked_steps(4, drift_every_steps=0, shard=True) == []

    job = Parallel(comm, drift_every_steps=0)
    model, _ = adding_a_term(job)
    with pytest.raises(AssertionError, match="the ranks differ"):
        oracle.assert_identical_on_all_ranks(comm, model)
    for value in (-1, 0.5, None):
        with pytest.raises(ValueError, match="drift_every_steps must be 0 or more"):
            Parallel(comm, drift_every_steps=value).wrap(sgd(model))
    with pytest.raises(MismatchError, match=r"drift_every_steps=0\n.*drift_every_steps=1"):
        Parallel(comm, drift_every_steps=comm.rank).wrap(sgd(model))


@topic.case(**ONCE, each=["rounding", "a weight under sharding", "a step hook under sharding"])
def a_change_between_checks_on_one_rank_is_found(comm, kind):
    def program(job):
        model = job.place(mlp())
        optimizer, weight = job.wrap(sgd(model), model), model[2].weight
        job.train(model, optimizer, 2)
        if "hook" in kind:

            @optimizer.register_step_pre_hook
            def add_a_term(*_):
                weight.grad += job.rank

        elif job.rank:
            weight.detach().mul_(1 + 4e-16 if kind == "rounding" else 2)
        job.train(model, optimizer, 2 if kind == "rounding" else 1)
        return model

    if kind == "rounding":
        with on_rank_0(comm, r"differ by rounding in 2\.weight"):
            oracle.assert_exact(comm, program)
    else:
        with pytest.raises(MismatchError, match=r"2\.weight has checksum"):
            program(Parallel(comm, shard=True))


@topic.case(**ONCE)
def a_weight_that_a_closure_writes_is_found_under_sharding(comm):
    job = Parallel(comm, shard=True)
    model = job.place(mlp())
    optimizer = job.wrap(sgd(model), model)
    job.train(model, optimizer, 2)

    def closure():
        model[2].weight.detach().add_(comm.rank)
        model[2].weight.sum().backward()

    with pytest.raises(MismatchError, match=r"2\.weight has checksum"):
        optimizer.step(closure)


@topic.case(**ONCE)
def gradients_may_be_assigned_in_inference_mode_under_sharding(comm):
    def program(job):
        model = job.place(mlp())
        optimizer = job.wrap(sgd(model), model)
        for x, y in job.batches(4):
            optimizer.zero_grad()
            job.loss(model(x), y).backward()
            with torch.inference_mode():
                for each in model.parameters():
                    each.grad = each.grad.clamp(-0.01, 0.01)
                optimizer.step()
        return model

    oracle.assert_exact(comm, program, shard=True)


@topic.case(**ONCE, gpu=False)
def harmless_differences_raise_no_alarm(comm):
    job = Parallel(comm)
    model = job.place(mlp())
    model.register_buffer("opaque", torch.ones(2).to_mkldnn())
    optimizer, weight = job.wrap(sgd(model)), model[2].weight
    clean = weight.detach().clone()
    with warnings_of():
        for x, y in job.batches(2):  # Each pass has this rank's own noise, as in m-SAM.
            weight.detach().add_(comm.rank)
            job.loss(model(x), y).backward()
            weight.detach().copy_(clean)
        weight.grad.fill_(torch.nan).copysign_(comm.rank - 0.5)
        optimizer.step()
        optimizer.check_drift()
    assert not differing(comm._group, "buffers", dict(model.named_buffers()))
    assert differing(comm._group, "buffers", {"moved": torch.eye(2)[comm.rank].to_sparse()})
