"""Checkpoints that several ranks write and read. The sizes are scaled down to cut every tensor."""

import errno
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import dpar
from dpar import InputError, JobError, MismatchError
from dpar.checkpoint import format, pieces
from dpar.checkpoint.digests import digests
from dpar.checkpoint.download import DeviceToHostCopier
from dpar.checkpoint.interval import SaveTimer
from dpar.checkpoint.pieces import Window
from dpar.util import stop_signals
from dpar.util.torch_private import tensors_among
from tests import simulated_gpu
from tests.support import launch, oracle

PART_BYTES = 400
suite = oracle.Topic(__file__)
SOME = {"ranks": [2, 3], "only": ["shm", "two hosts"]}
OPTIMIZERS = {
    "Adam": lambda parameters: torch.optim.Adam(parameters, 0.1, amsgrad=True),
    "NAdam": lambda parameters: torch.optim.NAdam(parameters, 0.1),
    "Adafactor": lambda parameters: torch.optim.Adafactor(parameters, 0.1),
}


@contextmanager
def small_files():
    with (
        mock.patch("dpar.checkpoint.pieces.PART_BYTES", PART_BYTES),
        mock.patch("dpar.checkpoint.plan.SMALLEST_SHARE_BYTES", 100),
        mock.patch("dpar.checkpoint.frozen._WORTH_A_FILE", 100),
        mock.patch("dpar.optim.sharding._SMALLEST_PIECE", 4),
    ):
        yield


@contextmanager
def shared_folder(comm):
    with tempfile.TemporaryDirectory() as mine, small_files():
        yield Path(comm.broadcast_object(mine))
        comm.barrier()


def training(job, seed=0, kind="Adam"):
    torch.manual_seed(seed)
    layers = nn.Conv2d(2, 9, 2), nn.Tanh(), nn.Flatten(), nn.Linear(36, 5), nn.Linear(5, 5)
    model = nn.Sequential(*layers, nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 3))
    model[6].weight = model[4].weight
    model[3].requires_grad_(False)
    model = job.place(model).to(memory_format=torch.channels_last)
    return {"model": model, "optimizer": job.wrap(OPTIMIZERS[kind](model.parameters()), model)}


def train(job, run):
    job.train(**run, shape=(2, 3, 3))
    return run


def holding(value):
    """A module that is large enough for every rank to write some of it."""
    return nn.ParameterDict({"x": nn.Parameter(torch.full((2000,), float(value)))})


def bytes_in(states):
    return sum(tensor.nbytes for tensor in tensors_among(list(states)))


def state_of(run):
    return [run["model"].state_dict(), run["optimizer"].state_dict()["state"]]


def assert_resumes(folder, comm, kind="Adam", **options):
    """Three steps on from a checkpoint of step 3 must give what one process gives in six."""
    job, plain = oracle.Parallel(comm, **options), oracle.Plain(comm.device)
    run = training(job, seed=1, kind=kind)
    with dpar.Checkpointer(folder, comm) as checkpointer:
        assert checkpointer.restore(**run) == 3
    expected = train(plain, train(plain, training(plain, kind=kind)))
    oracle.assert_close(state_of(train(job, run)), state_of(expected))


def save_step_3(folder, comm, kind="Adam", window_mib=256, **options):
    job = oracle.Parallel(comm, **options)
    run = train(job, training(job, kind=kind))
    with dpar.Checkpointer(folder, comm, window_mib=window_mib) as checkpointer:
        checkpointer.save(3, **run)
        return train(job, run)  # While the checkpoint is being written.


@contextmanager
def blind(comm, ranks):
    with mock.patch("os.access", lambda *_: comm.rank not in ranks):
        yield


@suite.case(each=OPTIMIZERS, **SOME)
def sharded_or_not_it_resumes_on_any_ranks(comm, kind):
    for saved, restored in [(True, False), (False, True), ("gradients", True)]:
        with shared_folder(comm) as folder:
            save_step_3(folder, comm, kind, shard=bool(saved), shard_gradients=saved == "gradients")
            assert_resumes(folder, comm, kind, shard=restored)
            with comm.split(comm.rank == 0) as fewer:
                if comm.rank:
                    assert_resumes(folder, fewer, kind, shard=True)
                comm.barrier()


