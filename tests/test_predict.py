"""One launch on three ranks trains every run and predicts; the rest runs here, as one rank."""

import csv
import errno
import json
import os
import shutil
import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from ruamel.yaml import YAML
from safetensors.torch import load_file, save_file

from dpar import predict as module
from dpar.train.models import MODELS
from tests.support import launch

COMMANDS = """
import json, runpy, sys
import dpar
codes = []
for name, *arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    try:
        runpy.run_module(name, run_name="__main__")
    except SystemExit as stop:
        codes.append(stop.code)
if dpar.create_communicator(device="cpu").rank == 0:
    print(json.dumps(codes))
"""
USER_CODE = """
import torch
def data():
    tokens = torch.randint(9, (40, 5))
    return torch.utils.data.TensorDataset(tokens, tokens[:, 0] % 3)
def model():
    return torch.nn.Sequential(torch.nn.EmbeddingBag(9, 4), torch.nn.Linear(4, 3))
class Words:
    # Dict samples of unequal length, a random transform, and a collate function.
    classes = ["first", "second", "third"]
    def __init__(self, lines):
        self.lines = self.names = lines
    def __len__(self):
        return len(self.lines)
    def __getitem__(self, index):
        return [int(each) for each in self.lines[index]], torch.rand(()) / 100
    @staticmethod
    def collate_fn(samples):
        tokens = [torch.tensor(each) for each, _ in samples]
        padded = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True)
        noise = torch.stack([each for _, each in samples])
        return {"tokens": padded, "y": noise, "label": padded[:, 0] % 3}
class Reader(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = torch.nn.EmbeddingBag(9, 4, padding_idx=0).requires_grad_(False)
        self.head = torch.nn.Linear(4, 3)
    def forward(self, tokens, y):
        return self.head(self.bag(tokens)) + y[:, None]
def words():
    return Words(["12", "3", "845", "76"] * 5)
def lines(path):
    return Words(path.read_text().split())
def bare(path):
    return (torch.tensor([int(each)] * 5) for each in path.read_text().split()[1][:1] * 3)
def pair(path):
    return lines(path), lines(path)
def batches(path):
    return torch.utils.data.DataLoader(list(bare(path)), 2)
def unsorted(path):
    import os
    words, rank = path.read_text().split(), int(os.environ.get("PMI_RANK", 0))
    return Words(words[rank:] + words[:rank])
def nothing(path):
    return []
def floats():
    x = torch.randn(40, 4)
    return torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
"""
CLASSES = ['=HYPERLINK("x")', "né, dit-on", "plain"]
IMAGES = ["-1+1.png", "a, b\nc.png", "z.png", os.fsdecode(b"z\xff.png")]
TABLE = {"name": "csv", "path": "train.csv", "normalize": True}
RUNS = {
    "classes": {"data": TABLE, "model": {"name": "mlp", "batch_norm": True, "dropout": 0.5}},
    "binary": {
        "data": TABLE | {"label": "positive", "features": ["a", "b", "c"]},
        "model": {"name": "mlp", "outputs": 1},
        "loss": "BCEWithLogitsLoss",
    },
    "values": {
        "data": TABLE | {"task": "regression", "label": ["b", "c"], "features": ["a"]},
        "model": "mlp",
        "loss": "mse",
        "dtype": "float64",
    },
    "images": {"data": {"name": "image_folder", "path": "photos"}, "model": "cnn"},
    "tokens": {"data": "job.py:data", "model": "job.py:model"},
    "floats": {"data": "job.py:floats", "model": "mlp"},
    "words": {
        "data": "job.py:words",
        "model": "job.py:Reader",
        "inputs": "job.py:lines",
        "init_weights": "base.safetensors",
        "export": "trained",
    },
}
ON_THREE_RANKS = [
    ("classes", "new.csv"),
    ("classes", "two.csv"),
    ("values", "new.csv"),
    ("images", "new"),
    ("tokens", "tokens.npy"),
    ("words", "words.txt"),
]
WORDS = ["812", "7", "33", "4567", "1", "28", "65", "3", "88"]
SAMPLES = np.random.default_rng(1).normal(size=(50, 3)).round(4)


