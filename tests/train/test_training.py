"""The trainer's loop, called inside one launch. test_command.py runs the command itself."""

import json
import shutil
import socket
import urllib.request
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from dpar import InputError, JobError
from dpar.train.check import check
from dpar.train.report.console import Console
from dpar.train.verification import verify
from tests.support.suite import Suite
from tests.train import (
    data_cases,
    exactness_cases,
    identity_cases,
    keeping_cases,
    logical_cases,
    recipe_cases,
    recovery_cases,
    shard_cases,
    step_cases,
    user_job,
)
from tests.train.folders import JOB, Folder, folder, three_ranks, two_ranks
from tests.train.runs import assert_weights, rows, weights

suite = Suite(__file__)
suite.cases |= recovery_cases.suite.cases
suite.cases |= step_cases.suite.cases | shard_cases.suite.cases | recipe_cases.suite.cases
suite.cases |= keeping_cases.suite.cases
suite.cases |= logical_cases.suite.cases | exactness_cases.suite.cases | data_cases.suite.cases
suite.cases |= identity_cases.suite.cases

VARIANTS = {
    "default": ([], {}),
    "shard": (["shard=true"], {}),
    "batch norm without running statistics": (["model.norm=untracked"], {"norm": "untracked"}),
    "clip": (["clip_grad_norm=0.1"], {"clip": 0.1}),
    "tokens in micro-batches": (
        [
            "micro_batches=3",
            "model.norm=none",
            f"loss={JOB}:uneven_tokens",
            "metrics={accuracy: accuracy}",
        ],
        {"norm": "none", "loss": user_job.uneven_tokens},
    ),
}


@suite.case(each=VARIANTS)
def it_equals_plain_pytorch(comm, variant):
    overrides, options = VARIANTS[variant]
    with folder(comm) as run:
        run.train(*overrides)
        model, expected = user_job.plain_run(**options)
        assert_weights(run.output, model)
        found = [[r["train_loss"], r["val_loss"], r["val_accuracy"]] for r in rows(run.output)]
        assert found == [pytest.approx(row, abs=1e-9) for row in expected]


RANDOM = ["model.dropout=0.3", "data.noise=0.1", "schedule=cosine", "optimizer={name: AdamW}"]
RESUMES = {
    "scaler": [*RANDOM, "dtype=float32", "precision=mixed16"],
    "streams": [*RANDOM, f"data={{name: '{JOB}:shuffled_streams'}}", "schedule=null", "epochs=3"],
    "shard": [*RANDOM, "shard=true"],
    "stale": [*RANDOM, "double_buffering=true", "wire_dtype=bf16"],
}


@suite.case(each=RESUMES, only=["shm", "two hosts"], ranks=[1, 2, 3])
def resuming_is_bit_identical(comm, variant):
    with folder(comm) as unbroken, folder(comm) as broken:
        unbroken.train(*RESUMES[variant])
        for call in (2, 2, 1):  # Mid-epoch, at the epoch's last step, and in what follows it.
            broken.stop_at_call(call, *RESUMES[variant])
        broken.train(*RESUMES[variant])
        assert_weights(broken.output, weights(unbroken.output), tolerance=0)
        assert rows(broken.output) == rows(unbroken.output)