@suite.case(each=[0, 0.0005, 256], **SOME)
def ranks_write_side_by_side_and_copy_only_the_window(comm, window_mib):
    with (
        shared_folder(comm) as folder,
        mock.patch.object(
            Window, "start_copy", autospec=True, side_effect=Window.start_copy
        ) as copy,
        mock.patch.object(format, "write_part", wraps=format.write_part) as write,
    ):
        with mock.patch.object(pieces, "broadcast", None):
            unbroken = save_step_3(folder, comm, window_mib=window_mib, shard=True)
        sizes = [pieces.size_of(call.args[1]) for call in write.call_args_list]
        shares = comm.allgather_object(sum(sizes))
        assert min(shares[1:]) > 500 and sum(shares[1:]) < 6000
        assert sorted(sizes)[-1] <= PART_BYTES
        in_window = sum(map(pieces.size_of, copy.call_args.args[1]))
        assert in_window <= window_mib * 2**20 and (in_window > 0) == (window_mib > 0)

        job = oracle.Parallel(comm, shard=True)
        resumed = training(job, seed=1)
        with dpar.Checkpointer(folder, comm) as checkpointer:
            checkpointer.restore(**resumed)
        assert oracle.bits_of(state_of(train(job, resumed))) == oracle.bits_of(state_of(unbroken))


@suite.case(**oracle.FEW)
def restoring_makes_no_second_copy(comm):
    job = oracle.Parallel(comm, shard=True)
    with shared_folder(comm) as folder, dpar.Checkpointer(folder, comm) as checkpointer:
        run = train(job, training(job))
        checkpointer.save(3, **run)
        model, optimizer = run.values()
        own_bytes = bytes_in(optimizer.state.values())
        with (
            mock.patch.object(nn.Module, "load_state_dict", autospec=True) as load_model,
            mock.patch.object(optimizer, "load_state_dict") as load_optimizer,
        ):
            checkpointer.restore(lambda states: list(states), **run)
        given = load_model.call_args.args[1]
        assert all(given[key].data_ptr() == p.data_ptr() for key, p in model.named_parameters())
        assert bytes_in(load_optimizer.call_args.args[0]["state"].values()) == own_bytes
        assert not optimizer.state


@suite.case(**oracle.FEW)
def saving_sends_no_state(comm):
    job, sent = oracle.Parallel(comm, shard=True), []
    gather = comm._group.allgather_object

    def record(value, *arguments):
        sent.extend(tensors_among(value))
        return gather(value, *arguments)

    with shared_folder(comm) as folder, dpar.Checkpointer(folder, comm) as checkpointer:
        run = train(job, training(job))
        with mock.patch.object(comm._group, "allgather_object", record):
            checkpointer.save(3, **run)
            assert not sent
            run["optimizer"].state_dict()
            assert sent


@suite.case(**oracle.FEW)
def a_load_hook_sees_the_whole_state(comm):
    def look(optimizer):
        seen.append(optimizer.state[run["model"][0].weight]["exp_avg"].shape)

    with shared_folder(comm) as folder:
        save_step_3(folder, comm, shard=True)
        run, seen = training(oracle.Parallel(comm, shard=True)), []
        run["optimizer"].register_load_state_dict_post_hook(look)
        with dpar.Checkpointer(folder, comm) as checkpointer:
            checkpointer.restore(**run)
        assert seen == [run["model"][0].weight.shape]


@suite.case(**oracle.FEW)
def the_timeout_applies_to_each_file(comm):
    with shared_folder(comm) as folder, oracle.collectives_of(comm) as labels, blind(comm, [1, 2]):
        with dpar.Checkpointer(folder, comm, window_mib=0) as checkpointer:
            checkpointer.save(1, model=holding(1))
        assert labels.count("writing step 1") > len(list(folder.glob("0*/*.safetensors"))) > 10


@suite.case(each=["the last", "all but the first"], **oracle.FEW)
def ranks_that_cannot_see_the_folder(comm, which):
    with shared_folder(comm) as folder:
        with blind(comm, [2] if which == "the last" else [1, 2]):
            with mock.patch.object(format, "write_part", wraps=format.write_part) as write:
                save_step_3(folder, comm, shard=True)
            assert write.called == (comm.rank < (2 if which == "the last" else 1))
            assert_resumes(folder, comm, shard=True)
        assert_resumes(folder, comm)


