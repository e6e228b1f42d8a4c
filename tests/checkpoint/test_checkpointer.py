"""One process is enough for the format and the store. test_ranks.py covers several."""

import copy
import errno
import json
import math
import os
import random
import shutil
import signal
import threading
import time
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dpar
from dpar import InputError, JobError
from dpar.checkpoint import format
from dpar.checkpoint.encoding import Encoder, decode, empty_for, tags_in
from dpar.checkpoint.pieces import Piece, into_parts, size_of
from dpar.nn.fingerprints import fingerprints
from tests.support import launch

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def comm():
    return dpar.create_communicator(device="cpu")


def training(comm, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Dropout(0.3), nn.Flatten())
    model = model.to(comm.device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), 0.1, fused=True)
    samples = torch.utils.data.TensorDataset(torch.arange(180.0).sin().view(10, 2, 3, 3))
    return {
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4]),
        "model": model,
        "optimizer": optimizer,
        "scaler": torch.amp.GradScaler(torch.device(comm.device).type, growth_interval=2),
        "loader": dpar.create_loader(samples, comm, 4, shuffle=True),
    }


def train(steps, model, optimizer, scheduler, scaler, loader):
    while True:
        for (x,) in loader:
            optimizer.zero_grad()
            noise = random.gauss() + np.random.normal()
            scaler.scale((model(x) - noise).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            if not (steps := steps - 1):
                return


def saved_steps(folder):
    return [path.name.partition("step-")[2] for path in sorted(folder.glob("0*"))]


def save_values(folder, comm, steps, metrics=None, **options):
    with dpar.Checkpointer(folder, comm, **options) as checkpointer:
        checkpointer.restore()
        for index, step in enumerate(steps):
            values = {"tensor": torch.full((300,), step)}
            checkpointer.save(step, metric=metrics and metrics[index], values=values)


def restore_value(folder, comm, **options):
    values = {}
    with dpar.Checkpointer(folder, comm) as checkpointer:
        step = checkpointer.restore(values=values, **options)
    assert values["tensor"].eq(step).all()
    return step


def test_resuming_mid_epoch_is_bit_identical(tmp_path, comm):
    unbroken = training(comm)
    train(2, **unbroken)
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        assert checkpointer.restore(**unbroken) is None
        checkpointer.save(2, **unbroken)
        unbroken["loader"].load_state_dict(unbroken["loader"].state_dict())
        train(5, **unbroken)  # While the checkpoint is being written.

    resumed = training(comm, seed=1)
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        assert checkpointer.restore(**resumed) == 2
    train(5, **resumed)
    torch.testing.assert_close(
        resumed["model"].state_dict(), unbroken["model"].state_dict(), rtol=0, atol=0
    )
    assert resumed["scaler"].get_scale() == unbroken["scaler"].get_scale() > 2**16


def test_the_version_1_fixture_always_loads(tmp_path, comm):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    objects, values = training(comm, seed=1), {}
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        assert checkpointer.restore(**objects, values=values) == 2
    weight = objects["model"][0].weight
    assert weight.flatten().tolist() == list(range(24))
    assert objects["optimizer"].state[weight]["step"] == 2
    assert objects["optimizer"].param_groups[0]["lr"] == pytest.approx(0.01)
    assert objects["scheduler"].milestones == Counter([1, 4])
    assert objects["scaler"].get_scale() == 2**17
    assert [len(x) for (x,) in objects["loader"]] == [2]
    assert values == {"best": float("inf"), 3: (b"\xff", None, {1.5})}
    assert random.random() == random.Random(7).random()


@pytest.mark.gpu
def test_saved_on_a_gpu_it_opens_on_a_cpu(tmp_path, comm):
    on_gpu = dpar.create_communicator(device="cuda")
    saved, restored = training(on_gpu), training(comm, seed=1)
    train(2, **saved)
    with dpar.Checkpointer(tmp_path, on_gpu) as checkpointer:
        checkpointer.save(2, **saved)
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.restore(**restored)
    assert torch.equal(restored["model"][0].weight, saved["model"][0].weight.cpu())
    train(1, **restored)


def round_trip(value):
    encoder = Encoder()
    text = json.dumps(encoder.encode(value, "value"), allow_nan=False)
    encoded = json.loads(text)
    rooms = {tag["tensor"]: empty_for(tag) for tag in tags_in(encoded)}
    return decode(encoded, lambda name: rooms[name].copy_(encoder.pieces[name].values))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
KEYS = st.integers() | st.sampled_from(["tensor", "dict", "float", ""])


@given(st.recursive(SCALARS, lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(KEYS, v)))
def test_plain_values_come_back_the_same(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        torch.arange(6).view(2, 3).T,
        torch.tensor(1.5, dtype=torch.bfloat16),
        torch.empty(0, 3),
        torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
        torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True),
        np.arange(3, dtype=np.uint32)[::-1],
        np.float64(0.1),
        torch.float16,
    ],
    ids=lambda value: type(value).__name__,
)
def test_arrays_come_back_the_same(value):
    assert repr(round_trip(value)) == repr(value)


