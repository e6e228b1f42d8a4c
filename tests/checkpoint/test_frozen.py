"""Frozen and tied tensors take space once, and yet each checkpoint stands alone."""

import copy
import errno
import os
import shutil
import subprocess

import pytest
import torch
from torch import nn

import dpar

WEIGHT_BYTES = 4 * 600 * 600
FROZEN = "frozen-0000.safetensors"


@pytest.fixture
def comm():
    return dpar.create_communicator(device="cpu")


def adapted(seed=0):
    """Two large frozen weights, of which one is used twice, and a small trained one."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(600, 600, bias=False) for _ in range(3)), nn.Linear(600, 1))
    model[2].weight = model[0].weight
    model[:3].requires_grad_(False)
    return model


def weights_stored(folder):
    """The space that the checkpoints take, in large weights."""
    sizes = {path.stat().st_ino: path.stat().st_size for path in folder.glob("0*/*")}
    return round(sum(sizes.values()) / WEIGHT_BYTES, 1)


def assert_restores(folder, comm, expected, seed=1):
    model = adapted(seed)
    with dpar.Checkpointer(folder, comm) as checkpointer:
        checkpointer.restore(model=model)
    assert model[2].weight is model[0].weight
    for name, tensor in expected.state_dict().items():
        assert torch.equal(model.state_dict()[name].view(torch.int32), tensor.view(torch.int32))


def save(folder, comm, steps, **objects):
    with dpar.Checkpointer(folder, comm) as checkpointer:
        checkpointer.restore()
        for step in steps:
            for model in objects.values():
                if isinstance(model, nn.Module):
                    model[3].weight.data += 1
            checkpointer.save(step, **objects)


def test_they_are_stored_once_across_saves_resumes_and_clean_up(tmp_path, comm):
    model, run = adapted(), tmp_path / "run"
    save(run, comm, [1, 2], model=model)
    with (run / "000001-step-1" / "frozen-0000.safetensors").open() as first:
        save(run, comm, [3, 4, 5, 6], model=model)
        newest = run / "000006-step-6"
        assert os.path.samefile(first.fileno(), newest / "frozen-0000.safetensors")
    assert weights_stored(run) == pytest.approx(2, abs=0.1)

    elsewhere = shutil.copytree(newest, tmp_path / "elsewhere" / newest.name)
    shutil.rmtree(run)
    subprocess.run(["sha256sum", "--check", "SHA256SUMS"], cwd=elsewhere, check=True)
    assert_restores(elsewhere.parent, comm, model)


@pytest.mark.parametrize("value", [1.0, -0.0, float("nan")])
def test_any_change_to_a_frozen_weight_is_saved(tmp_path, comm, value):
    model = adapted()
    model[1].weight.data[-1, -1] = 0
    save(tmp_path, comm, [1], model=model)
    before = copy.deepcopy(model)
    model[1].weight.data[-1, -1] = value
    save(tmp_path, comm, [2, 3], model=model)
    assert weights_stored(tmp_path) == pytest.approx(4, abs=0.1)
    shutil.copytree(tmp_path / "000003-step-3", tmp_path / "alone/000003-step-3")
    assert_restores(tmp_path / "alone", comm, model)  # A NaN gives way to any finite checkpoint.
    for newer in tmp_path.glob("*-step-[23]"):
        shutil.rmtree(newer)
    assert_restores(tmp_path, comm, before)


def flipping(place):
    def flip(path):
        data = bytearray(path.read_bytes())
        data[place if isinstance(place, int) else data.index(place)] ^= 1
        path.write_bytes(data)

    return flip


def assert_all_whole(folder):
    for each in folder.glob("0*"):
        subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=each, check=True)


DAMAGE = {
    "length of the header": flipping(0),
    "name": flipping(b"weight"),
    "metadata": flipping(b"pt"),
    "value": flipping(-20),
    "cut short": lambda path: os.truncate(path, 9),
    "gone": lambda path: [each.unlink() for each in path.parents[1].glob(f"0*/{path.name}")],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_not_handed_on(tmp_path, comm, damage):
    model = adapted()
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.save(1, metric=0, model=model)
        checkpointer.wait()
        whole = (tmp_path / "000001-step-1" / FROZEN).read_bytes()
        DAMAGE[damage](tmp_path / "000001-step-1" / FROZEN)
        checkpointer.save(2, model=model)
        assert checkpointer.restore(best=True, model={}) == 1  # From the newer one's copy.
    assert [path.read_bytes() for path in tmp_path.glob(f"0*/{FROZEN}")] == [whole] * 2


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_model_mends_a_damaged_file_in_every_checkpoint(tmp_path, comm, damage):
    model = adapted()
    save(tmp_path, comm, [1, 2, 3], model=model)
    DAMAGE[damage](tmp_path / "000003-step-3" / FROZEN)
    assert_restores(tmp_path, comm, model, seed=0)
    assert_all_whole(tmp_path)
    assert weights_stored(tmp_path) == pytest.approx(2, abs=0.1)


def test_a_folder_that_cannot_be_written_is_restored_from_all_the_same(tmp_path, comm, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    model = adapted()
    save(tmp_path, comm, [1, 2], model=model)
    os.truncate(tmp_path / "000002-step-2" / FROZEN, 9)
    monkeypatch.setattr("dpar.checkpoint.lock.FolderLock.try_to_take", refuse)
    assert_restores(tmp_path, comm, model, seed=0)
    assert (tmp_path / "000002-step-2" / FROZEN).stat().st_size == 9


def test_another_model_gives_up_no_checkpoint_that_the_right_one_could_use(tmp_path, comm):
    save(tmp_path, comm, [1], model=adapted(seed=2))
    save(tmp_path, comm, [2, 3], model=(model := adapted()))
    DAMAGE["value"](tmp_path / "000003-step-3" / FROZEN)
    with pytest.raises(dpar.InputError, match=r"step-2, 000003-step-3, .* cannot be rebuilt"):
        assert_restores(tmp_path, comm, model, seed=1)
    assert not list(tmp_path.glob("*.damaged"))
    assert_restores(tmp_path, comm, model, seed=0)


def test_damage_to_frozen_weights_that_keep_changing_costs_one_checkpoint(tmp_path, comm):
    save(tmp_path, comm, [1], model=(older := adapted(seed=2)))
    save(tmp_path, comm, [2], model=adapted(seed=3))
    DAMAGE["value"](tmp_path / "000002-step-2" / FROZEN)
    assert_restores(tmp_path, comm, older)


def test_weights_that_no_optimizer_has_and_an_averages_base_count_as_frozen(tmp_path, comm):
    model = adapted().requires_grad_()
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.SGD(model[3].parameters())
    save(tmp_path, comm, [1, 2, 3], model=model, average=average, optimizer=optimizer)
    assert weights_stored(tmp_path) == pytest.approx(4, abs=0.1)


def test_tied_weights_come_apart_for_whoever_did_not_tie_them(tmp_path, comm):
    saved, untied, values = adapted(), adapted(seed=1), {}
    untied[2].weight = nn.Parameter(torch.zeros(600, 600))
    with dpar.Checkpointer(tmp_path, comm) as checkpointer:
        checkpointer.save(1, model=saved)
        checkpointer.restore(model=untied)
        checkpointer.restore(model=values)
    for state in (untied.state_dict(), values):
        torch.testing.assert_close(state, dict(saved.state_dict()), rtol=0, atol=0)
        assert state["0.weight"].data_ptr() != state["2.weight"].data_ptr()