def write_table(path, header, rows):
    """With a quoted header, so that the GPU test reads it without pyarrow, which its kit lacks."""
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerow(header)
        csv.writer(file).writerows(rows)


def read_table(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def write_inputs(root):
    random = np.random.default_rng(0)
    x = random.normal(size=(90, 3)).round(4)
    rows = [[*row, int(row[0] > 0), CLASSES[row.argmax()]] for row in x]
    write_table(root / "train.csv", ["a", "b", "c", "positive", "label"], rows)
    write_table(root / "new.csv", "cba", SAMPLES[:, ::-1])
    write_table(root / "two.csv", "abc", SAMPLES[:2])
    photos = [f"photos/{kind}/{number}.png" for kind in ("cat", "dog") for number in range(3)]
    for name in photos + [f"new/{name}" for name in IMAGES] + [f"bad/{n}.png" for n in range(9)]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(root / name)
    os.truncate(root / "bad/7.png", 60)
    np.save(root / "tokens.npy", random.integers(9, size=(11, 5)).astype(">i2"))
    (root / "job.py").write_text(USER_CODE)
    (root / "words.txt").write_text("\n".join(WORDS))
    base = {"bag.weight": (9, 4), "head.weight": (3, 4), "head.bias": (3,)}
    save_file({name: torch.randn(shape) for name, shape in base.items()}, root / "base.safetensors")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The project after it was moved and lost its training data, and the launch's result."""
    root = tmp_path_factory.mktemp("predict") / "before"
    root.mkdir()
    write_inputs(root)
    commands = []
    for name, settings in RUNS.items():
        if name == "classes":
            settings = settings | {"data": TABLE | {"ignore": ["positive"]}}
        common = {"batch_size": 30, "epochs": 2, "optimizer": {"name": "Adam", "lr": 0.01}}
        quiet = {"device": "cpu", "report": {"curves": False, "tensorboard": False}}
        YAML(typ="safe").dump(common | quiet | settings, root / f"{name}.yaml")
        commands.append(["dpar.train", f"{name}.yaml"])
    (root / "images-bad.out").write_text('"name","class","probability"\nearlier\n')
    for run, path in [*ON_THREE_RANKS, ("images", "bad")]:
        flags = [f"--output={run}-{path}.out", "--batch-size=4"]
        commands.append(["dpar.predict", f"runs/{run}", path, *flags])
    commands.append(["dpar.predict", "runs/words", "words.txt", "--inputs=job.py:unsorted"])
    result = launch.run(3, "-c", COMMANDS, json.dumps(commands), cwd=root).succeeded()
    codes = json.loads(result.stdout.splitlines()[-1])
    assert codes == [0] * (len(commands) - 2) + [2, 1], result.stderr
    (root / "train.csv").unlink()
    shutil.rmtree(root / "photos")
    return root.rename(root.with_name("after")), result


@pytest.fixture
def predict(trained, tmp_path, monkeypatch, capsys):
    """Runs the command in a copy of the project, and returns its rows or its message."""
    monkeypatch.chdir(shutil.copytree(trained[0], tmp_path / "project"))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    threads = torch.get_num_threads()

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["predict", *arguments])
        with pytest.raises(SystemExit) as stop:
            module.main()
        message = capsys.readouterr().err
        assert stop.value.code == code, message
        return message if code else read_table("predictions.csv")

    yield run
    torch.set_num_threads(threads)


def outputs_of(run, samples, **options):
    """What the plain model gives, with no help from the command."""
    data = json.loads((run / "data.json").read_text())
    model = MODELS["mlp"](input_shape=samples.shape[1:], **options).double().eval()
    model.load_state_dict(load_file(run / "model.safetensors"))
    return model(torch.tensor((samples - data.get("mean", 0)) / data.get("std", 1))).detach()


def test_ranks_that_list_the_inputs_in_other_orders_are_refused(trained):
    assert "the ranks disagree on the input" in trained[1].stderr
    assert not (trained[0] / "predictions.csv").exists()


