import multiprocessing
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Required, TypedDict, Unpack

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn
from torch.utils.data import Subset, TensorDataset

from dpar import InputError
from dpar.readers import READERS
from dpar.train.components import (
    build_data,
    build_model,
    build_optimizer,
    build_schedule,
)
from dpar.train.objectives import Objective
from dpar.train.weights import load_initial_weights
from tests.support.configs import make_config

DESCRIBED = SimpleNamespace(description={"input_shape": [1, 8, 8], "outputs": 10})


@pytest.fixture(autouse=True)
def forget_user_files(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def build_all(config):
    optimizer = build_optimizer(config, build_model(config, DESCRIBED))
    build_schedule(config, optimizer, 10)
    Objective(config.loss, config.metrics)
    return optimizer


@pytest.mark.parametrize(
    ("key", "name", "option", "message"),
    [
        ("optimizer", "adamw", "weight_decy: 0.1", "Did you mean 'weight_decay'?"),
        ("optimizer", "adamw", "learning_rate: 0.1", "Did you mean 'lr'?"),
        ("optimizer", "adamw", "lr: -1", "Invalid learning rate"),
        ("optimizer", "adamw", "betas: [0.9, 1.5]", "Invalid beta"),
        ("optimizer", "adamw", "betas: (0.9, 0.99)", "square brackets"),
        ("optimizer", "adamw", "lr: '1e-3'", "Remove the quotes"),
        ("optimizer", "adamw", "lr: 0,001", "decimal point"),
        ("optimizer", "adamw", "lr: true", "should be a number"),
        ("optimizer", "adamw", "amsgrad: maybe", "should be true or false"),
        ("optimizer", "adamw", "params: []", "passes this argument itself"),
        ("model", "MLP", "widht: 3", "Did you mean 'width'?"),
        ("model", "mlp", "width: 0", "greater than 0"),
        ("model", "mlp", "width: true", "should be a number"),
        ("model", "mlp", "dropout: 1.5", "less than 1"),
        ("model", "cnn", "channels: 3", "should be a list"),
        ("model", "cnn", "channels: [3]", "should be a longer list"),
        ("model", "cnn", "channels: [3, '4']", "Remove the quotes"),
        ("model", "job.py:net", "wdth: 3", "Did you mean 'width'?"),
        ("schedule", "cosine", "warmup_step: 3", "Did you mean 'warmup_steps'?"),
        ("schedule", "LinearLR", "start_factor: 7", "LinearLR refuses this"),
        ("loss", "cross_entropy", "label_smothing: 0.1", "Did you mean 'label_smoothing'?"),
        ("loss", "cross_entropy", "label_smoothing: 2", "less than or equal to 1"),
        ("loss", "mse", "delta: 1", "no options"),
        ("loss", "torch.nn:HuberLoss", "detla: 1", "Did you mean 'delta'?"),
        ("loss", "HuberLoss", "reduction: sum", "Remove it"),
    ],
)
def test_a_bad_option_is_named_with_its_line(tmp_path, key, name, option, message):
    text = f"{key}:\n  name: {name}\n  {option}\n"
    config = make_config(tmp_path, text, code="def net(width=1): ...", **{key: None})
    path = tmp_path / "run.yaml"
    line = len(path.read_text().splitlines())
    with pytest.raises(InputError) as caught:
        build_all(config)
    assert str(caught.value).startswith(f"{path}, line {line}: {key}.{option.split(':')[0]}: ")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optimizer=adamm", "Did you mean 'Adam"),
        ("optimizer=torch.optim.AdamW", "Did you mean 'torch.optim:AdamW'?"),
        ("optimizer=LBFGS", "needs a closure"),
        ("optimizer=job.py:nothing", "returned NoneType"),
        ("model=transformer", "The built-ins are: mlp, cnn, resnet."),
        ("model=job.py", "job.py:callable"),
        ("model=absent.py:net", "there is no file"),
        ("model=job.py:nothin", "Did you mean 'nothing'?"),
        ("model=job.py:NUMBER", "not a function or a class"),
        ("model=job.py:nothing", "not an nn.Module"),
        ("model=no_such_package.nets:net", "no module 'no_such_package'"),
        ("model=a/b:net", "neither a .py file"),
        ("model=torch.nn:ReLU", "no parameters to train"),
        ("model={name: resnet, depth: 18}", "6n + 2"),
        ("schedule=step", "needs a value for every_steps"),
        ("schedule=ReduceLROnPlateau", "needs a metric"),
        ("schedule=job.py:nothing", "not an LRScheduler"),
        ("loss=accuracy", "no gradient"),
        ("loss=job.py:nothing", "must take 2 positional"),
    ],
)
def test_a_bad_component_is_named(tmp_path, monkeypatch, setting, message):
    monkeypatch.chdir(tmp_path)
    config = make_config(tmp_path, "", setting, code="NUMBER = 1\ndef nothing(first=None): ...")
    with pytest.raises(InputError, match=r"^override ") as caught:
        build_all(config)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("code", "error"),
    [("def net(): raise ValueError", ValueError), ("import no_such_thing", ModuleNotFoundError)],
)
def test_an_exception_in_the_users_code_keeps_its_traceback(tmp_path, code, error):
    with pytest.raises(error) as caught:
        build_model(make_config(tmp_path, model="job.py:net", code=code), None)
    assert caught.type is error
    assert caught.traceback[-1].path == tmp_path / "job.py"


