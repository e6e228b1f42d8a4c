"""The examples, unchanged, on two ranks and in one process. Most run in float64."""

import difflib
import json
import re
import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support import launch
from tests.support.tiny_gpt2 import PARAGRAPHS, WORDS, tiny_gpt2, write_model_and_text

EXAMPLES = launch.ROOT / "examples"
CPU = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}

RUN_SCRIPT = """
import runpy, sys
import numpy as np
examples, prefix = sys.argv[1:]

def script(name, *arguments):
    sys.argv[1:] = arguments
    return runpy.run_path(f"{examples}/{name}.py", run_name="__main__")

def keep(name, names, *models):
    if "comm" not in names or names["comm"].rank == 0:
        states = [each for model in models for each in names[model].state_dict().values()]
        np.savez(f"{prefix}-{name}.npz", *states)

names = script("numpy_mlp")
assert "torch" not in sys.modules
rank = names["comm"].rank
if rank == 0:
    np.savez(f"{prefix}-numpy_mlp.npz", *names["weights"])

import torch
torch.set_default_dtype(torch.float64)
keep("gan", script("gan"), "generator", "critic")
keep("contrastive", script("contrastive"), "model")
"""
ON_TWO_RANKS = """
import signal
from torch.optim.optimizer import register_optimizer_step_post_hook

keep("digits", script("digits_dpar"), "model")
keep("resumable", script("resumable", "whole", "--epochs=3"), "model")

sys.argv[1:] = [f"{examples}/finetune/config.yaml", "data.path=text.txt", "output=tuned"]
sys.argv += ["model.name_or_path=tiny", "data.name_or_path=tiny", "optimizer.lr=0.02"]
sys.argv += ["report={curves: false, tensorboard: false}"]
try:
    runpy.run_module("dpar.train", run_name="__main__")
except SystemExit as stop:
    assert stop.code == 0

steps = []
def signal_one_rank(*_):
    steps.append(None)
    if len(steps) == 27 and rank == 1:
        signal.raise_signal(signal.SIGUSR1)
register_optimizer_step_post_hook(signal_one_rank)
script("resumable", "interrupted", "--epochs=3")
"""
ALONE = """
keep("digits", script("digits_plain"), "model")
keep("resumable", script("resumable", "interrupted", "--epochs=3"), "model")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    write_model_and_text(folder)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    two = launch.run(2, "-c", RUN_SCRIPT + ON_TWO_RANKS, EXAMPLES, "two", cwd=folder, env=CPU)
    assert two.code == 75, two.stdout + two.stderr
    alone = {**CPU, "OMP_NUM_THREADS": "1"}
    one = launch.run(None, "-c", RUN_SCRIPT + ALONE, EXAMPLES, "one", cwd=folder, env=alone)
    return one.succeeded().stdout, two.stdout


def figures(pattern, text):
    return [float(figure) for figure in re.search(pattern, text).groups()]


@pytest.mark.parametrize("name", ["digits", "numpy_mlp", "gan", "contrastive", "resumable"])
def test_two_ranks_end_with_the_weights_of_one_process(folder, results, name):
    one, two = (np.load(folder / f"{prefix}-{name}.npz") for prefix in ("one", "two"))
    assert len(one) == len(two) >= 4
    for key in one:
        np.testing.assert_allclose(two[key], one[key], rtol=0, atol=1e-9)


def test_the_twins_learn_and_print_the_same(results):
    one, two = (figures(r"last loss (\S+), test accuracy (\S+)", text) for text in results)
    assert one == two
    assert one[1] > 0.85


def test_the_twins_are_a_few_lines_apart():
    plain, twin = (
        [line.strip() for line in (EXAMPLES / name).read_text().splitlines()[1:] if line]
        for name in ("digits_plain.py", "digits_dpar.py")
    )
    assert sum(line.startswith("+") for line in difflib.ndiff(plain, twin)) <= 8
    assert "dpar" not in "".join(plain)


def test_the_numpy_model_learns(results):
    error, variance = figures(r"squared error (\S+), of a variance of (\S+)", results[1])
    assert error < variance / 10


def test_the_gan_finds_the_real_points(results):
    centre = figures(r"centre on \[\s*(\S+)\s+(\S+?)\s*\]", results[1])
    assert centre == pytest.approx([2, -1], abs=0.5)  # The spread of the real points.


def test_the_contrastive_model_pairs_new_samples_and_learns_its_temperature(results):
    one, two = (figures(r"(\d+) of 200 .* temperature (\S+)", text) for text in results)
    assert one == two
    assert one[0] > 100  # Chance would find 1.
    assert one[1] < 0.2  # From 0.37.


def test_a_signal_to_one_rank_stops_the_job_and_one_process_resumes_it(results):
    assert "stopped at step 27, from step 0" in results[1]
    assert "finished at step 60, from step 27" in results[0]


def test_the_fine_tune_weighs_every_token_alike(folder, results):
    model = tiny_gpt2().eval()
    held_out = [torch.tensor([[WORDS.index(word) for word in each]]) for each in PARAGRAPHS[-5:]]
    counts = [tokens.numel() - 1 for tokens in held_out]

    def losses():
        return [model(tokens, labels=tokens).loss.item() for tokens in held_out]

    before = np.average(losses(), weights=counts)
    model.load_state_dict(load_file(folder / "tuned/model.safetensors"))
    reported = json.loads((folder / "tuned/metrics.jsonl").read_text().splitlines()[-1])["val_loss"]
    assert reported == pytest.approx(np.average(losses(), weights=counts), rel=1e-5)
    assert reported != pytest.approx(np.mean(losses()), rel=1e-4)
    assert reported < before / 2


@pytest.mark.parametrize(("content", "message"), [(b"\xff\xfe", "UTF-8"), (b"one two", "10 or")])
def test_the_fine_tune_refuses_unusable_text(folder, tmp_path, content, message):
    data = runpy.run_path(str(EXAMPLES / "finetune/language_model.py"))["data"]
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        data(tmp_path / "text", str(folder / "tiny"), 8)


@pytest.mark.gpu
def test_the_numpy_model_learns_on_cupy():
    output = launch.run(None, EXAMPLES / "numpy_mlp.py").succeeded().stdout
    error, variance = figures(r"squared error (\S+), of a variance of (\S+)", output)
    assert error < variance / 10