def numbers(rows, first):
    return np.array([row[first:] for row in rows], float)


@pytest.mark.parametrize(("run", "path"), ON_THREE_RANKS)
def test_one_rank_writes_the_bytes_that_three_wrote(predict, tmp_path, run, path):
    assert len(predict(f"runs/{run}", path, "--batch-size=4")) > 2
    project = tmp_path / "project"
    assert (project / "predictions.csv").read_bytes() == (
        project / f"{run}-{path}.out"
    ).read_bytes()


def test_classes_are_the_models_in_input_order(predict, trained):
    header, *rows = predict("runs/classes", "new.csv")
    options = {"outputs": 3, "batch_norm": True, "dropout": 0.5}
    best, chosen = outputs_of(trained[0] / "runs/classes", SAMPLES, **options).softmax(1).max(1)
    assert header == ["name", "class", "probability"]
    assert [row[0] for row in rows] == [str(number) for number in range(2, 52)]
    written = [f"'{CLASSES[0]}", *CLASSES[1:]]
    assert [row[1] for row in rows] == [written[index] for index in chosen]
    assert len(set(chosen.tolist())) == 3
    np.testing.assert_allclose(numbers(rows, 2)[:, 0], best, rtol=1e-5)


def test_a_single_output_is_the_logit_of_the_second_class(predict, trained):
    rows = predict("runs/binary", "new.csv")[1:]
    logits = outputs_of(trained[0] / "runs/binary", SAMPLES, outputs=1)[:, 0]
    assert [row[1] for row in rows] == [str(int(logit > 0)) for logit in logits]
    np.testing.assert_allclose(numbers(rows, 2)[:, 0], logits.abs().sigmoid(), rtol=1e-5)


def as_if_trained_with(run, **settings):
    path = Path(run, "config.resolved.yaml")
    YAML().dump(YAML(typ="safe").load(path) | settings, path)


def test_a_single_output_is_read_as_the_run_tells_or_else_written_raw(predict, trained):
    outputs = outputs_of(trained[0] / "runs/binary", SAMPLES, outputs=1)
    as_logits = predict("runs/binary", "new.csv")
    as_if_trained_with("runs/binary", loss="torch.nn:BCELoss")
    classes = [row[1] for row in predict("runs/binary", "new.csv")[1:]]
    assert classes == [str(int(each > 0.5)) for each in outputs]
    as_if_trained_with("runs/binary", loss="job.py:bce")
    header, *rows = predict("runs/binary", "new.csv")
    assert header == ["name", "predicted_positive"]
    np.testing.assert_allclose(numbers(rows, 1), outputs, atol=1e-6)
    as_if_trained_with("runs/binary", metrics={"a": {"name": "accuracy", "from_logits": True}})
    assert predict("runs/binary", "new.csv") == as_logits


@pytest.mark.parametrize("sign", ["the loss has weights", "the width"])
def test_an_embedding_is_not_taken_for_class_scores(predict, sign):
    run, options = Path("runs/classes"), {"outputs": 3, "batch_norm": True, "dropout": 0.5}
    as_if_trained_with(run, loss="job.py:CosFace")
    assert predict(str(run), "new.csv")[0] == ["name", "class", "probability"]
    if sign == "the width":
        data = json.loads((run / "data.json").read_text())
        (run / "data.json").write_text(json.dumps(data | {"classes": CLASSES[:2]}))
    else:
        save_file({"centres": torch.eye(3)}, run / "loss.safetensors")
    header, *rows = predict(str(run), "new.csv")
    assert header == ["name", "predicted_0", "predicted_1", "predicted_2"]
    np.testing.assert_allclose(numbers(rows, 1), outputs_of(run, SAMPLES, **options), atol=1e-5)


def test_regression_gives_a_column_for_each_label(predict, trained):
    header, *rows = predict("runs/values", "new.csv")
    assert header == ["name", "predicted_b", "predicted_c"]
    expected = outputs_of(trained[0] / "runs/values", SAMPLES[:, :1], outputs=2)
    np.testing.assert_allclose(numbers(rows, 1), expected, atol=1e-6)


