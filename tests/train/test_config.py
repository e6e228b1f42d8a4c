import json
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from dpar import InputError
from dpar.train.config import Component, dump_config, load_config, unsafe_changes
from tests.support.configs import make_config, write_config

CHECKPOINT = {"every_steps": None, "keep": 3, "window_mib": 512, "from_rank_0": []}


def test_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = make_config(tmp_path / "project")
    assert config.output == tmp_path / "runs" / "run"
    assert config.loss == Component("cross_entropy")
    assert (config.best.metric, config.best.mode) == ("val_loss", "min")
    with pytest.raises(ValidationError):
        config.epochs = 2


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("best: {metric: val_accuracy}", "best", {"metric": "val_accuracy", "mode": "max"}),
        ("best: {metric: accuracy, mode: min}", "best", {"metric": "accuracy", "mode": "min"}),
        ("wire_dtype: bfloat16", "wire_dtype", "bf16"),
        ("wire_dtype: Float16", "wire_dtype", "fp16"),
        ("device: CPU", "device", "cpu"),
        ("shard: tensors", "shard", "tensors"),
        ("shard: yes", "shard", True),
        ("sync_batchnorm: no", "sync_batchnorm", False),
        ("checkpoint: {every_steps: 1e3}", "checkpoint", CHECKPOINT | {"every_steps": 1000}),
        ("checkpoint:\n  # keep: 1", "checkpoint", CHECKPOINT),
        ("early_stopping:", "early_stopping", None),
        ("metrics: {error: mae}", "metrics", {"error": {"name": "mae"}}),
    ],
)
def test_spellings(tmp_path, text, key, expected):
    assert make_config(tmp_path, text).resolved()[key] == expected


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("sed: 1", 6, "unknown key 'sed'. Did you mean 'seed'?"),
        ("loader:\n  shuffle: true\n  worker: 2", 8, "'loader.worker'. Did you mean 'workers'?"),
        ("workers: 2", 6, "It belongs under `loader`"),
        ("loader:\n  seed: 2", 7, "It belongs at the top level"),
        ("loader.workers: 2", 6, "nest the keys"),
        ("loader: {workers:2}", 6, "space after the colon"),
        ("early_stopping: {patience: 2}", 6, "Did you mean 'patience_epochs'?"),
        ("early_stopping: {min_delta: 2}", 6, "required key early_stopping.patience_epochs"),
        ("3: 4", 6, "unknown key '3'"),
        ("epochs: 2", 6, "'epochs' appears twice, here and on line 4"),
        ("seed: -1", 6, "seed: should be greater than or equal to 0, not -1."),
        ("seed: 4294967296", 6, "less than or equal to 4294967295"),
        ("seed: true", 6, "should be a number, not true"),
        ("seed: '3'", 6, "Remove the quotes"),
        ("seed: 1.5", 6, "should be a valid integer, not 1.5"),
        ("progress_timeout_s: 0", 6, "progress_timeout_s: should be greater than 0"),
        ("timeout_s: 0,5", 6, "decimal point"),
        ("timeout_s: .nan", 6, "timeout_s: should be"),
        ("clip_grad_norm: None", 6, "write null"),
        ("precision: fp16", 6, "'fp32', 'bf16' or 'mixed16'"),
        ("shard: all", 6, "boolean or should be 'tensors'"),
        ("gpus:\n  exclude:\n  - 0\n  - x", 9, "gpus.exclude.1: should be a number"),
        ("loader: 3", 6, "loader: should hold `key: value` pairs"),
        ("schedule: {nmae: cosine}", 6, "Did you mean 'name'?"),
        ("schedule: {warmup_steps: 3}", 6, "a mapping with a `name`"),
        ("metrics:\n  top: [a]", 7, "metrics.top: should be a name"),
        ("metrics:\n  loss: mae", 7, "taken by the loss"),
        ("ema: {decay: 1}", 6, "ema.decay: should be less than 1"),
        ("ema: 0.99", 6, "ema: should hold `key: value` pairs"),
        ("callbacks: mlflow", 6, "callbacks: should be a valid list"),
        ("callbacks:\n- mlflow\n- {every: 3}", 8, "callbacks.1: should be a name"),
        ("loader:\n  sampler: a\n  batch_sampler: b", 8, "`loader.sampler` cannot apply"),
        ("output: [a]", 6, "should be a path"),
        ("shard: true\ndouble_buffering: true", 7, "combined with `shard`"),
        ("precision: mixed16\ndouble_buffering: true", 7, "combined with `precision: mixed16`"),
        ("dtype: float64\nprecision: bf16", 7, "combined with `dtype: float64`"),
    ],
)
def test_mistakes_name_the_file_and_line(tmp_path, text, line, message):
    with pytest.raises(InputError) as caught:
        make_config(tmp_path, text)
    assert str(caught.value).startswith(f"{tmp_path / 'run.yaml'}, line {line}: ")
    assert message in str(caught.value)