@pytest.mark.parametrize("name", ["adamw", "torch.optim:adamw"])
def test_torch_options_get_their_types(tmp_path, name):
    optimizer = f"{{name: '{name}', lr: 1e-2, betas: [0.8, 0.9], amsgrad: no, maximize: on}}"
    built = build_all(make_config(tmp_path, optimizer=optimizer))
    assert type(built) is torch.optim.AdamW
    options = [built.defaults[key] for key in ("lr", "betas", "amsgrad", "maximize")]
    assert options == [0.01, (0.8, 0.9), False, True]


def test_a_users_options_get_their_types(tmp_path):
    (tmp_path / "elsewhere.py").write_text(
        "from __future__ import annotations\n"
        "from pathlib import Path\n"
        "def data(table: Path, steps: int, country: OnlyForTypeCheckers, flip=True, **more):\n"
        "    return [table, steps, country, flip, more]\n"
    )
    data = "{name: 'job.py:data', table: t.csv, steps: 1e3, country: no, flip: no, x: {y: 1e-3}}"
    train, _ = build_data(make_config(tmp_path, data=data, code="from elsewhere import data"))
    assert train == [tmp_path / "t.csv", 1000, "no", False, {"x": {"y": 0.001}}]
    assert type(train[1]) is int


def test_a_users_defaults_are_left_alone(tmp_path):
    code = """
    import threading, pydantic
    def data(first=pydantic.Field(1), second=pydantic.Field(alias="x"), lock=[threading.Lock()]):
        return [second]
    """
    config = make_config(tmp_path, data="{name: 'job.py:data', second: 2}", code=code)
    assert build_data(config)[0] == [2]


class ReaderOptions(TypedDict, total=False):
    labels: Required[Path]
    size: int


def test_a_readers_typed_dict_is_checked_and_its_paths_resolved(tmp_path, monkeypatch):
    def reader(*, files: list[Path] | None = None, **options: Unpack[ReaderOptions]):
        return [files, options], None

    monkeypatch.setitem(READERS, "fake", reader)
    config = make_config(tmp_path, data="{name: Fake, files: [a], labels: b}")
    assert config.data.options == {"files": [f"{tmp_path}/a"], "labels": f"{tmp_path}/b"}
    assert build_data(config, size=4)[0] == [[tmp_path / "a"], {"labels": tmp_path / "b"}]
    for options, message in [
        ("labels: b, siez: 1", "Did you mean 'size'"),
        ("labels: b, size: big", "data.size: should be a valid integer"),
        ("size: 1", "needs a value for labels"),
    ]:
        with pytest.raises(InputError, match=f"line 2: .*{message}"):
            build_data(make_config(tmp_path, data=f"{{name: fake, {options}}}"))


def test_a_builtin_reader_sizes_a_builtin_model(tmp_path):
    config = make_config(tmp_path, model="cnn")
    train, validation = build_data(config)
    assert len(train) + len(validation) == 1797
    assert build_model(config, train)(torch.stack([train[0][0], train[1][0]])).shape == (2, 10)