def test_what_would_need_a_pickle_is_refused_by_name(tmp_path, comm):
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        with pytest.raises(TypeError, match=r"values/hook: .* no function"):
            checkpointer.save(1, values={"hook": round_trip})
        with pytest.raises(TypeError, match="epoch has no state_dict"):
            checkpointer.save(1, epoch=3)
    assert saved_steps(tmp_path) == []


@pytest.mark.parametrize(("best", "step"), [("min", 2), ("max", 3)])
def test_the_last_and_the_best_are_kept(tmp_path, comm, best, step):
    save_values(tmp_path, comm, [1, 2, 3], [0.5, 0.1, 0.9], keep=2, best=best)
    save_values(tmp_path, comm, [4, 5, 6], [float("nan"), None, 0.5], keep=2, best=best)
    assert saved_steps(tmp_path) == [str(step), "5", "6"]
    with dpar.Checkpointer(tmp_path, comm, best=best) as checkpointer:
        assert (checkpointer.restore(best=True), checkpointer.restore()) == (step, 6)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "name", ["manifest.json", "state.json", "rank-0-0000.safetensors", "SHA256SUMS"]
)
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 9)])
def test_a_damaged_newest_checkpoint_gives_way(tmp_path, comm, capsys, name, damage):
    save_values(tmp_path, comm, [1, 2])
    damage(tmp_path / "000002-step-2" / name)
    assert restore_value(tmp_path, comm) == 1
    assert "000002-step-2 is damaged" in capsys.readouterr().err
    save_values(tmp_path, comm, [2], keep=2)
    assert saved_steps(tmp_path) == ["1", "2.damaged", "2"]


def test_with_all_damaged_the_run_does_not_start_over(tmp_path, comm):
    save_values(tmp_path, comm, [1])
    flip_a_bit(tmp_path / "000001-step-1" / "state.json")
    with pytest.raises(InputError, match=r"every checkpoint .* is damaged"):
        restore_value(tmp_path, comm)
    assert saved_steps(tmp_path) == ["1"]


def test_a_newer_format_is_refused(tmp_path, comm):
    save_values(tmp_path, comm, [1, 2])
    (tmp_path / "000002-step-2" / "manifest.json").write_text('{"format_version": 4}')
    with pytest.raises(InputError, match=r"format version 4.*Upgrade dpar"):
        restore_value(tmp_path, comm)


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
def test_a_failed_write_leaves_the_older_ones(tmp_path, comm, monkeypatch, code):
    save_values(tmp_path, comm, [1], keep=1)
    monkeypatch.setattr("dpar.util.files.sync", failing(code))
    with pytest.raises(JobError, match=rf"step 2 .* {os.strerror(code)}") as failure:
        save_values(tmp_path, comm, [2], keep=1)
    assert ("Free some space" in str(failure.value)) == (code == errno.ENOSPC)
    assert saved_steps(tmp_path) == ["1"]
    assert restore_value(tmp_path, comm) == 1