def test_a_misspelt_required_key_is_reported_as_misspelt(tmp_path):
    with pytest.raises(InputError, match=r"line 5: unknown key 'batch-size'.*'batch_size'"):
        make_config(tmp_path, "batch-size: 8", batch_size=None)
    with pytest.raises(InputError, match="add the required keys batch_size, optimizer"):
        make_config(tmp_path, batch_size=None, optimizer=None)
    with pytest.raises(InputError, match="epochs: add this key or max_steps"):
        make_config(tmp_path, epochs=None)


def test_overrides(tmp_path):
    config = make_config(
        tmp_path,
        "",
        "optimizer.lr=1e-3",
        "model=cnn",
        "loss.label_smoothing=0.1",
        "gpus.exclude=[0, 2]",
        "early_stopping.patience_epochs=2",
        "schedule=null",
        "epochs=2",
        "epochs=3",
        model="{name: mlp, depth: 1}",
        schedule="cosine",
    )
    assert config.optimizer == Component("SGD", {"lr": 0.001})
    assert config.model == Component("cnn")
    assert config.loss == Component("cross_entropy", {"label_smoothing": 0.1})
    assert config.gpus.exclude == [0, 2]
    assert (config.early_stopping.patience_epochs, config.schedule, config.epochs) == (2, None, 3)


def test_an_override_leaves_aliases_of_its_target_alone(tmp_path):
    text = "loss: &same {name: 'm:f', k: 1}\nmetrics: {other: *same}"
    config = make_config(tmp_path, text, "loss.k=2")
    assert (config.loss.options, config.metrics["other"].options) == ({"k": 2}, {"k": 1})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epochs", "dotted.key=value"),
        ("a..b=1", "dotted.key=value"),
        ("epoch=2", "Did you mean 'epochs'?"),
        ("lr=2", "under `optimizer`"),
        ("loadr.workers=2", "Did you mean 'loader'?"),
        ("epochs=x", "should be a number"),
        ("epochs.x=1", "has no keys"),
        ("gpus.exclude=[1", "invalid YAML"),
    ],
)
def test_a_bad_override_is_quoted(tmp_path, override, message):
    with pytest.raises(InputError) as caught:
        make_config(tmp_path, "", override)
    # A value that cannot be read may be a secret.
    shown = {"a..b=1": "a..b...", "gpus.exclude=[1": "gpus.exclude..."}.get(override, override)
    assert str(caught.value).startswith(f'override "{shown}": ')
    assert message in str(caught.value)


def test_paths_start_from_where_they_were_written(tmp_path, monkeypatch):
    project, here = tmp_path / "my project (é 搐)", tmp_path / "here"
    write_config(
        project,
        output="007",
        model="{name: 'job.py:Net', vocabulary: v.txt, label: a/b, cache_dir: ~/c}",
        data="{name: idx, path: ../images}",
        loss="{name: 'a.b:f', log_path: 's3://b/k', name_or_path: org/model, path: [x, y]}",
        code="""
        raise SystemExit("loading a config must not run this")
        class Net:
            def __init__(self, vocabulary: "pathlib.Path | None", label: str, **more): ...
        """,
    )
    here.mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setenv("HOME", "/home/someone")
    overrides = ["init_weights=w.safetensors", "model.extra_path=e", "optimizer=o.py:make"]
    config = load_config(Path("..") / project.name / "run.yaml", overrides)
    assert config.output == project / "007"
    assert config.init_weights == here / "w.safetensors"
    assert config.optimizer.name == f"{here}/o.py:make"
    assert config.data.options == {"path": f"{tmp_path}/images"}
    assert config.model.plain() == {
        "name": f"{project}/job.py:Net",
        "vocabulary": f"{project}/v.txt",
        "label": "a/b",
        "cache_dir": "/home/someone/c",
        "extra_path": f"{here}/e",
    }
    assert config.loss.options == {
        "log_path": "s3://b/k",
        "name_or_path": "org/model",
        "path": [f"{project}/x", f"{project}/y"],
    }


def test_annotated_paths_of_a_module_are_found_without_importing_it(tmp_path, monkeypatch):
    package = tmp_path / "never_imported"
    package.mkdir()
    (package / "__init__.py").write_text("raise SystemExit")
    (package / "nets.py").write_text("def make(table: Path): ...")
    monkeypatch.syspath_prepend(tmp_path)
    config = make_config(tmp_path, model="{name: 'never_imported.nets:make', table: t}")
    assert config.model.options == {"table": f"{tmp_path}/t"}