@suite.case(**three_ranks, each=["fewer", "more"])
def resuming_on_other_ranks_goes_on_with_the_same_samples(comm, direction):
    pair = comm.split(comm.rank // 2)
    first, second = (comm, pair) if direction == "fewer" else (pair, comm)
    with folder(comm) as run:
        if first.size > 1:
            Folder(first, run.path).stop_at_call(2, "shard=true")
        comm.barrier()
        if second.size > 1:
            run.train(f"shard={direction == 'more'}", comm=second)
            assert "Resuming after step 2" in run.printed
        comm.barrier()
        assert_weights(run.output, user_job.plain_run()[0])
        assert [row["step"] for row in rows(run.output)] == [4, 8]


@suite.case(**two_ranks)
def a_changed_config_is_refused_or_harmless(comm):
    with folder(comm) as run:
        run.train()
        before = weights(run.output)
        with pytest.raises(InputError, match=r"(?s)batch_size: 8 -> 4.*optimizer.lr: 0.05 -> 0.1"):
            run.train("optimizer.lr=0.1", "batch_size=4")
        with pytest.raises(InputError, match="epochs: 1, but the run is past that"):
            run.train("epochs=1")
        run.train()
        assert_weights(run.output, before, tolerance=0)
        run.train("epochs=3", "checkpoint.keep=1")
        assert_weights(run.output, user_job.plain_run(epochs=3)[0])
        assert [row["epoch"] for row in rows(run.output)] == [1, 2, 3]

        comm.barrier()
        if comm.rank == 0:
            (run.output / "checkpoints").rename(run.path / "elsewhere")
        with pytest.raises(InputError, match="results of an earlier run"):
            run.train()


@suite.case(**two_ranks)
def drift_stops_the_job_and_names_the_parameter(comm):
    with (
        folder(comm) as run,
        pytest.raises(JobError, match=r"(?s)drifted.*head.bias.*after step 1"),
    ):
        run.train("model.drift=1")
    with folder(comm) as run:
        with pytest.raises(JobError, match=r"(?s)drifted.*head.bias.*after step 3"):
            run.train("model.drift=3", "checkpoint.every_steps=3")
        assert not list(run.output.glob("checkpoints/*-step-*"))


@suite.case(**two_ranks)
def early_stopping_keeps_the_best_weights(comm):
    options = ["early_stopping.patience_epochs=2", "best={metric: train_loss, mode: max}"]
    with folder(comm) as run:
        run.train("epochs=9", "checkpoint.keep=1", *options)
        assert len(rows(run.output)) == 3
        assert_weights(run.output, user_job.plain_run(epochs=1)[0])
    with folder(comm) as run, pytest.raises(InputError, match=r"no val_f1\. Choose from"):
        run.train("best.metric=val_f1")


@suite.case(**two_ranks)
def it_starts_from_given_weights(comm):
    with folder(comm) as run:
        start = {key: value + 1 for key, value in user_job.Net(norm="none").state_dict().items()}
        if comm.rank == 0:
            save_file(start, run.path / "start.safetensors")
        comm.barrier()
        given = f"init_weights={run.path / 'start.safetensors'}"
        run.train(given, "model.norm=none", "optimizer.lr=0", "dtype=null")
        assert_weights(run.output, start, tolerance=0)


@suite.case(**two_ranks, each=["bf16", "mixed16"])
def low_precision_keeps_float32_weights_near_the_exact_ones(comm, precision):
    with folder(comm) as run:
        run.train("dtype=null", f"precision={precision}", "epochs=12", "model.dropout=0")
        assert weights(run.output)["norm.running_var"].dtype == torch.float32
        exact = user_job.plain_run(epochs=12)[1]
        assert rows(run.output)[0]["train_loss"] != pytest.approx(exact[0][0], abs=1e-6)
        assert rows(run.output)[-1]["train_loss"] < 1.5 * exact[-1][0] < exact[0][0]


@suite.case(**three_ranks)
def streams_of_unequal_length_end_together(comm):
    streams = f"data={{name: '{JOB}:uneven_streams'}}"
    x, y = user_job.tensors(18, 0)
    batches = [(x[2:6], y[2:6]), (x[10:12], y[10:12])]
    with folder(comm) as run:
        run.stop_at_call(3, streams)
        run.train(streams)
        assert_weights(run.output, user_job.plain_run(batches=batches)[0])


SAMPLE_STREAMS = {
    "found by itself": [],
    "a generator": ["data.one_shot=true"],
    "in short epochs": ["loader.batches_per_epoch=1", "epochs=8", "loader.stream=samples"],
}


@suite.case(**three_ranks, each=SAMPLE_STREAMS)
def a_stream_of_samples_is_exact_across_a_resize(comm, kind):
    options = [f"data={{name: '{JOB}:sample_streams'}}", *SAMPLE_STREAMS[kind]]
    pair = comm.split(comm.rank // 2)
    with folder(comm) as run:
        if pair.size > 1:
            Folder(pair, run.path).stop_at_call(2, *options)
        comm.barrier()
        run.train(*options, "shard=true")
        assert_weights(run.output, user_job.plain_run(batches=user_job.batches_in_order())[0])


@suite.case(ranks=[1], only=["shm"], gpu=False)
def a_stream_that_may_be_of_either_kind_needs_the_key(comm):
    pipe = iter(user_job.batches_in_order())
    with (
        folder(comm) as run,
        mock.patch("dpar.train.components.build_data", return_value=(pipe, None)) as build,
    ):
        with pytest.raises(InputError, match="cannot tell what each item"):
            run.train("epochs=1")
        build.return_value = iter(user_job.batches_in_order()), None
        run.train("epochs=1", "loader.stream=batches")
        assert_weights(run.output, user_job.plain_run(1, batches=user_job.batches_in_order())[0])


@suite.case(**two_ranks, gpu=False)
def streams_that_cannot_be_trained_on_are_named(comm):
    own_loss = [f"data={{name: '{JOB}:sample_streams'}}", f"loss={JOB}:not_a_sum"]
    per_rank = f"data={{name: '{JOB}:uneven_streams'}}"
    for overrides, text in [
        ([f"data={{name: '{JOB}:Spent'}}"], "no batch in epoch 2"),
        ([per_rank, "loader.stream=samples"], "cannot take `rank`"),
        ([per_rank, "loader.batches_per_epoch=2"], "must end its epochs itself"),
        ([*own_loss, "loader.stream=batches"], "set `loader.stream: samples`"),
    ]:
        with folder(comm) as run, pytest.raises(InputError, match=text):
            run.train(*overrides)


@suite.case(**two_ranks, gpu=False)
def the_run_can_be_seen(comm):
    from tensorboardX.proto.event_pb2 import Event

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = comm.broadcast_object(probe.getsockname()[1])
    during = {}

    def look(console, row):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        during["metrics"] = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
        during["status"] = json.loads((run.output / "status.json").read_text())

    with folder(comm) as run, mock.patch.object(Console, "row", look):
        run.train(
            "report={profile_steps: 2, curves: true, tensorboard: true}",
            f"report.prometheus_port={port}",
            "data.slow_rank=1",
        )
        assert "2 ranks on" in run.printed and f"{comm.backend} back end" in run.printed
        assert "rank 1 on" in run.printed and "difference is in data" in run.printed
        if comm.rank == 0:
            assert 'dpar_epoch_metric{name="val_loss"}' in during["metrics"]
            assert during["status"]["state"] in ("training", "evaluating")
            assert json.loads((run.output / "status.json").read_text())["state"] == "finished"
            assert len(Image.open(run.output / "curves.png").getcolors(1 << 20)) > 10
            trace = (run.output / "trace.json").read_text()
            assert "dpar: gradient exchange" in trace and "dpar: batch norm 'norm'" in trace

            (path,) = (run.output / "tensorboard").iterdir()
            records, losses = path.read_bytes(), []
            while records:
                end = 12 + int.from_bytes(records[:8], "little")
                event, records = Event.FromString(records[12:end]), records[end + 4 :]
                losses += [v.simple_value for v in event.summary.value if v.tag == "epoch/val_loss"]
            assert losses == pytest.approx([row["val_loss"] for row in rows(run.output)])


@suite.case(**two_ranks)
def dict_samples_subsets_and_lazy_layers_train(comm):
    with folder(comm) as run:
        run.train(f"data={{name: '{JOB}:keyed_subset'}}")
        assert_weights(run.output, user_job.plain_run()[0])
    with folder(comm) as run:
        run.train(f"model={{name: '{JOB}:flat_norm'}}")
        assert weights(run.output)["1.weight"].shape == (3, 16)


REFUSED = {
    "a whole DataLoader": ([f"data={{name: '{JOB}:whole_loader', shuffle: true}}"], "same samples"),
    "the same stream": ([f"data={JOB}:whole_list", "loader.stream=batches"], "same samples"),
    "a batch of one": ([f"model={{name: '{JOB}:flat_norm'}}", "batch_size=5"], "loader.drop_last"),
    "float16 weights to unscale": (
        [f"model={{name: '{JOB}:half_precision'}}", "dtype=null", "precision=mixed16"],
        "cannot train float16 weights",
    ),
    "a schedule with a lambda": ([f"schedule={JOB}:unsavable"], "cannot save scheduler/shape"),
}


@suite.case(**two_ranks, each=REFUSED)
def check_finds_what_would_fail_later(comm, kind):
    overrides, text = REFUSED[kind]
    with folder(comm) as run, pytest.raises(InputError, match=text):
        run.call(check, *overrides)


@suite.case(**two_ranks)
def nothing_of_the_users_is_overwritten_or_ignored(comm):
    with folder(comm) as run:
        if comm.rank == 0:
            (run.path / "data.json").write_text("mine")
            for name, flip in (("a", 0), ("b", 1)):
                (run.path / name).mkdir()
                table = "".join(f"{n},{(n + flip) % 2}\n" for n in range(20))
                (run.path / name / "t.csv").write_text(f"x,label\n{table}")
        with pytest.raises(InputError, match=r"would overwrite .*data\.json"):
            run.train(f"output={run.path}")

        job = ["model={name: mlp}", "schedule={name: OneCycleLR, max_lr: 0.1}"]
        table = [*job, f"data={{name: csv, path: {run.path}/a/t.csv}}"]
        run.train(*table)
        with pytest.raises(InputError, match=r"checks\.data: false"):
            run.train(*table, f"data.path={run.path}/b/t.csv")
        with pytest.raises(InputError, match="init_weights: None"):
            run.train(*table, f"init_weights={run.output}/model.safetensors")
        with pytest.raises(InputError, match="OneCycleLR ends after"):
            run.train(*table, "epochs=3")
        run.train(*table)
        assert "nothing was trained" in run.printed


@suite.case(**two_ranks)
def a_run_stored_by_version_1_resumes(comm):
    with folder(comm) as run:
        if comm.rank == 0:
            shutil.copytree(
                Path(JOB).with_name("stopped_run_version_1"), run.output / "checkpoints"
            )
        run.train()
        assert "Resuming after step 6" in run.printed
        assert_weights(run.output, user_job.plain_run()[0], tolerance=1e-6)  # Made on other CPUs.
        assert [row["step"] for row in rows(run.output)] == [4, 8]


@suite.case(**two_ranks)
def verify_in_float32_still_tells(comm):
    with folder(comm) as run:
        for overrides, code in (([], 0), (["model.norm=centre"], 1)):
            options = ["dtype=float32", "optimizer={name: SGD, lr: 1e-3}", *overrides]
            assert run.call(lambda config, comm: verify(config, comm, 3, True), *options) == code


@suite.case(**two_ranks)
def check_writes_nothing(comm):
    with folder(comm) as run:
        assert run.call(check) == 0
        assert "sound" in run.printed and not run.output.exists()


PLANTED = {
    "nothing": ([], "SAME"),
    "dropout": (["model.dropout=0.5"], "'dropout' (Dropout) draws random numbers"),
    "plain batch norm": (
        ["sync_batchnorm=false"],
        "'norm' (BatchNorm2d) is an unsynchronised batch",
    ),
    "own layer": (["model.norm=centre"], "'norm' (Centre) is unsynchronised"),
    "buffer": (["model.norm=running"], "the buffer 'norm.centre' is updated"),
    "data": ([f"data={{name: '{JOB}:Counted'}}"], "input data differs, from sample 5"),
    "loss": ([f"loss={JOB}:not_a_sum"], "cause: the loss is"),
    "wire": (["wire_dtype=bf16"], "cause: wire_dtype"),
}


@suite.case(**two_ranks, each=PLANTED)
def verify_names_what_was_planted(comm, planted):
    overrides, text = PLANTED[planted]
    with folder(comm) as run:
        code = run.call(lambda config, comm: verify(config, comm, 6, False), *overrides)
        assert (code, text in run.printed) == (planted != "nothing", True), run.printed
        assert "conv.weight" in run.printed and not run.output.exists()


test_case, test_case_on_gpu = suite.tests()