@pytest.mark.parametrize("operation", ["renaming a file", "renaming a folder", "syncing"])
def test_a_folder_that_cannot_hold_checkpoints_is_found_at_once(
    tmp_path, comm, monkeypatch, operation
):
    def rename_only_files(source, target, rename=os.rename):
        (refuse if os.path.isdir(source) else rename)(source, target)

    save_values(tmp_path / "old", comm, [1])
    refuse, cause = failing(errno.ENOSYS), rf"{operation}.* fails there \(Function not impl"
    name = "fsync" if operation == "syncing" else "rename"
    monkeypatch.setattr(os, name, rename_only_files if "folder" in operation else refuse)
    with pytest.raises(InputError, match=cause) as refusal:
        dpar.Checkpointer(tmp_path / "new", comm)
    assert "space" not in str(refusal.value) and not isinstance(refusal.value, JobError)
    assert os.listdir(tmp_path / "new") == ["lock"]

    assert restore_value(tmp_path / "old", comm) == 1
    with dpar.Checkpointer(tmp_path / "old", comm) as old, pytest.raises(JobError, match=cause):
        old.require_directory()


def test_a_folder_whose_rename_gives_an_io_error_can_be_restored_from(tmp_path, comm, monkeypatch):
    save_values(tmp_path, comm, [1])
    monkeypatch.setattr(os, "rename", failing(errno.EIO))
    assert restore_value(tmp_path, comm) == 1


def test_everything_is_synced_before_the_rename(tmp_path, comm, monkeypatch):
    synced = []
    monkeypatch.setattr(
        "dpar.util.files.sync", lambda path: synced.append(path.relative_to(tmp_path))
    )
    save_values(tmp_path, comm, [1])
    partial = synced[0].parent
    assert partial.parent.suffix == ".running"
    files = {partial / path.name for path in (tmp_path / "000001-step-1").iterdir()}
    assert (set(synced[:-2]), synced[-2:]) == (files, [partial, Path()])


def test_half_written_ones_are_cleared_and_other_files_left(tmp_path, comm):
    save_values(tmp_path, comm, [1])
    (tmp_path / "000002-step-2.partial").mkdir()
    (tmp_path / "notes.partial").mkdir()
    assert restore_value(tmp_path, comm) == 1
    assert sorted(os.listdir(tmp_path)) == ["000001-step-1", "lock", "notes.partial"]


def test_an_earlier_run_is_not_overwritten(tmp_path, comm):
    save_values(tmp_path, comm, [1])
    with (
        dpar.Checkpointer(tmp_path, comm) as checkpointer,
        pytest.raises(InputError, match="restore"),
    ):
        assert checkpointer.restore(best=True) is None
        checkpointer.save(0)


def test_objects_that_do_not_fit_are_named(tmp_path, comm):
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.save(1, model=nn.Linear(2, 2))
        with pytest.raises(InputError, match="holds no 'net', only 'model'"):
            checkpointer.restore(net=nn.Linear(2, 2))
        with pytest.raises(InputError, match=r"(?s)'model' does not fit.*size mismatch"):
            checkpointer.restore(model=nn.Linear(2, 3))


def test_check_may_read_and_change_any_state(tmp_path, comm):
    saved, restored = nn.Linear(2, 2), nn.Linear(2, 2)
    before = restored.weight.clone()

    def check(states):
        assert isinstance(states, dict) and list(states) == ["model", "values"]
        assert torch.equal({**states}["model"]["weight"], saved.weight)
        assert torch.equal(restored.weight, before)
        states["model"]["bias"] += 1
        states["renamed"] = states.pop("values")

    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.save(1, model=saved, values={"a": torch.ones(1)})
        checkpointer.restore(check, model=restored, renamed=(renamed := {}))
    assert torch.equal(restored.bias, saved.bias + 1) and renamed == {"a": 1}


