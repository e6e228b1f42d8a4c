"""The example recipes in miniature, on one rank and on three, and the libraries that they use."""

import csv
import gzip
import json

import numpy as np
import pytest
from PIL import Image

from tests.support import launch
from tests.support.tiny_gpt2 import PARAGRAPHS, WORDS, write_model_and_text
from tests.train import recipe_job, user_job
from tests.train.runs import assert_weights, rows, weights

EXAMPLES = launch.ROOT / "examples"
OFFLINE = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
QUIET = "report={curves: false, tensorboard: false}"
GPT = [
    EXAMPLES / "gpt/config.yaml",
    *(
        "data.path=text.txt",
        "data.context=8",
        "model.context=8",
        "model.width=16",
        "model.layers=1",
    ),
    *("batch_size=8", "max_steps=110", "eval_every_steps=40", "schedule.warmup_steps=2"),
    *("optimizer.lr=0.01", "callbacks.0.length=20"),
]
IMAGES = [
    EXAMPLES / "images/config.yaml",
    *("data.path=.", "data.imbalance=5", "model={name: cnn, channels: [8, 8], width: 32}"),
    *("batch_size=16", "epochs=10", "schedule=null", "optimizer.lr=0.01", "ema.decay=0.8"),
]
LORA = [
    EXAMPLES / "lora/config.yaml",
    *("data.path=text.txt", "data.name_or_path=tiny", "model.name_or_path=tiny", "model.rank=2"),
    *("max_steps=20", "batch_size=11", "optimizer.lr=0.05"),  # The last batch has one passage.
]
RUN_EACH = """
import json, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook
from dpar.util import stop_signals

def count(*_):
    global steps
    steps += 1
    if steps == stop_at:
        signal.raise_signal(signal.SIGUSR1)

register_optimizer_step_post_hook(count)
for module, stop_at, *arguments in json.loads(sys.argv[1]):
    sys.argv[1:], steps = arguments, 0
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as stop:
        assert stop.code == (75 if stop_at else 0), (stop.code, arguments)
    stop_signals._received.clear()
"""


def train(*arguments, stop_at=None):
    return ["dpar.train", stop_at, *map(str, arguments), QUIET]


def run_each(ranks, folder, *commands, timeout=240):
    plan = json.dumps(commands)
    options = {"cwd": folder, "env": OFFLINE, "timeout": timeout}
    return launch.run(ranks, "-c", RUN_EACH, plan, **options).succeeded()


def write_clothes(folder):
    """Fashion-MNIST's files, in which a class is a shade of grey."""
    for part, count in (("train", 300), ("t10k", 40)):
        labels = np.arange(count, dtype=np.uint8) % 10
        noise = np.random.default_rng(count).integers(8, size=(count, 28, 28), dtype=np.uint8)
        images = 25 * labels[:, None, None] + noise
        for name, header, values in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
            content = gzip.compress(bytes(header) + values.tobytes())
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(content)
    (folder / "new").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"new/{number:02}.png")


def assert_same_runs(one, other, tolerance=1e-9):
    assert_weights(other, weights(one), tolerance)
    assert rows(other) == [pytest.approx(row, rel=0, abs=tolerance) for row in rows(one)]


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    """Three ranks are stopped once on the way."""
    folder, printed = tmp_path_factory.mktemp("recipes"), {}
    (folder / "text.txt").write_text("The cat sat on a mat. " * 40)
    write_clothes(folder)
    for ranks in (1, 3):
        commands = [
            train(*recipe, "dtype=float64", "compile=false", f"output={name}-{ranks}", stop_at=step)
            for name, recipe in (("gpt", GPT), ("images", IMAGES))
            for step in ([None] if ranks == 1 else [27, None])
        ]
        predict = ["dpar.predict", None, f"images-{ranks}", "new", f"--output={ranks}.csv"]
        printed[ranks] = run_each(ranks, folder, *commands, predict).stdout
    return folder, printed


@pytest.mark.parametrize("name", ["gpt", "images"])
def test_three_ranks_end_as_one_does(recipes, name):
    assert_same_runs(recipes[0] / f"{name}-1", recipes[0] / f"{name}-3")


def test_the_gpt_learns_by_steps_and_samples_the_same_text(recipes):
    folder, printed = recipes
    assert [row["step"] for row in rows(folder / "gpt-3")] == [40, 80, 110]
    assert rows(folder / "gpt-3")[-1]["val_loss"] < 1.5  # Letter frequencies alone give 2.1.
    one, three = ([x for x in text.splitlines() if ": 'The " in x] for text in printed.values())
    assert one == three and len(one) == 3


