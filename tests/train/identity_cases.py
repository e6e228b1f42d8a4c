"""Whether the ranks, and a resumed run, have the same data. test_training.py runs these cases."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from dpar import InputError, MismatchError
from dpar.train.models import MODELS
from tests.support.suite import Suite
from tests.train import user_job
from tests.train.folders import folder, two_ranks
from tests.train.runs import assert_weights, rows, weights

suite = Suite(__file__)

# One epoch by a release that only warned of this table's header, first column and encoding.
STORED = Path(__file__).with_name("run_on_an_ambiguous_table")
CONFIRMED = ["data.header_row=1", "data.keep=[41]", "data.encoding=cp1252"]


def write(comm, path, content):
    comm.on_rank_0("writing", lambda: path.write_bytes(content))


def table(scale=1, classes="ab", samples=24):
    lines = (f"{n % 7 * scale}.5,{classes[n % 2]}\n" for n in range(samples))
    return "".join(["x,label\n", *lines]).encode()


@suite.case(**two_ranks)
def a_stored_run_keeps_its_reading_of_an_ambiguous_table(comm):
    with folder(comm) as run:
        comm.on_rank_0("copying", lambda: shutil.copytree(STORED, run.path, dirs_exist_ok=True))
        original = (STORED / "t.csv").read_bytes()
        for content, override, message in [
            (original.replace(b"6.5", b"9.5"), "epochs=2", "the data's mean"),
            (original.replace(b"0.25,th", b"0.25,caf", 1), "epochs=2", "the data's labels"),
            (original, "data.ignore=[41]", r"features: \[41, 2.5, 1.25\] -> \[2.5, 1.25\]"),
            (original, "data.encoding=cp1251", "the data's classes"),
        ]:
            write(comm, run.path / "t.csv", content)
            with pytest.raises(InputError, match=message):
                run.train(override)
        run.train(*CONFIRMED)
        assert "nothing was trained" in run.printed
        for epochs in (2, 3):  # From the release's checkpoint, and then from one of ours.
            run.train(f"epochs={epochs}")
            assert f"Resuming after step {4 * epochs - 4}" in run.printed

        fresh = ["epochs=3", f"output={run.path / 'fresh'}"]
        for count, option in enumerate(["header_row", "encoding", "keep"]):
            given = [CONFIRMED[0], CONFIRMED[2]][:count]
            with pytest.raises(InputError, match=f"`{option}: "):
                run.train(*fresh, *given)
        run.train(*fresh, *CONFIRMED)
        expected = weights(run.path / "fresh")
        assert_weights(run.output, expected, tolerance=1e-6)  # It began on other CPUs.


@suite.case(**two_ranks)
def changed_data_resumes_only_if_allowed_and_keeps_its_scale(comm):
    def train(*overrides):
        paths = f"path: {run.path}/t.csv, validation_path: {run.path}/v.csv"
        run.train("model={name: mlp}", f"data={{name: csv, {paths}, normalize: true}}", *overrides)

    with folder(comm) as run:
        for name in ("t.csv", "v.csv"):
            write(comm, run.path / name, table())
        train("epochs=1")
        write(comm, run.path / "t.csv", table().replace(b"\n", b"\r\n").replace(b",", b";"))
        write(comm, run.path / "v.csv", table().replace(b"3.5", b"3.6", 1))
        with pytest.raises(InputError, match=r"changes:\n  the contents of the validation data\n"):
            train()
        write(comm, run.path / "v.csv", table())
        for content in (table(classes="ac"), table(samples=26)):
            write(comm, run.path / "t.csv", content)
            write(comm, run.path / "v.csv", content)
            with pytest.raises(InputError, match=r"the data's (classes|samples): .* -> "):
                train("checks.data=false")

        for name in ("t.csv", "v.csv"):
            write(comm, run.path / name, table(scale=3))
        with pytest.raises(InputError, match=r"(?s)contents of the data\n.*`checks.data: false`"):
            train()
        train("checks.data=false", "loader.workers=1")
        assert "Resuming after step 3" in run.printed
        x, y = torch.arange(24).double() % 7, torch.arange(24) % 2
        mean, std = x.mean() + 0.5, x.std(correction=0)
        assert json.loads((run.output / "data.json").read_text())["mean"] == [pytest.approx(mean)]
        model = MODELS["mlp"](input_shape=(1,), outputs=2).double().eval()
        model.load_state_dict(weights(run.output))
        inputs = ((3 * x + 0.5 - mean) / std).float().double()[:, None]
        loss = torch.nn.functional.cross_entropy(model(inputs), y).item()
        assert rows(run.output)[-1]["val_loss"] == pytest.approx(loss, abs=1e-9)
        train("epochs=3")  # The changed data is now the run's own.


@suite.case(**two_ranks)
def ranks_with_other_classes_or_files_are_refused(comm):
    data = torch.utils.data.TensorDataset(*user_job.tensors(16, 0))
    data.classes = ["a", "bc"[comm.rank], "cb"[comm.rank]]
    with (
        folder(comm) as run,
        mock.patch("dpar.train.components.build_data", return_value=(data, None)),
        pytest.raises(MismatchError, match=r"(?s)class 1 is 'b'.*class 1 is 'c'.*sorted\(set"),
    ):
        run.train()
    with folder(comm) as run:
        path = run.path / str(comm.rank) / "t.csv"
        path.parent.mkdir()
        path.write_bytes(table(samples=999) + f"{comm.rank},a\n".encode() + table(samples=99)[8:])
        job = ["model={name: mlp}", f"data={{name: csv, path: {path}}}", "max_steps=1"]
        with pytest.raises(MismatchError, match="`fingerprint` is"):
            run.train(*job)
        run.train(*job, "checks.data=false")