def test_what_a_data_callable_gets_and_may_return(tmp_path):
    code = """
    import torch
    def stream(rank, size, batch_size): return iter([(rank, size, batch_size)])
    def pair(**options): return [options], [2]
    def split(): return torch.utils.data.random_split(range(5), [3, 2])
    def tensors(): return torch.zeros(3), torch.zeros(3)
    def three(): return [1], [2], [3]
    def forgot(): pass
    def empty(): return []
    """

    def build(name):
        return build_data(make_config(tmp_path, data=f"job.py:{name}", code=code), rank=1, size=3)

    stream, validation = build("stream")
    assert (list(stream), validation) == ([(1, 3, 8)], None)
    assert build("pair") == ([{}], [2])
    assert [len(part) for part in build("split")] == [3, 2]
    failures = {"tensors": "not Tensor", "three": "3 values", "forgot": "None", "empty": "no samp"}
    for name, message in failures.items():
        with pytest.raises(InputError, match=f"line 2: data: .*{message}"):
            build(name)


def test_model_sizes_come_from_samples(tmp_path):
    config = make_config(tmp_path, model="{name: mlp, depth: 0}")
    labelled = TensorDataset(torch.zeros(3, 2, 4), torch.tensor([0, 4, 1]))
    assert build_model(config, Subset(labelled, [0]))[-1].weight.shape == (5, 8)
    assert build_model(config, [(torch.zeros(4), torch.zeros(2))])[-1].weight.shape == (2, 4)
    with pytest.raises(InputError, match=r"Set model\.outputs"):
        build_model(config, [(torch.zeros(4), 1)])
    with pytest.raises(InputError, match=r"Set model\.input_shape"):
        build_model(config, iter([]))


def test_a_model_callable_gets_only_the_sizes_that_it_names(tmp_path):
    code = "import torch\ndef net(outputs, **more): return torch.nn.Linear(1 + len(more), outputs)"
    config = make_config(tmp_path, model="job.py:net", code=code)
    assert build_model(config, DESCRIBED).weight.shape == (10, 1)
    config = make_config(tmp_path, "", "model.outputs=3", model="job.py:net")
    assert build_model(config, DESCRIBED).weight.shape == (3, 1)


def test_an_optimizer_callable_gets_parameters_or_the_model(tmp_path):
    code = """
    from torch.optim import SGD
    def plain(parameters, lr): return SGD(parameters, lr)
    def grouped(model, lr): return SGD([model.bias], lr)
    """
    model = nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    for name, expected in [("plain", model.weight), ("grouped", model.bias)]:
        config = make_config(tmp_path, optimizer=f"{{name: 'job.py:{name}', lr: 1}}", code=code)
        (parameter,) = build_optimizer(config, model).param_groups[0]["params"]
        assert parameter is expected


def test_user_files_load_once_and_their_classes_reach_spawned_workers(tmp_path):
    code = """
    import sibling_of_job
    class Samples(list):
        def __repr__(self): return f"{sibling_of_job.WORD} %d"
    def data(): return Samples([0])
    """
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "sibling_of_job.py").write_text("WORD = 'file'")
    # A free name, the same name again, a standard module's name, and no module name at all.
    names = ["a/job.py", "b/job.py", "b/random.py", "b/my job.v2.py"]
    sets = []
    for number, name in enumerate(names):
        file = tmp_path / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(code.replace("\n    ", "\n") % number)
        config = make_config(tmp_path, data=f"'{name}:data'")
        sets.append(build_data(config)[0])
        assert type(build_data(config)[0]) is type(sets[-1])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(repr, (sets,)).get(60) == "[file 0, file 1, file 2, file 3]"


def tied_model():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    return model


def test_initial_weights_may_be_tied(tmp_path):
    torch.manual_seed(0)
    source, model = tied_model(), tied_model()
    save_model(source, tmp_path / "w.safetensors")
    load_initial_weights(model, tmp_path / "w.safetensors")
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert model[1].weight is model[0].weight


def test_initial_weights_that_do_not_fit_are_named(tmp_path):
    path = tmp_path / "w.safetensors"
    with pytest.raises(InputError, match="cannot read"):
        load_initial_weights(tied_model(), path)
    torch.save(tied_model().state_dict(), path)
    with pytest.raises(InputError, match="as a safetensors file"):
        load_initial_weights(tied_model(), path)
    save_file({"0.weight": torch.zeros(4, 3), "head": torch.zeros(1)}, path)
    with pytest.raises(InputError) as caught:
        load_initial_weights(tied_model(), path)
    assert str(caught.value).endswith(
        "missing from the file: 1.bias; not in the model: head; "
        "of another shape: 0.weight (file [4, 3], model [5, 3])."
    )