def test_a_built_in_model_on_the_users_data_takes_ready_inputs(predict, trained):
    samples = np.random.default_rng(2).normal(size=(7, 4))
    np.save("ready.npy", samples)
    rows = predict("runs/floats", "ready.npy")[1:]
    best, chosen = outputs_of(trained[0] / "runs/floats", samples, outputs=2).softmax(1).max(1)
    assert [int(row[1]) for row in rows] == chosen.tolist()
    np.testing.assert_allclose(numbers(rows, 2)[:, 0], best, rtol=1e-5)


def test_file_names_stay_text(predict):
    names = [row[0] for row in predict("runs/images", "new")[1:]]
    assert names == ["'-1+1.png", "a, b\nc.png", "z.png", "z\\udcff.png"]


@pytest.mark.parametrize("cell", ["=1", "+a", "-2+3", "@x", "\t=1", "'quoted", "-1\n=2"])
def test_formulas_are_marked_as_text(cell):
    assert module._as_text(cell) == f"'{cell}"


@pytest.mark.parametrize("cell", ["-1", "+1", "-0.5", "a=b", "", -1.5])
def test_numbers_and_words_are_left_alone(cell):
    assert module._as_text(cell) == cell


def test_a_run_from_a_gpu_is_read_on_the_cpu(predict, monkeypatch):
    monkeypatch.setattr("dpar.comm.devices.visible_gpus", list)
    expected = predict("runs/classes", "new.csv")
    as_if_trained_with("runs/classes", device="cuda", backend="nccl", precision="mixed16")
    assert predict("runs/classes", "new.csv") == expected
    assert "no GPU is visible" in predict("runs/classes", "new.csv", "--device=cuda", code=1)


@pytest.mark.gpu
def test_the_gpu_predicts_as_the_cpu_does(predict):
    on_cpu = predict("runs/values", "new.csv")[1:]
    on_gpu = predict("runs/values", "new.csv", "--device=cuda")[1:]
    np.testing.assert_allclose(numbers(on_gpu, 1), numbers(on_cpu, 1), atol=1e-12)


def test_the_models_code_may_be_copied_into_a_run_that_moved_alone(predict):
    expected = predict("runs/tokens", "tokens.npy")
    os.renames("runs/tokens", "far/far/away")
    assert "job.py. Copy that file into" in predict("far/far/away", "tokens.npy", code=2)
    os.rename("job.py", "far/far/away/job.py")
    assert predict("far/far/away", "tokens.npy") == expected


def test_a_bad_sample_on_one_rank_is_named_once_and_leaves_the_earlier_file(trained):
    root, result = trained
    assert result.stderr.count("7.png") == 1
    assert "Traceback" not in result.stderr
    assert read_table(root / "images-bad.out")[1:] == [["earlier"]]
    assert not list(root.glob(".*"))


def test_a_full_disk_leaves_no_part_of_a_file(predict, monkeypatch):
    def fill_up(source, target):
        target.write(source.read(10))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = sorted(os.listdir())
    monkeypatch.setattr(shutil, "copyfileobj", fill_up)
    assert "No space left" in predict("runs/classes", "new.csv", code=1)
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("new.csv", "is the input"),
        ("symbolic.csv", "is the input"),
        ("hard.csv", "is the input"),
        ("two.csv", "is not a file of predictions"),
        ("runs/classes/model.safetensors", "is not a file of predictions"),
        ("runs", "is not a file of predictions"),
        ("nowhere/out.csv", "No such file"),
    ],
)
def test_only_earlier_predictions_are_replaced(predict, trained, target, message):
    os.symlink("new.csv", "symbolic.csv")
    os.link("new.csv", "hard.csv")
    assert message in predict("runs/classes", "new.csv", f"--output={target}", code=2)
    assert read_table("new.csv") == read_table(trained[0] / "new.csv")