def test_a_pickled_config_remembers_its_lines(tmp_path):
    config = make_config(tmp_path, "best:\n  metric: f1")
    copy = pickle.loads(pickle.dumps(config))
    assert copy == config
    assert str(copy.error("best.metric", "no.")).endswith("line 7: best.metric: no.")
    assert str(copy.error("best.mode", "no.")).endswith("line 6: best.mode: no.")
    assert str(copy.optimizer.error("no.")).endswith("line 5: optimizer: no.")


TRICKY_TEXT = st.sampled_from(["1e-3", "no", "010", "null", "", "1_000", "\u201cx", "x\xa0", "<<"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | TRICKY_TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers() | TRICKY_TEXT, inner),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_config(tmp_path_factory.mktemp("base"), "init_weights: w\nmetrics: {m: mae}")


@given(value=VALUES, text=TRICKY_TEXT)
def test_a_dumped_config_reads_back(base, value, text):
    options = {"value": value, "text": text, "keyed": {text: 1}}
    config = base.model_copy(update={"model": Component("m:f", options)})
    path = base.init_weights.with_name("dumped.yaml")
    path.write_text(dump_config(config), encoding="utf-8")
    resolved = config.resolved()
    assert load_config(path).resolved() == resolved
    assert json.loads(json.dumps(resolved, allow_nan=False)) == resolved


@pytest.mark.parametrize(
    ("override", "changes"),
    [
        ("optimizer.lr=0.01", ["optimizer.lr: 0.001 -> 0.01"]),
        ("optimizer.momentum=0.9", ["optimizer.momentum: (not set) -> 0.9"]),
        ("optimizer=Adam", ['optimizer.name: "SGD" -> "Adam"', "optimizer.lr: 0.001 -> (not set)"]),
        ("schedule=cosine", ['schedule: null -> {"name": "cosine"}']),
        ("loader.shuffle=false", ["loader.shuffle: true -> false"]),
        ("data.path=/data/b", ['data.path: "/data/a" -> "/data/b"']),
        ("model.epochs=3", ["model.epochs: (not set) -> 3"]),
        ("data.path=/moved/a", []),
        ("model=/moved/job.py:net", []),
        ("optimizer.name=sgd", []),
        ("epochs=9", []),
        ("progress_timeout_s=null", []),
        ("loader.workers=2", []),
        ("early_stopping.patience_epochs=2", []),
    ],
)
def test_unsafe_changes(tmp_path, override, changes):
    path = write_config(
        tmp_path,
        model="job.py:net",
        data="{name: idx, path: /data/a}",
        optimizer="{name: SGD, lr: 1e-3}",
    )
    assert unsafe_changes(load_config(path).resolved(), load_config(path, [override])) == changes


def test_keys_missing_from_an_older_run_count_as_their_defaults(tmp_path):
    saved = make_config(tmp_path).resolved()
    del saved["micro_batches"], saved["loss"], saved["best"], saved["loader"]["drop_last"]
    del saved["progress_timeout_s"]
    assert unsafe_changes(saved, make_config(tmp_path)) == []
    changed = make_config(tmp_path, "micro_batches: 2\nloader: {drop_last: true}")
    assert unsafe_changes(saved, changed) == [
        "micro_batches: 1 -> 2",
        "loader.drop_last: false -> true",
    ]


def test_callbacks_and_samplers_are_components_that_may_move_with_their_project(tmp_path):
    text = (
        "callbacks: [{name: 'job.py:Log', log_dir: out}, mlflow]\nloader: {sampler: 'job.py:Mix'}"
    )
    overrides = ["callbacks.1.experiment=cats", "loader.sampler.share=2", "compile.dynamic=true"]
    here, there = (make_config(tmp_path / name, text, *overrides) for name in "ab")
    assert [each.plain() for each in here.callbacks] == [
        {"name": f"{tmp_path}/a/job.py:Log", "log_dir": f"{tmp_path}/a/out"},
        {"name": "mlflow", "experiment": "cats"},
    ]
    assert here.loader.sampler.plain() == {"name": f"{tmp_path}/a/job.py:Mix", "share": 2}
    assert here.compile == {"dynamic": True}
    assert unsafe_changes(here.resolved(), there) == []
    assert len(unsafe_changes(here.resolved(), make_config(tmp_path, text))) == 2
    (tmp_path / "resolved.yaml").write_text(dump_config(here))
    assert load_config(tmp_path / "resolved.yaml") == here
    with pytest.raises(InputError, match="callbacks has no item 2"):
        make_config(tmp_path, text, "callbacks.2.every=1")