def test_the_classifier_predicts_new_files_as_it_was_validated(recipes):
    from sklearn.metrics import f1_score

    last = rows(recipes[0] / "images-3")[-1]
    classes = json.loads((recipes[0] / "images-3/data.json").read_text())["classes"]
    with (recipes[0] / "3.csv").open() as file:
        found = {row["name"]: classes.index(row["class"]) for row in csv.DictReader(file)}
    assert list(found) == [f"{number:02}.png" for number in range(40)]
    expected = f1_score(np.arange(40) % 10, list(found.values()), average="macro")
    assert last["val_f1"] == pytest.approx(expected, abs=1e-6)
    assert last["val_accuracy"] > 0.5


SCORE_ADAPTER = """
import json, sys, torch
from peft import AutoPeftModelForCausalLM
model = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1])
passages = [torch.tensor([each]) for each in json.loads(sys.argv[2])]
def loss():
    total = sum(model(each, labels=each).loss.item() * (each.numel() - 1) for each in passages)
    return total / sum(each.numel() - 1 for each in passages)
tuned = loss()
with model.disable_adapter():
    print(tuned, loss())
assert "dpar" not in sys.modules
"""


@pytest.mark.integration
def test_the_lora_adapter_is_the_same_on_three_ranks_and_loads_with_peft_alone(tmp_path):
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    write_model_and_text(tmp_path, **no_dropout, initializer_range=0.2)
    assert "dpar:" not in run_each(1, tmp_path, train(*LORA, "output=one")).stderr
    run_each(3, tmp_path, train(*LORA, "output=three", stop_at=7), train(*LORA, "output=three"))
    # The example's loss is in float32, whatever the weights are.
    assert_same_runs(tmp_path / "one", tmp_path / "three", tolerance=1e-4)
    assert all("lora_" in name for name in weights(tmp_path / "three"))

    held_out = json.dumps([[WORDS.index(word) for word in each] for each in PARAGRAPHS[-5:]])
    scoring = launch.run(
        None, "-c", SCORE_ADAPTER, "three/adapter", held_out, cwd=tmp_path, env=OFFLINE
    )
    tuned, before = map(float, scoring.succeeded().stdout.split())
    assert tuned == pytest.approx(rows(tmp_path / "three")[-1]["val_loss"], rel=1e-5)
    assert tuned < before / 2


@pytest.mark.integration
def test_an_adapter_gives_the_runs_outputs_whatever_the_run_has_changed(tmp_path):
    """Or it is refused before training. adapter_job.py has the models and the checks."""
    launch.run(
        None, "-m", "tests.train.adapter_job", tmp_path, env=OFFLINE, timeout=480
    ).succeeded()


@pytest.mark.integration
def test_the_compiled_gpt_resumes_bit_for_bit_and_equals_the_plain_one(tmp_path):
    (tmp_path / "text.txt").write_text("The cat sat on a mat. " * 40)
    short = [*GPT, "dtype=float64", "max_steps=6", "eval_every_steps=2", "batch_size=7"]
    first = train(*short, "output=whole"), train(*short, "output=plain", "compile=false")
    run_each(2, tmp_path, train(*short, "output=resumed", stop_at=3), *first, timeout=480)
    run_each(2, tmp_path, train(*short, "output=resumed"), timeout=480)
    assert_same_runs(tmp_path / "whole", tmp_path / "resumed", tolerance=0)
    assert_same_runs(tmp_path / "whole", tmp_path / "plain")


@pytest.mark.integration
def test_schedulefrees_optimizer_is_evaluated_and_exported_at_its_average(tmp_path):
    from schedulefree import AdamWScheduleFree

    (tmp_path / "job.yaml").write_text(user_job.CONFIG)
    optimizer = "optimizer={name: 'schedulefree:AdamWScheduleFree', lr: 0.01, eps: 0.001}"
    job = ["job.yaml", optimizer, "shard=tensors", "output=run"]
    run_each(3, tmp_path, train(*job, stop_at=5), train(*job))
    plain = recipe_job.Plain(8, optimizer=lambda each: AdamWScheduleFree(each, 0.01, eps=0.001))
    assert_weights(tmp_path / "run", plain.models[8])