def test_check_may_keep_the_states(tmp_path, comm):
    save_values(tmp_path, comm, [1])
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.restore((kept := []).append, values={})
    shutil.rmtree(tmp_path)
    assert kept[0]["values"]["tensor"].eq(1).all()


def test_a_closed_checkpointer_still_restores_objects_of_any_name(tmp_path, comm):
    names = ["tensor", "dict", "random", "ranks"]
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.save(1, **{name: {0: {"torch": torch.tensor(len(name))}} for name in names})
    restored = {name: {} for name in names}
    assert checkpointer.restore(**restored) == 1
    assert restored == {name: {0: {"torch": len(name)}} for name in names}


def test_restoring_leaves_an_optimizers_earlier_state_dict_alone(tmp_path, comm):
    run = training(comm)
    train(1, **run)
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.save(1, **run)
        train(1, **run)
        held = run["optimizer"].state_dict()["state"]
        expected = copy.deepcopy(held)
        checkpointer.restore(**run)
    torch.testing.assert_close(held, expected, rtol=0, atol=0)


def test_a_module_that_loads_in_its_own_way_is_not_written_to_first(tmp_path, comm):
    class Blending(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *_):
            self.weight.data += state[f"{prefix}weight"]

    def keep_the_head(module, state, prefix, *_):
        state[f"{prefix}weight"] = module.weight

    saved = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    model = nn.Sequential(Blending(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].register_load_state_dict_pre_hook(keep_the_head)
    expected = [model[0].weight + saved[0].weight, model[1].weight.clone(), saved[2].weight]
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.save(1, model=saved)
        checkpointer.restore(model=model)
    torch.testing.assert_close([layer.weight for layer in model], expected, rtol=0, atol=0)


@pytest.mark.parametrize("window_mib", [0, 256])
def test_views_and_later_writes_do_not_disturb_a_save(tmp_path, comm, window_mib):
    base = torch.arange(12.0)
    values = {"all": base, "same": base, "inside": base[2:5], "none": base[3:3], "odd": base[::2]}
    expected = {name: each.clone() for name, each in values.items()}
    with dpar.Checkpointer(tmp_path, comm, window_mib=window_mib) as checkpointer:
        checkpointer.save(1, values=values)
        base.zero_()
        checkpointer.restore(values=values)
    torch.testing.assert_close(values, expected, rtol=0, atol=0)


def test_a_save_after_ctrl_c_waits_for_the_one_before(tmp_path, comm, monkeypatch):
    def interrupt_and_write(*arguments, write=format.write_part):
        monkeypatch.undo()
        is_waiting.wait(60)
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.3)
        write(*arguments)

    monkeypatch.setattr(format, "write_part", interrupt_and_write)
    is_waiting, handler = (
        threading.Event(),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.save(1, metric=0, values={"tensor": torch.full((300,), 1)})
        with pytest.raises(KeyboardInterrupt):
            is_waiting.set()
            checkpointer.wait()
        signal.signal(signal.SIGINT, handler)
        checkpointer.save(2, values={"tensor": torch.full((300,), 2)})
    assert (restore_value(tmp_path, comm), restore_value(tmp_path, comm, best=True)) == (2, 1)


def test_a_dropped_checkpointer_frees_its_window(tmp_path, comm):
    checkpointer = dpar.Checkpointer(tmp_path, comm)
    checkpointer.save(1, values={"tensor": torch.ones(3)})
    window, store = weakref.ref(checkpointer._window), checkpointer._store
    checkpointer.wait()
    del checkpointer
    assert window() is None
    store.close()


def test_a_failure_that_nobody_asked_about_fails_the_job(tmp_path):
    program = """
import atexit, dpar, sys
from dpar.checkpoint import format
format.write_part = None
checkpointer = dpar.Checkpointer(sys.argv[1], dpar.create_communicator(device="cpu"))
atexit.register(print, "the program's own handler", flush=True)
checkpointer.save(1)
del checkpointer
"""
    result = launch.run(None, "-c", program, tmp_path)
    assert result.code == 1 and "cannot write the checkpoint of step 1" in result.stderr
    assert result.stdout == "the program's own handler\n"


def test_a_fork_does_not_wait_for_its_parents_save(tmp_path):
    program = """
import dpar, os, sys, threading
from dpar.checkpoint.store import Store
comm, may_land, add = dpar.create_communicator(device="cpu"), threading.Event(), Store.add
with dpar.Checkpointer(sys.argv[1], comm) as checkpointer:
    checkpointer.save(1)
    checkpointer.wait()
    Store.add = lambda *arguments: may_land.wait() and add(*arguments)
    checkpointer.save(2)
    if not os.fork():
        print(dpar.Checkpointer(sys.argv[1], comm).restore(), flush=True)
        sys.exit()
    status = os.wait()[1]
    may_land.set()
    print(status, checkpointer.restore())
"""
    assert launch.run(None, "-c", program, tmp_path, timeout=60).succeeded().stdout == "1\n0 2\n"


@pytest.mark.parametrize("window_mib", [0, 256])
def test_saved_and_compared_tensors_can_still_be_resized(tmp_path, comm, monkeypatch, window_mib):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    model = nn.Module()
    model.register_buffer("bank", torch.zeros(1 << 18))
    fingerprints([model.bank])
    with dpar.Checkpointer(tmp_path, comm, window_mib=window_mib) as checkpointer:
        checkpointer.save(1, model=model)
        checkpointer.save(2, model=model)
        checkpointer.restore(model=model)
    assert len(model.bank.resize_(1 << 19)) == 1 << 19


def test_a_share_that_refuses_chmod_links_and_syncs_of_folders(tmp_path, comm, monkeypatch):
    refuse = failing(errno.EPERM)

    def sync_only_files(descriptor, fsync=os.fsync):
        if os.path.isdir(descriptor):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        fsync(descriptor)

    for name, replacement in (("chmod", refuse), ("link", refuse), ("fsync", sync_only_files)):
        monkeypatch.setattr(os, name, replacement)
    saved, restored = (nn.Linear(600, 600).requires_grad_(False) for _ in range(2))
    with dpar.Checkpointer(tmp_path, comm, keep=1) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, model=saved)
        assert checkpointer.restore(model=restored) == 2
    assert torch.equal(restored.weight, saved.weight)