@pytest.mark.parametrize(
    ("run", "inputs", "message"),
    [
        ("runs", "new.csv", "Give the output folder of a finished run"),
        ("runs/classes", "absent.csv", "does not exist"),
        ("runs/tokens", "new.csv", "Pass --inputs file.py:callable"),
        ("runs/tokens", np.full((2, 5), 9), "the model fails on"),
        ("runs/tokens", np.array([["a"] * 5]), "real numbers"),
        ("runs/floats", np.zeros((2, 3)), "samples of shape [3]"),
        ("runs/floats", np.array([[0.0] * 4, [np.nan] * 4]), "sample 1"),
    ],
)
def test_bad_input_is_refused_with_its_cause(predict, run, inputs, message):
    if not isinstance(inputs, str):
        np.save("inputs.npy", inputs)
        inputs = "inputs.npy"
    assert message in predict(run, inputs, code=2)
    assert not os.path.exists("predictions.csv")


@pytest.mark.parametrize("name", ["model.safetensors", "data.json"])
def test_a_truncated_run_is_named(predict, name):
    os.truncate(f"runs/classes/{name}", 20)
    assert f"dpar: cannot read runs/classes/{name}" in predict("runs/classes", "new.csv", code=2)


def test_scores_that_are_not_finite_give_no_class(predict):
    weights = load_file("runs/binary/model.safetensors")
    save_file({k: v * torch.nan for k, v in weights.items()}, "runs/binary/model.safetensors")
    assert "sample 2 are not finite" in predict("runs/binary", "new.csv", code=1)


def test_running_out_of_memory_names_the_flag(predict, monkeypatch):
    monkeypatch.setattr(module.objectives, "predict", mock.Mock(side_effect=torch.OutOfMemoryError))
    assert "Lower --batch-size" in predict("runs/tokens", "tokens.npy", code=1)


def test_memory_does_not_grow_with_the_input(predict, monkeypatch):
    monkeypatch.setitem(globals(), "read_table", os.path.getsize)
    peaks = []
    for samples in (64, 64, 10_000):
        np.save("many.npy", np.ones((samples, 5), np.int8))
        tracemalloc.start()
        written = predict("runs/tokens", "many.npy")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert written > 10 * samples
    assert peaks[2] - peaks[1] < 50 * samples  # Keeping the rows would take 200 bytes each.


def test_the_users_data_set_feeds_a_model_that_exported_only_its_trained_weights(predict):
    bag, trained = (
        load_file("base.safetensors")["bag.weight"],
        load_file("runs/words/model.safetensors"),
    )
    assert sorted(trained) == ["head.bias", "head.weight"]
    means = torch.stack([bag[[int(each) for each in word]].mean(0) for word in WORDS])
    best, chosen = (means @ trained["head.weight"].T + trained["head.bias"]).softmax(1).max(1)
    _, *rows = predict("runs/words", "words.txt")
    classes = [["first", "second", "third"][each] for each in chosen]
    assert [row[:2] for row in rows] == [list(each) for each in zip(WORDS, classes, strict=True)]
    assert [float(row[2]) for row in rows] == pytest.approx(best.tolist(), abs=1e-6)


def test_other_frozen_weights_than_the_runs_are_refused(predict):
    base = load_file("base.safetensors")
    save_file(base | {"bag.weight": base["bag.weight"] + 0.01}, "base.safetensors")
    assert "other values in bag.weight" in predict("runs/words", "words.txt", code=2)


def test_a_finished_run_takes_the_users_data_set_from_the_command_line(predict):
    np.save("sevens.npy", np.full((3, 5), 7))
    expected = predict("runs/tokens", "sevens.npy")
    assert predict("runs/tokens", "words.txt", "--inputs=job.py:bare") == expected
    for name, message in [
        ("pair", "must return one data set"),
        ("batches", "Return the DataLoader's data set"),
        ("nothing", "found no samples in words.txt"),
        ("lines", "but the model takes"),
        ("line", "Did you mean 'lines'"),
    ]:
        assert message in predict("runs/tokens", "words.txt", f"--inputs=job.py:{name}", code=2)