@suite.case(gpu=False, **oracle.FEW)
def sparse_and_complex_state(comm):
    def build(job):
        torch.manual_seed(0)
        table = job.place(nn.Embedding(9, 4, sparse=True))
        table.phase = nn.Parameter(torch.randn(9, 4, dtype=torch.complex128))
        return {"model": table, "sgd": job.wrap(torch.optim.SGD(table.parameters(), 0.1, 0.9))}

    def step(model, sgd):
        sgd.zero_grad()
        (model(torch.tensor([1, 4, 8])).square().sum() + model.phase.abs().sum()).backward()
        sgd.step()
        return [model.state_dict(), sgd.state_dict()["state"]]

    with shared_folder(comm) as folder, dpar.Checkpointer(folder, comm) as checkpointer:
        saved, restored = (build(oracle.Parallel(comm, shard=True)) for _ in range(2))
        step(**saved)
        checkpointer.save(1, **saved)
        checkpointer.restore(**restored)
        assert oracle.bits_of(step(**restored)) == oracle.bits_of(step(**saved))


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Slice(nn.Linear):
    """One rank's classes of a classifier, with a cache that grows and some extra state."""

    def __init__(self, rank):
        super().__init__(4, 2 + rank % 2)
        self.register_buffer("cache", torch.zeros(0))
        self.visits = []

    def get_extra_state(self):
        return self.visits

    def set_extra_state(self, state):
        self.visits = state


def own_values(rank, device):
    values = {
        "shared": torch.arange(300.0, device=device),
        "mask": torch.eye(6, device=device).repeat_interleave(1021, 1)[rank],  # Equal folded sums.
        "replay": [(torch.full((500 + rank,), rank), b"x")] * (1 + rank),
        "typed": torch.zeros(2, dtype=[torch.int32, torch.float32, torch.complex64][rank % 3]),
        "equal": [[1], [1.0], [True]][rank % 3],
        "zero": (-0.0 if rank else 0.0, np.full(2, rank)),
        "noise": torch.Generator().manual_seed(rank).get_state(),
    }
    return {"values": values, "holder": Holder({f"only {rank}": values["mask"] * 2})}


