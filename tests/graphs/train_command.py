"""The train command with `cuda_graph`."""

import json
import os
import signal
from contextlib import contextmanager
from unittest import mock

import pytest

from dpar import InputError
from dpar.graphs.graph import Graph
from dpar.train import cuda_graph
from dpar.train.loop import train
from dpar.util import stop_signals
from tests.support import oracle
from tests.train import user_job
from tests.train.folders import JOB, folder, two_gpus, two_ranks
from tests.train.runs import assert_weights, rows, weights

topic = oracle.Topic()
ADAMW = {"name": "AdamW", "lr": 0.01, "eps": 0.001}
FLOAT32 = ["dtype=float32", f"model={{name: '{__file__}:Net'}}"]


class Net(user_job.Net):
    """The user's own counts its calls, which a replay would not."""

    calls = property(lambda self: 0, lambda self, count: None)


@contextmanager
def replaying(comm, least=3):
    with (
        mock.patch.object(Graph, "replay", autospec=True, side_effect=Graph.replay) as replay,
        oracle.warnings_of(),
    ):
        yield
    assert replay.call_count >= least


@topic.case(**two_gpus, each=["AdamW", "SGD", "RMSprop"])
def it_equals_plain_pytorch_and_skips_a_bad_step(comm, name):
    settings = {"momentum": 0.9} if name == "SGD" else {"eps": 1e-3}
    optimizer = {"name": name, "lr": 0.01, **settings}
    overrides = [f"optimizer={json.dumps(optimizer)}", "data.poisoned=[0]", "loader.shuffle=false"]
    with folder(comm) as run, replaying(comm):
        run.train(*FLOAT32, "epochs=6", "cuda_graph=true", "clip_grad_norm=0.1", *overrides)
        batches = user_job.batches_in_order(poisoned=[0])
        model, expected = user_job.plain_run(6, batches=batches, optimizer=optimizer, clip=0.1)
        assert "nccl back end; CUDA graphs" in run.printed
        assert [row["skipped_steps"] for row in rows(run.output)] == [1] * 6
        assert_weights(run.output, model.float(), 1e-5)
        found = [row["train_loss"] for row in rows(run.output)]
        assert found == pytest.approx([row[0] for row in expected], abs=1e-5)


SCHEDULE = "schedule={name: step, every_steps: 5, factor: 0.7}"
OPTIONS = {
    "mixed16, sharded": (["precision=mixed16", "shard=true", "model.dropout=0.3"], 1e-3),
    "micro-batches and an average": (["micro_batches=2", SCHEDULE, "ema.decay=0.5"], 1e-5),
}


@topic.case(**two_gpus, each=OPTIONS)
def a_run_resumes_with_or_without_graphs(comm, name):
    overrides, tolerance = OPTIONS[name]
    overrides = [*FLOAT32, *overrides, "epochs=9", f"optimizer={json.dumps(ADAMW)}"]
    with folder(comm) as eager, folder(comm) as run:
        eager.train(*overrides, "cuda_graph=false")
        assert "; no CUDA graphs" in eager.printed
        run.train(*overrides, "cuda_graph=false", "epochs=1")
        with replaying(comm):
            run.train(*overrides, "cuda_graph=true", "epochs=8")
        run.train(*overrides, "cuda_graph=false")
        assert_weights(run.output, weights(eager.output), tolerance)


@topic.case(**two_gpus, each=["mlp", "cnn", "resnet"])
def auto_takes_only_dpars_own_code_once_a_gpu_has_passed(comm, model):
    ours = ["dtype=float32", "epochs=5", f"model={{name: {model}, outputs: 3}}"]
    with folder(comm) as eager, folder(comm) as run, folder(comm) as users:
        with mock.patch.object(cuda_graph, "HAS_PASSED_ON_A_GPU", False):
            eager.train(*ours)
        with mock.patch.object(cuda_graph, "HAS_PASSED_ON_A_GPU", True), replaying(comm):
            run.train(*ours)
            users.train(*ours, "epochs=1", f"loss={JOB}:uneven_tokens")
        assert "; no CUDA" in eager.printed and "; no CUDA" in users.printed
        assert_weights(run.output, weights(eager.output), 1e-3)


@topic.case(**two_gpus)
def a_stop_signal_between_replays_loses_nothing(comm):
    overrides, replay = [*FLOAT32, "epochs=5", "cuda_graph=true"], Graph.replay

    def replay_and_signal(*arguments):
        os.kill(os.getpid(), signal.SIGUSR1)
        return replay(*arguments)

    with folder(comm) as run:
        stop_signals.catch_stop_signals()
        with mock.patch.object(Graph, "replay", replay_and_signal):
            assert run.call(train, *overrides) == 75
        stop_signals._received.clear()
        run.train(*overrides)
        assert_weights(run.output, user_job.plain_run(5)[0].float(), 1e-5)


@topic.case(**two_gpus)
def automatic_saves_between_replays_change_nothing_and_resume(comm):
    overrides = [*FLOAT32, "epochs=5", "cuda_graph=true"]
    with folder(comm) as unbroken, folder(comm) as run:
        with replaying(comm):
            unbroken.train(*overrides)
        run.fail_after_automatic_saves(15, *overrides)
        run.train(*overrides)
        assert "Resuming after step 15" in run.printed
        assert_weights(run.output, weights(unbroken.output), 1e-5)


@topic.case(**two_gpus)
def what_no_graph_can_hold_is_refused(comm):
    with folder(comm) as run, pytest.raises(InputError, match=r"cuda_graph: .*double_buffering"):
        run.train("cuda_graph=true", "double_buffering=true")


@topic.case(**two_ranks, gpu=False)
def a_cpu_ignores_it(comm):
    with folder(comm) as run:
        run.train("cuda_graph=true")
        assert "CUDA" not in run.printed
        assert_weights(run.output, user_job.plain_run()[0])