def test_files_get_the_usual_permissions(tmp_path, comm):
    save_values(tmp_path, comm, [1])
    assert len({path.stat().st_mode for path in (tmp_path / "000001-step-1").iterdir()}) == 1


def test_a_read_error_is_not_final(tmp_path, comm, monkeypatch):
    save_values(tmp_path, comm, [1])
    with monkeypatch.context() as patch, pytest.raises(JobError, match="Input/output error"):
        patch.setattr("dpar.checkpoint.format.checksum", failing(errno.EIO))
        restore_value(tmp_path, comm)
    assert restore_value(tmp_path, comm) == 1


@given(st.lists(st.integers(0, 5), max_size=3), st.integers(1, 200), st.integers(0, 5))
def test_any_tensor_can_be_cut_and_any_rows_put_together(shape, most_bytes, first_row):
    whole = torch.arange(math.prod(shape), dtype=torch.int32).view(shape)
    parts = into_parts([Piece.of("x", whole)], most_bytes)
    assert all(size_of(part) <= max(most_bytes, whole.itemsize) for part in parts)
    wanted = whole[first_row:] if shape else whole
    target = Piece.of("x", torch.full_like(wanted, -1), first_row)
    assert sum(target.fill_from(piece) for part in parts for piece in part) == wanted.numel()
    assert torch.equal(target.values, wanted)