def exactly(value):
    """Equal only for values with the same types and bits."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {value.shape} {value.tolist()}"
    if isinstance(value, dict):
        return [(key, exactly(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(each) for each in value]
    return exactly(value.state_dict()) if hasattr(value, "state_dict") else repr(value)


@contextmanager
def all_but_rank_0(comm):
    """Gives None on rank 0."""
    with comm.split(comm.rank == 0) as fewer:
        yield fewer if comm.rank else None
    comm.barrier()


@suite.case(each=["seeing", "blind"], **oracle.FEW)
def each_rank_gets_back_what_it_saved(comm, others):
    def build(seed):
        torch.manual_seed(seed + comm.rank)
        head = Slice(comm.rank).to(comm.device)
        return {"head": head, "adam": torch.optim.Adam(head.parameters(), 0.1 + comm.rank)}

    saved = build(seed=0) | own_values(comm.rank, comm.device)
    saved["head"](torch.randn(3, 4, device=comm.device)).square().sum().backward()
    saved["adam"].step()
    saved["head"].cache = torch.ones(2 * comm.rank + 1, device=comm.device)
    saved["head"].visits = [comm.rank]
    restored = build(seed=9) | {"values": {}, "holder": Holder()}
    if comm.rank == 1:
        saved["lone"], restored["lone"] = {"x": torch.ones(2)}, {}
    with shared_folder(comm) as folder, blind(comm, [1, 2] if others == "blind" else []):
        with dpar.Checkpointer(folder, comm) as checkpointer:
            checkpointer.save(1, **saved)
            checkpointer.restore(**restored)
        assert exactly(restored) == exactly(saved)
        parts = map(format.read_part, folder.glob("0*/*.safetensors"))
        shared = [piece for part in parts for piece in part if "shared" in piece.name]
        assert pieces.size_of(shared) == saved["values"]["shared"].nbytes


@suite.case(**oracle.FEW)
def at_another_size_what_differed_takes_the_callers_word(comm):
    def rename(states):
        states["renamed"] = states.pop("values")

    with shared_folder(comm) as folder:
        with dpar.Checkpointer(folder, comm) as checkpointer:
            first = None if comm.rank else {"log": [1]}
            checkpointer.save(1, same=holding(1), first=first, **own_values(comm.rank, comm.device))
        with all_but_rank_0(comm) as fewer:
            if fewer:
                same, values = holding(2), {}
                with dpar.Checkpointer(folder, fewer, from_rank_0=["holder"]) as checkpointer:
                    ways_on = r"own 'values'.*from_rank_0=\['values'\].*checkpoint.from_rank_0"
                    with pytest.raises(InputError, match=ways_on) as refusal:
                        checkpointer.restore(same=same, values=None if fewer.rank else values)
                    assert refusal.value.on_every_rank and same["x"].eq(2).all() and not values
                    with pytest.raises(InputError, match=ways_on):
                        checkpointer.restore(rename, renamed={})
                    checkpointer.restore(same=same, first=values, holder=(holder := Holder()))
                assert same["x"].eq(1).all() and values == {"log": [1]}
                assert exactly(holder) == exactly(own_values(0, "cpu")["holder"])


@suite.case(each=["batch norm", "local", "local, in a dict", "undeclared"], **oracle.FEW)
def buffers_that_are_meant_to_differ_need_no_word(comm, kind):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(comm.device)
    model.register_buffer("cache", torch.zeros(0, device=comm.device))
    optimizer = dpar.create_multi_node_optimizer(
        oracle.sgd(model), comm, model=model, local_buffers=["cache"] if "local" in kind else []
    )
    if kind != "local, in a dict":
        model[1].running_mean += comm.rank
    if kind != "batch norm":
        model.cache = torch.ones(comm.rank, device=comm.device)
    rank_0s = comm.broadcast_object(exactly(model))
    with shared_folder(comm) as folder:
        with dpar.Checkpointer(folder, comm) as checkpointer:
            saved = model.state_dict() if "dict" in kind else model
            checkpointer.save(1, model=saved, optimizer=optimizer)
            checkpointer.restore(model=(own := {}))
        assert exactly(own) == exactly(model)
        with all_but_rank_0(comm) as fewer:
            if fewer and kind == "undeclared":
                refusal = pytest.raises(InputError, match="own 'model'")
                with dpar.Checkpointer(folder, fewer) as checkpointer, refusal:
                    checkpointer.restore(model={})
            elif fewer:
                with dpar.Checkpointer(folder, fewer) as checkpointer:
                    checkpointer.restore(model=(weights := {}), optimizer={})
                assert exactly(weights) == rank_0s


@suite.case(each=["None", "empty", "sized"], **oracle.FEW)
def a_local_buffer_takes_its_saved_shape_unless_the_job_is_resized(comm, built):
    rows = {"empty": 0, "sized": 6}.get(built)

    def resumed(comm, **options):
        model = nn.Linear(2, 2).to(comm.device)
        model.register_buffer("hidden", None if rows is None else model.bias.new_zeros(rows, 2))
        dpar.create_multi_node_optimizer(oracle.sgd(model), comm, model=model, local_buffers=["h*"])
        with dpar.Checkpointer(folder, comm, **options) as checkpointer:
            if checkpointer.restore(model=model) is None:
                model.hidden = torch.full((4, 2), 1.0 + comm.rank, device=comm.device)
                checkpointer.save(1, model=model)
        assert model.hidden is None or model.hidden.device == model.bias.device
        return None if model.hidden is None else model.hidden.tolist()

    with shared_folder(comm) as folder:
        resumed(comm)
        assert resumed(comm) == [[1 + comm.rank] * 2] * 4
        with all_but_rank_0(comm) as fewer:
            if fewer:
                assert resumed(fewer) == (None if rows is None else [[0, 0]] * rows)
                assert resumed(fewer, from_rank_0=["model"]) == [[1, 1]] * 4


@suite.case(**oracle.FEW)
def no_rank_holds_what_the_others_have_of_their_own(comm):
    values, gather = {"own": [comm.rank + 0.5] * 20_000}, comm._group.allgather_object

    def small_gather(value, *arguments):
        assert len(pickle.dumps(value)) < 40_000
        return gather(value, *arguments)

    with shared_folder(comm) as folder, mock.patch.object(pieces, "PART_BYTES", 1 << 15):
        with dpar.Checkpointer(folder, comm) as checkpointer:
            with mock.patch.object(comm._group, "allgather_object", small_gather):
                checkpointer.save(1, values=values)
            checkpointer.restore(values=(restored := {}))
        assert restored == values
        outline = (folder / "000001-step-1" / "state.json").read_text()
        assert "0.5, 0.5" in outline and "1.5, 1.5" not in outline


@suite.case(**oracle.FEW)
def states_that_agree_are_stored_once_and_written_by_all(comm):
    words = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
    values = {"x": torch.arange(2000.0), "words": set(words[:: -1 if comm.rank else 1])}
    with shared_folder(comm) as folder:
        with dpar.Checkpointer(folder, comm) as checkpointer:
            checkpointer.save(1, values=values)
            with pytest.raises(TypeError, match="values/hook"):
                checkpointer.save(2, values={"hook": print} if comm.rank == 1 else {})
        saved = folder / "000001-step-1"
        assert json.loads((saved / "state.json").read_text()).keys() == {"objects", "random"}
        assert format.read_manifest(saved)["format_version"] == 2
        assert list(saved.glob(f"rank-{comm.size - 1}-*"))


@suite.case(**oracle.FEW)
def a_wrapped_optimizers_weights_must_agree(comm):
    with comm.split(0) as own, shared_folder(own) as folder:
        run = training(oracle.Parallel(own))
        bias = run["model"][0].bias.data
        with dpar.Checkpointer(folder, own) as checkpointer:
            bias += own.rank
            with pytest.raises(MismatchError, match="drifted apart"):
                checkpointer.save(1, **run)
            bias.fill_(1 + own.rank * torch.finfo(bias.dtype).eps)  # This much is mended.
            with warnings.catch_warnings(action="ignore"):
                checkpointer.save(1, **run)
        assert "differences" not in format.read_outline(folder / "000001-step-1").state


@suite.case(**oracle.FEW)
def generators_that_were_alike_stay_so_on_more_ranks(comm):
    with shared_folder(comm) as folder:
        with all_but_rank_0(comm) as fewer:
            if fewer:
                random.seed(5)
                np.random.seed(fewer.rank)
                with dpar.Checkpointer(folder, fewer) as checkpointer:
                    checkpointer.save(1)
        random.seed(comm.rank)
        np.random.seed(comm.rank + 9)
        with dpar.Checkpointer(folder, comm) as checkpointer:
            checkpointer.restore()
    assert random.random() == random.Random(5).random()
    assert len(set(comm.allgather_object(np.random.rand()))) == comm.size


@suite.case(each=["here", "version_2"], **oracle.FEW)
def damaged_frozen_files_are_rebuilt_from_the_model(comm, origin):
    part_bytes = PART_BYTES if origin == "here" else pieces.PART_BYTES
    with shared_folder(comm) as folder, mock.patch.object(pieces, "PART_BYTES", part_bytes):
        run = training(oracle.Parallel(comm, drift_every_steps=0))
        if origin == "here":
            save_step_3(folder, comm)
        else:
            run["model"].register_buffer("own", torch.tensor(-1, device=comm.device))
            if comm.rank == 0:
                shutil.copytree(Path(__file__).with_name(origin), folder, dirs_exist_ok=True)
            with dpar.Checkpointer(folder, comm) as checkpointer:
                checkpointer.restore(**run)
        before = {path: path.read_bytes() for path in sorted(folder.glob("0*/frozen-*"))}
        comm.barrier()
        for path in list(before)[::2] if comm.rank == 0 else ():
            os.truncate(path, 20)
        with dpar.Checkpointer(folder, comm) as checkpointer:
            with pytest.raises(InputError, match="cannot be rebuilt") as refusal:
                checkpointer.restore(**training(oracle.Parallel(comm), seed=1))
            assert refusal.value.on_every_rank
            assert checkpointer.restore(**run) == 3
        assert all(path.read_bytes() == data for path, data in before.items())
        if origin == "here":
            assert_resumes(folder, comm)


@suite.case(**oracle.FEW)
def frozen_files_are_shared_after_a_resize(comm):
    with shared_folder(comm) as folder:
        save_step_3(folder, comm, shard=True)
        with comm.split(comm.rank == 0) as fewer:
            if comm.rank:
                run = training(oracle.Parallel(fewer))
                with dpar.Checkpointer(folder, fewer) as checkpointer:
                    checkpointer.restore(**run)
                    checkpointer.save(4, **run)
            comm.barrier()
        links = [path.stat().st_nlink for path in folder.glob("*-step-4/frozen-*")]
        assert len(links) > comm.size and set(links) == {2}


@suite.case(**oracle.FEW)
def a_checkpoint_lands_with_no_further_call(comm):
    with shared_folder(comm) as folder, dpar.Checkpointer(folder, comm) as checkpointer:
        checkpointer.save(1, values=holding(1))
        deadline = time.monotonic() + 60
        while not (folder / "000001-step-1").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        check = ["sha256sum", "--check", "--quiet", "SHA256SUMS"]
        subprocess.run(check, cwd=folder / "000001-step-1", check=True)
        recorded = (folder / "000001-step-1" / "SHA256SUMS").read_text().split()[1::2]
        assert sorted(os.listdir(folder / "000001-step-1")) == ["SHA256SUMS", *recorded]


@suite.case(each=[0, 256], **oracle.FEW)
def one_ranks_failure_is_every_ranks_and_harms_nothing(comm, window_mib):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    write = mock.Mock(side_effect=full) if comm.rank == 2 else format.write_part
    with (
        shared_folder(comm) as folder,
        dpar.Checkpointer(folder, comm, keep=1, window_mib=window_mib) as checkpointer,
        mock.patch("dpar.util.stop_signals.catch_stop_signals"),
    ):
        checkpointer.save(1, values=holding(1))
        checkpointer.wait()
        with (
            mock.patch.object(format, "write_part", write),
            pytest.raises(JobError, match=r"step 2 .*No space left"),
        ):
            checkpointer.save(2, values=holding(0))
            for _ in range(6000):
                time.sleep(0.01 * (not checkpointer.stop_requested()))
        assert not list(folder.glob("*.running/*/*"))
        assert checkpointer.restore(values=(values := {})) == 1 and values["x"].all()


@suite.case(**oracle.FEW)
def damage_that_another_rank_finds_gives_way(comm):
    with shared_folder(comm) as folder, dpar.Checkpointer(folder, comm) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, values=holding(step))
        checkpointer.wait()
        checksum = mock.Mock(return_value="wrong") if comm.rank else format.checksum
        with mock.patch.object(format, "checksum", checksum):
            assert checkpointer.restore(values={}) == 2  # Only the others' view is wrong.
        if comm.rank == 0:
            sorted(folder.glob("*-step-2/*.safetensors"))[1].unlink()
        assert checkpointer.restore(values=(values := {})) == 1 and values["x"].eq(1).all()


@suite.case(each=["version_1_on_2_ranks", "version_2", "version_3"], ranks=[1, 2, 3], only=["shm"])
def the_fixtures_always_load(comm, name):
    """Two sharded ranks saved them, with each tensor counting up, and each its rank in `own`."""
    for shard in (False, True):
        with shared_folder(comm) as folder:
            if comm.rank == 0:
                shutil.copytree(Path(__file__).with_name(name), folder, dirs_exist_ok=True)
            run = training(oracle.Parallel(comm, shard=shard, drift_every_steps=0))
            run["model"].register_buffer("own", torch.tensor(-1, device=comm.device))
            with dpar.Checkpointer(folder, comm) as checkpointer:
                assert checkpointer.restore(**run) == 3
            weights, states = state_of(run)
        assert weights.pop("own") == (comm.rank if comm.size == 2 else 0)
        assert sorted(states) == [0, 1, 4, 5, 6, 7, 8]
        assert [state.pop("step") for state in states.values()] == [3] * 7
        assert states[0]["exp_avg"].is_contiguous(memory_format=torch.channels_last)
        for tensor in oracle.values_of([weights, states]).values():
            assert tensor.flatten().tolist() == list(range(tensor.numel()))


@contextmanager
def marking(comm, folder, *, is_due=True, **options):
    with (
        mock.patch.object(SaveTimer, "is_due", return_value=is_due),
        mock.patch("dpar.util.stop_signals.catch_unhandled_stop_signals"),
        dpar.Checkpointer(folder, comm, **options) as checkpointer,
    ):
        yield checkpointer


@suite.case(each=["with a snapshot", "out of memory"], **oracle.FEW)
def a_save_has_the_values_of_its_mark(comm, memory):
    """On a GPU the writes before and after are queued, and the copy runs beside them."""
    is_full = mock.patch.object(DeviceToHostCopier, "_room_on_device", return_value=None)
    with (
        shared_folder(comm) as folder,
        marking(comm, folder) as checkpointer,
        is_full if memory == "out of memory" else nullcontext(),
    ):
        model = holding(0).to(comm.device)
        own = {"on the host": torch.zeros(3), "odd": torch.zeros(3, 5, device=comm.device).T}
        for step in (1, 2):
            for each in (model["x"].data, *own.values()):
                each.fill_(step)
            own["odd"] += comm.rank
            with mock.patch.object(
                DeviceToHostCopier, "is_done", return_value=False
            ):  # Holds the writer.
                checkpointer.mark(step, {"own": own}, model=model)
                for each in (model["x"].data, *own.values()):
                    each.fill_(-1)
                # One of these gets the snapshot's memory, if that is free too early.
                [torch.full((n,), -1.0, device=comm.device) for n in range(3000, 0, -20)]
            assert checkpointer.restore(model=model, own=(saved := {})) == step
            assert model["x"].eq(step).all() and saved["on the host"].eq(step).all()
            assert saved["odd"].eq(step + comm.rank).all()


@suite.case(ranks=[1, 2], only=[])
def the_host_waits_only_for_the_digests_of_a_mark_that_saves(comm):
    if not simulated_gpu.is_on():
        return
    from tests.simulated_gpu import counts

    def work_of(is_due):
        with shared_folder(comm) as folder, marking(comm, folder, is_due=is_due) as checkpointer:
            checkpointer.restore(model=model)
            now = counts.current
            before = now.operations, now.host_synchronisations
            with mock.patch.object(DeviceToHostCopier, "is_done", lambda _: may_write.wait(60)):
                checkpointer.mark(1, model=model)
                work = now.operations - before[0], now.host_synchronisations - before[1]
                torch.cuda.synchronize()
                may_write.set()
                checkpointer.wait()
            may_write.clear()
        return work

    may_write = threading.Event()
    model = nn.ParameterList(torch.ones(100, device=comm.device) for _ in range(20))
    assert work_of(False) == (0, 0)
    assert work_of(True)[1] <= 2 * (comm.size > 1)  # The keys go up, and the sums come down.


@suite.case(ranks=[1], only=[])
def the_writer_leaves_a_capture_alone(comm):
    is_capturing, has_asked, is_done = (
        threading.Event(),
        threading.Event(),
        DeviceToHostCopier.is_done,
    )

    def ask_during_the_capture(copier):
        is_capturing.wait(60)
        try:
            return is_done(copier)
        finally:
            has_asked.set()

    x, graph = torch.ones(4, device=comm.device), torch.cuda.CUDAGraph()
    with (
        shared_folder(comm) as folder,
        mock.patch.object(DeviceToHostCopier, "is_done", ask_during_the_capture),
        marking(comm, folder) as checkpointer,
    ):
        checkpointer.mark(1, values={"x": x})
        with torch.cuda.graph(graph):
            x += 1
            is_capturing.set()
            assert has_asked.wait(60)
        graph.replay()
        checkpointer.restore(values=(saved := {}))
    assert saved["x"].tolist() == [1] * 4 and x.tolist() == [2] * 4


@suite.case(ranks=[1], only=["shm"])
def digests_tell_apart_what_a_sum_would_not(comm):
    x = torch.arange(1.0, 20001, device=comm.device)
    others = {"x": x, "as a matrix": x.view(100, 200), "transposed": x.view(200, 100).T}
    for distance in (1, 1021, 4096):
        others[f"swapped {distance}"], others[f"signs {distance}"] = x.clone(), x.clone()
        others[f"swapped {distance}"][[0, distance]] = x[[distance, 0]]
        others[f"signs {distance}"][[0, distance]] *= -1
    others |= {"last": torch.cat([x[:-1], x[:1]]), "empty": x[:0], "one": x[0], "flags": x > 5}
    others["unaligned"] = x.half()[1 : 1 + 8192]
    with mock.patch("dpar.checkpoint.digests._BLOCK_BYTES", 1 << 15):
        found = digests(others)
        assert len(set(found.values())) == len(others)
        copies = {n: t.clone(memory_format=torch.contiguous_format) for n, t in others.items()}
        assert digests(copies) == found


@suite.case(**oracle.FEW)
def an_automatic_save_mends_nothing_and_loads_on_fewer_ranks(comm):
    with comm.split(0) as own, shared_folder(own) as folder:
        run = training(oracle.Parallel(own))
        bias = run["model"][0].bias.data
        with marking(own, folder) as checkpointer:
            bias += own.rank
            with pytest.raises(MismatchError, match="drifted apart"):
                checkpointer.mark(1, **run)
            bias.fill_(mine := 1 + own.rank * torch.finfo(bias.dtype).eps)
            checkpointer.mark(1, **run)
            assert bias.eq(mine).all()
            bias.zero_()
            assert checkpointer.restore(**run) == 1 and bias.eq(mine).all()
        with own.split(own.rank == 0) as fewer:
            if own.rank:
                with dpar.Checkpointer(folder, fewer) as checkpointer:
                    checkpointer.restore(model=(weights := {}))
                assert weights["0.bias"].eq(1).all()
        bias.fill_(1)


@suite.case(each=[0, 256], **oracle.FEW)
def a_nan_in_one_ranks_shard_displaces_nothing(comm, window_mib):
    job = oracle.Parallel(comm, shard=True)
    run = train(job, training(job))
    with (
        shared_folder(comm) as folder,
        marking(comm, folder, keep=1, window_mib=window_mib) as checkpointer,
    ):
        checkpointer.mark(3, **run)
        checkpointer.wait()
        for state in run["optimizer"].state.values() if comm.rank == comm.size - 1 else ():
            state["exp_avg"].fill_(torch.nan)
        checkpointer.mark(4, **run)
        checkpointer.save(5, **run)
        assert checkpointer.restore(**run) == 3
        assert [each.name for each in sorted(folder.glob("0*"))] == [
            "000001-step-3",
            "000002-step-5",
        ]


@suite.case(ranks=[1, 2], only=["shm"])
def a_nan_in_the_gradient_in_flight_is_saved(comm):
    model = nn.Linear(2, 2, device=comm.device)
    optimizer = torch.optim.SGD(model.parameters())
    dpar.create_multi_node_optimizer(optimizer, comm, double_buffering=True, drift_every_steps=0)
    with shared_folder(comm) as folder, marking(comm, folder) as checkpointer:
        model(torch.full((2,), torch.nan, device=comm.device)).sum().backward()
        optimizer.step()
        checkpointer.mark(1, model=model, optimizer=optimizer)
        assert checkpointer.restore(optimizer=(saved := {})) == 1
        assert saved["dpar_stale_gradients"][0].isnan().all()


@suite.case(**oracle.FEW)
def one_ranks_signal_makes_every_rank_save_and_exit(comm):
    with (
        shared_folder(comm) as folder,
        marking(comm, folder, is_due=False) as checkpointer,
        mock.patch.object(stop_signals, "received", return_value=comm.rank == comm.size - 1),
    ):
        with pytest.raises(SystemExit, match="75"):
            checkpointer.mark(7, values=holding(1))
        assert (folder / "000001-step-7").exists()


test_case, test_case_on_gpu = suite.tests()


def test_a_folder_that_only_rank_0_has(tmp_path):
    if subprocess.run(["unshare", "-m", "mount", "-t", "tmpfs", "none", tmp_path]).returncode:
        pytest.skip("cannot mount a file system")
    hide = '[ "$PMI_RANK" = 0 ] || mount -t tmpfs none "$0"; exec "$@"'
    command = ["unshare", "-m", "sh", "-c", hide, tmp_path, sys.executable, __file__, tmp_path]
    launch.run(3, "-c", "import os, sys; os.execvp('unshare', sys.argv[1:])", *command).succeeded()
    assert list(tmp_path.glob("run/*-step-3/rank-2-*"))


if __name__ == "__main__":
    world, hidden = dpar.create_communicator(device="cpu"), Path(sys.argv[1])
    with small_files():
        save_step_3(hidden / "run", world, shard=True)
        assert_resumes(hidden / "run", world, shard=True)
    assert os.listdir(hidden) == ([] if world.rank else ["run"])