READ_STORE = """
import json, sys
from mlflow import MlflowClient
client = MlflowClient(sys.argv[1])
[run] = client.search_runs([client.get_experiment_by_name("shapes").experiment_id])
history = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
metrics = {key: sorted([each.step, each.value] for each in found) for key, found in history.items()}
print(json.dumps([run.info.status, run.data.params, run.data.tags, metrics]))
"""
UNRELIABLE = """
import os, signal
from unittest import mock

class Trouble:
    '''Fails to log step 4, and kills the job once step 8 is logged but not saved.'''
    def on_step(self, run):
        if os.path.exists("trouble") and run.step == 4:
            self.outage = mock.patch("mlflow.MlflowClient.log_batch", side_effect=OSError("down"))
            self.outage.start()
        elif os.path.exists("trouble") and run.step == 5:
            self.outage.stop()
    def on_evaluation(self, run, metrics):
        if os.path.exists("trouble") and run.step == 8 and run.comm.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.integration
def test_mlflow_gets_each_row_once_through_a_stop_an_outage_and_a_kill(tmp_path):
    uri = f"sqlite:///{tmp_path}/store.db"
    logger = f"{{name: mlflow, tracking_uri: '{uri}', experiment: shapes, tags: {{try: 2}}}}"
    extra = f"callbacks: [{logger}, 'trouble.py:Trouble']\nmetrics: {{top@1: accuracy}}\n"
    (tmp_path / "job.yaml").write_text(user_job.CONFIG + extra + "eval_every_steps: 2\n")
    (tmp_path / "trouble.py").write_text(UNRELIABLE)
    job = ["-m", "dpar.train", "job.yaml", "output=run", "epochs=3", QUIET]
    options = {"cwd": tmp_path, "env": OFFLINE}

    def stored():
        return json.loads(launch.run(None, "-c", READ_STORE, uri, **options).succeeded().stdout)

    launch.run(None, *job, "--check", **options).succeeded()
    assert not (tmp_path / "store.db").exists()
    run_each(2, tmp_path, train(*job[2:], stop_at=3))
    assert stored()[0] == "KILLED"
    (tmp_path / "trouble").touch()
    killed = launch.run(2, *job, **options)
    assert killed.code and "MLflow was not updated (down)" in killed.stderr
    (tmp_path / "trouble").unlink()
    launch.run(2, *job, **options).succeeded()

    status, params, tags, metrics = stored()
    assert (status, params["optimizer.lr"], tags["try"]) == ("FINISHED", "0.05", "2")
    for key, name in (("val_loss", "val_loss"), ("train_top_1", "train_top@1")):
        assert metrics[key] == [[row["step"], row[name]] for row in rows(tmp_path / "run")]
    assert len(metrics["val_loss"]) == 6

    refused = launch.run(
        None,
        *job,
        "output=other",
        "callbacks.0.tracking_uri=nothing://me:FAKE1@localhost",
        **options,
    )
    assert (refused.code, refused.stderr.count("cannot start an MLflow run")) == (1, 1)
    assert "FAKE" not in refused.stderr


GUARDED = """
import torch

def model(token):
    if token != "FAKE1":
        raise PermissionError(f"{token} has expired")
    return torch.nn.Linear(2, 2)

def data(url):
    return torch.utils.data.TensorDataset(torch.eye(2), torch.arange(2))
"""


@pytest.mark.integration
def test_secrets_reach_no_store_and_no_traceback_and_predict_asks_for_them(tmp_path):
    (tmp_path / "guarded.py").write_text(GUARDED)
    np.save(tmp_path / "new.npy", np.eye(2))
    url, store = "db://me:FAKE2@localhost/a", f"sqlite:///{tmp_path}/store.db"
    (tmp_path / "job.yaml").write_text(
        f"model: {{name: 'guarded.py:model', token: FAKE1}}\n"
        f"data: {{name: 'guarded.py:data', url: '{url}'}}\n"
        f"callbacks: [{{name: mlflow, tracking_uri: '{store}', tags: {{source: '{url}'}}}}]\n"
        "batch_size: 2\nepochs: 1\noptimizer: SGD\noutput: run\n"
    )
    run_each(None, tmp_path, train("job.yaml"))
    files = [each for each in tmp_path.rglob("*") if each.is_file() and "guarded" not in each.name]
    assert [each.name for each in files if b"FAKE" in each.read_bytes()] == ["job.yaml"]
    assert b"localhost/a" in (tmp_path / "store.db").read_bytes()

    def predict(ranks=None, **variables):
        command = "-m", "dpar.predict", "run", "new.npy"
        return launch.run(ranks, *command, cwd=tmp_path, env=OFFLINE | variables)

    unset, expired = predict(), predict(2, DPAR_MODEL_TOKEN="FAKE0")
    assert unset.code == 2 and "set the environment variable DPAR_MODEL_TOKEN" in unset.stderr
    assert expired.code == 1 and "PermissionError: *** has expired" in expired.stderr
    assert "guarded.py" in expired.stderr and "FAKE" not in expired.stderr
    predict(DPAR_MODEL_TOKEN="FAKE1").succeeded()
