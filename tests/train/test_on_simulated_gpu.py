"""The train command with NCCL on the simulated GPU. This file is `make gpu-sim`.

A race fails the launch. `python -m tests.simulated_gpu.delete_waits` shows that these runs, with
a few cases of tests/nn, need every stream wait in dpar.
"""

import json

import pytest
import torch

from tests import simulated_gpu
from tests.support import launch
from tests.train import user_job
from tests.train.runs import assert_weights, rows, weights

pytestmark = [pytest.mark.lockstep, pytest.mark.simulated]

BRANCHES = f"model={{name: '{user_job.__file__}:Branches'}}"
# Overrides, and how far a weight may be from the CPU run's: a few roundings of the format.
VARIANTS = {
    "fp32": ([], 1e-6),
    "mixed16": (["precision=mixed16"], 1e-3),
    "shard": (["shard=true"], 1e-6),
    "wire_dtype": (["wire_dtype=fp16"], 2e-4),
    "two streams": ([BRANCHES], 1e-6),
}
RANDOM = ["model.dropout=0.3", "precision=mixed16", "shard=true", "optimizer={name: AdamW}"]
# A fused AdamW counts its steps on the GPU, and a plain one on the host.
ADAMW = {"name": "AdamW", "lr": 0.01, "eps": 0.001}
THERE_AND_BACK = [f"optimizer={json.dumps(ADAMW)}", "dtype=float64", "epochs=1"]
DRIFT_CHECKS = {1, 2, 4, 8, 16, 32, 64, 128, 200}
GPU, CPU = ["device=cuda", "backend=nccl"], ["device=cpu"]


def counts(folder):
    return [json.loads(line) for line in (folder / "rank-0.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module", params=[(2, "prompt"), (2, "hostile"), (3, "hostile")], ids=str)
def runs(request, tmp_path_factory):
    """The folder with the output of every run, from one launch."""
    (ranks, mode), folder = request.param, tmp_path_factory.mktemp("runs")
    config = folder / "job.yaml"
    config.write_text(user_job.CONFIG)

    def command(name, *overrides, stop_at_call=None):
        return {
            "arguments": [str(config), "dtype=float32", f"output={folder / name}", *overrides],
            "variables": {"SIGNAL_AT_CALL": f"{ranks - 1}:{stop_at_call}"},
            "code": 75 if stop_at_call else 0,
        }

    plan = [
        *(command(f"gpu {name}", *GPU, *each[0]) for name, each in VARIANTS.items()),
        *(command(f"cpu {name}", *CPU, *each[0]) for name, each in VARIANTS.items()),
        command("unbroken", *GPU, *RANDOM),
        command("resumed", *GPU, *RANDOM, stop_at_call=3),
        command("resumed", *GPU, *RANDOM),
        command("moved to the cpu", *GPU, stop_at_call=3),
        command("moved to the cpu", *CPU),
        command("moved to the gpu", *CPU, stop_at_call=3),
        command("moved to the gpu", *GPU),
        command("there and back", *CPU, *THERE_AND_BACK, stop_at_call=1),
        command("there and back", *GPU, *THERE_AND_BACK, stop_at_call=1),
        command("there and back", *CPU, *THERE_AND_BACK),
    ]
    (folder / "plan.json").write_text(json.dumps(plan))
    variables = simulated_gpu.environment(hostile=mode == "hostile", counts=folder / "counts")
    result = launch.run(ranks, "-m", "tests.train.commands", folder / "plan.json", env=variables)
    assert result.succeeded().stdout.count("nccl back end") == sum(
        GPU[0] in each["arguments"] for each in plan
    )
    return folder


@pytest.mark.parametrize("name", VARIANTS)
def test_the_weights_are_a_cpu_runs(runs, name):
    assert_weights(runs / f"gpu {name}", weights(runs / f"cpu {name}"), VARIANTS[name][1])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("gpu fp32", user_job.Net),
        ("gpu two streams", user_job.Branches),
        ("moved to the cpu", user_job.Net),
        ("moved to the gpu", user_job.Net),
    ],
)
def test_the_weights_are_plain_pytorchs(runs, name, kind):
    assert_weights(runs / name, user_job.plain_run(kind=kind)[0].float(), 1e-6)


def test_a_fused_optimizers_checkpoint_suits_any_device(runs):
    output = runs / "there and back"
    assert_weights(output, user_job.plain_run(epochs=1, optimizer=ADAMW)[0])
    (saved_on_gpu,) = output.glob("checkpoints/*-step-2/state.json")
    assert '["fused", null]' in saved_on_gpu.read_text()


@pytest.mark.parametrize("name", ["mixed16", "wire_dtype"])
def test_16_bits_are_really_used(runs, name):
    rounded, exact = (weights(runs / f"gpu {each}")["head.weight"] for each in (name, "fp32"))
    assert not torch.allclose(rounded, exact, rtol=0, atol=1e-6)


def test_a_stop_and_a_resume_change_no_bit(runs):
    assert_weights(runs / "resumed", weights(runs / "unbroken"), tolerance=0)
    assert rows(runs / "resumed") == rows(runs / "unbroken")


def test_buckets_start_before_backward_ends(runs):
    second_step = counts(runs / "counts")[1]
    assert second_step["buckets"] > second_step["early_buckets"] > 0


def test_the_digits_reach_their_usual_accuracy(tmp_path):
    command = ["-m", "dpar.train", "configs/digits.yaml", "device=cuda", f"output={tmp_path}/run"]
    command.append("checkpoint.every_steps=500")  # An automatic save would add waits to any step.
    variables = simulated_gpu.environment(counts=tmp_path)
    result = launch.run(2, *command, env=variables).succeeded()

    assert "nccl back end" in result.stdout
    assert rows(tmp_path / "run")[-1]["val_accuracy"] > 0.98
    steps = counts(tmp_path)
    assert len(steps) == rows(tmp_path / "run")[-1]["step"]
    # Two ranks send each gradient once. Batch norm and the metrics add a little.
    gradient_bytes = sum(each.nbytes for each in weights(tmp_path / "run").values())
    assert 0.99 * gradient_bytes < steps[10]["bytes_sent"] < 1.05 * gradient_bytes
    # A step's count includes what followed the step before: a report, or an epoch's end.
    epoch_ends = {row["step"] for row in rows(tmp_path / "run")}
    waits = {done: step["host_synchronisations"] for done, step in enumerate(steps)}
    for done in waits.keys() - epoch_ends - {0, *DRIFT_CHECKS}:
        assert waits[done] == (done % 20 == 0), f"after step {done}"
    assert steps[10] == steps[-10], "a step's cost changes as the run goes on"
