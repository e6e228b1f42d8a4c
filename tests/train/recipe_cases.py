"""Steps, callbacks, averaged weights, samplers, losses and metrics. test_training.py runs these."""

import json
import math
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from dpar import InputError, MismatchError
from dpar.train.check import check
from dpar.train.job import Job
from dpar.train.objectives import Objective
from dpar.train.verification import verify
from tests.support.oracle import with_logical_ranks
from tests.support.suite import Suite
from tests.train import recipe_job, user_job
from tests.train.folders import Folder, folder, three_ranks, two_ranks
from tests.train.recipe_job import Averaging, NetAndCentres, Plain
from tests.train.runs import assert_weights, rows, weights

suite = Suite(__file__)
one_and_three = {"only": ["shm"], "ranks": [1, 3], "gpu": False}
gpus_too = {"only": ["shm"], "ranks": [1, 3]}


def own(name, **options):
    return json.dumps({"name": f"{recipe_job.__file__}:{name}", **options})


DATA = f"data={own('data')}"
STEPS = [DATA, "epochs=null", "max_steps=10", "eval_every_steps=4"]  # An epoch has four.
THIRDS = [*STEPS, "eval_every_steps=3"]
THIRDS_AT = [3, 4, 6, 8, 9, 10]
AVERAGING = [f"optimizer={own('Averaging')}", "shard=tensors"]
FROZEN = f"model={own('frozen_conv')}"
CENTRES = f"loss={own('Centres')}"
MEDIAN = f"metrics={{median: {own('MedianScore')}}}"


def assert_run(run, plain, steps, exported=None):
    assert [row["step"] for row in rows(run.output)] == steps
    found = [[row["train_loss"], row["val_loss"]] for row in rows(run.output)]
    np.testing.assert_allclose(found, plain.losses(steps), rtol=0, atol=1e-9)
    expected = plain.models[exported or steps[-1]].state_dict()
    torch.testing.assert_close(exported_by(run), dict(expected), rtol=0, atol=1e-9)


def exported_by(run):
    """The model's weights, and any of the loss."""
    file = run.output / "loss.safetensors"
    of_loss = load_file(file) if file.exists() else {}
    return weights(run.output) | {f"loss.{name}": each for name, each in of_loss.items()}


def cosine(step):
    return (1 + math.cos(math.pi * step / 10)) / 2


@suite.case(**gpus_too)
def steps_decide_the_length_the_schedule_and_the_rows(comm):
    with folder(comm) as run:
        run.train(*THIRDS, "schedule=cosine")
        assert_run(run, Plain(10, factor=cosine), THIRDS_AT)
        assert [row["epoch"] for row in rows(run.output)] == [1, 1, 2, 2, 3, 3]
        assert "epoch 3  step 10  train_loss" in run.printed


@suite.case(**three_ranks)
def a_step_gets_one_row_and_a_limit_can_be_raised(comm):
    with folder(comm) as run:
        run.train(*STEPS, "epochs=2")
        run.train(*STEPS, "epochs=2")
        assert "nothing was trained" in run.printed
        for limit in (9, 12, 13):
            run.train(*STEPS, f"max_steps={limit}")
        assert_run(run, Plain(13), [4, 8, 9, 12, 13])
        with pytest.raises(InputError, match="max_steps: 12, but the run is past that"):
            run.train(*STEPS, "max_steps=12")


@suite.case(**one_and_three)
def an_endless_stream_stops_early_and_exports_its_best_step(comm):
    best = ["early_stopping.patience_epochs=2", "best={metric: train_loss, mode: max}"]
    stream = [*THIRDS, f"data={own('endless')}", "max_steps=1000", "checkpoint.keep=1", *best]
    with folder(comm) as run:
        run.call(check, *stream, "max_steps=5")
        assert "Only the first 5 training batches" in run.printed
        run.train(*stream)
        batches = (torch.arange(72) % user_job.SAMPLES).split(8)
        assert_run(run, Plain(9, batches=batches), [3, 6, 9], exported=3)
        assert "Stopped early. The best weights, of step 3," in run.printed


def unfreeze(at, lr=None):
    def after_step(step, model, optimizer):
        if step == at:
            options = {"lr": lr} if lr else {}
            model.conv.requires_grad_(True)
            optimizer.add_param_group({"params": model.conv.parameters(), **options})

    return {"kind": recipe_job.frozen_conv, "after_step": after_step}


RECIPES = {
    "ema": (["ema.decay=0.7", "shard=true"], {"decay": 0.7}),
    "schedule-free": (AVERAGING, {"optimizer": Averaging}),
    "unfrozen by itself": (
        [FROZEN, f"callbacks=[{own('Unfreeze', step=2)}]", "schedule=cosine", "ema.decay=0.7"],
        {**unfreeze(2), "factor": cosine, "decay": 0.7},
    ),
    "unfrozen at its own rate": (
        [
            FROZEN,
            f"callbacks=[{own('Unfreeze', step=3, lr=0.2, hook='on_evaluation')}]",
            "schedule={name: CosineAnnealingLR, T_max: 10}",
            "shard=true",
        ],
        {**unfreeze(3, 0.2), "factor": cosine},
    ),
    "unfrozen in one cycle": (
        [FROZEN, f"callbacks=[{own('Unfreeze', step=2, lr=0.2)}]", f"schedule={own('one_cycle')}"],
        {**unfreeze(2, 0.2), "factor": recipe_job.one_cycle_factors(10).__getitem__},
    ),
    "unfrozen at the start": ([FROZEN, f"callbacks=[{own('AddsAGroup')}]"], {}),
    "frozen at the start": ([f"callbacks=[{own('Unfreeze', step=2, freezes=True)}]"], unfreeze(2)),
    "unfrozen and schedule-free": (
        [FROZEN, f"callbacks=[{own('Unfreeze', step=2)}]", *AVERAGING],
        {**unfreeze(2), "optimizer": Averaging},
    ),
    "contrastive": (
        [f"model={own('Pair')}", f"loss={own('contrastive')}"],
        {"kind": recipe_job.Pair, "loss": recipe_job.contrastive},
    ),
    "contrastive by rows": (
        [f"model={own('Pair')}", f"loss={own('OwnRows')}"],
        {"kind": recipe_job.Pair, "loss": recipe_job.contrastive},
    ),
    "a loss's weights, sharded, clipped and averaged": (
        [CENTRES, "shard=true", "clip_grad_norm=0.5", "ema.decay=0.7", "schedule=cosine"],
        {"kind": NetAndCentres, "clip": 0.5, "decay": 0.7, "factor": cosine},
    ),
    "a loss's weights, schedule-free and beside unfreezing": (
        [CENTRES, FROZEN, f"callbacks=[{own('Unfreeze', step=2)}]", *AVERAGING],
        {**unfreeze(2), "kind": partial(NetAndCentres, ["conv"]), "optimizer": Averaging},
    ),
    "a loss's weights, scaled, in micro-batches, by an optimizer of the model": (
        [
            *(CENTRES, "micro_batches=2", f"optimizer={own('of_the_model')}"),
            *("precision=mixed16", "dtype=null", f"model={own('in_float64', norm='none')}"),
        ],
        {"kind": partial(NetAndCentres, norm="none")},
    ),
}


@suite.case(**one_and_three, each=RECIPES)
def a_recipe_equals_plain_pytorch_across_a_stop(comm, name):
    overrides, options = RECIPES[name]
    with folder(comm) as run:
        run.stop_at_call(8, *THIRDS, *overrides)
        run.train(*THIRDS, *overrides)
        assert_run(run, Plain(10, **options), THIRDS_AT)


ON_GPUS = ["ema", "unfrozen by itself", "contrastive"]
ON_GPUS += ["a loss's weights, sharded, clipped and averaged"]


@suite.case(only=["nccl"], ranks=[3], each=ON_GPUS)
def a_recipe_equals_plain_pytorch_on_gpus(comm, name):
    overrides, options = RECIPES[name]
    with folder(comm) as run:
        run.train(*STEPS, *overrides)
        assert_run(run, Plain(10, **options), [4, 8, 10])


EVERYTHING = [
    *THIRDS,
    f"model={own('frozen_conv', dropout=0.3)}",
    f"callbacks=[{own('Unfreeze', step=2)}, {own('Recorder')}]",
    "dtype=float32",
    "loader.sampler=balanced",
    "schedule=cosine",
    MEDIAN,
    CENTRES,
]


@suite.case(**three_ranks, each=["ema", "schedule-free"])
def a_recipe_resumes_bit_for_bit_wherever_it_stops(comm, name):
    overrides = [*EVERYTHING, *RECIPES[name][0]]
    with folder(comm) as unbroken, folder(comm) as broken:
        unbroken.train(*overrides)
        # The last rank's calls: before and at an evaluated step, in evaluations, at an epoch's end.
        for call in (1, 1, 1, 2, 4, 2, 4, 1, 2):
            broken.stop_at_call(call, *overrides)
        broken.train(*overrides)
        torch.testing.assert_close(exported_by(broken), exported_by(unbroken), rtol=0, atol=0)
        assert rows(broken.output) == rows(unbroken.output)
        comm.barrier()
        assert calls(broken) == calls(unbroken)


@suite.case(**three_ranks, each=["ema", "schedule-free"])
def early_stopping_exports_the_best_steps_averaged_weights(comm, name):
    overrides, options = RECIPES[name]
    best = ["early_stopping.patience_epochs=2", "best={metric: train_loss, mode: max}"]
    late = [FROZEN, f"callbacks=[{own('Unfreeze', step=6)}]", CENTRES, "clip_grad_norm=1"]
    options = {**options, **unfreeze(6), "clip": 1, "kind": partial(NetAndCentres, ["conv"])}
    with folder(comm) as run:
        for _ in range(2):
            run.train(*STEPS, *overrides, *best, *late)
            assert_run(run, Plain(10, **options), [4, 8, 10], exported=4)


@suite.case(**three_ranks)
def a_loss_with_weights_keeps_its_bits_under_logical_ranks(comm):
    overrides = [*STEPS, CENTRES, "model.norm=none", "logical_ranks=4"]
    overrides += [f"optimizer={own('with_a_group_for_the_loss')}"]

    def optimizer(parameters):
        groups = [{"params": parameters[:-1]}, {"params": parameters[-1:], "lr": 0.2}]
        return torch.optim.SGD(groups, 0.05, momentum=0.9)

    plain = Plain(10, kind=partial(NetAndCentres, norm="none"), optimizer=optimizer)
    with with_logical_ranks(comm, 4) as ranks, folder(ranks) as run, folder(ranks) as fewer:
        run.train(*overrides)
        assert_run(run, plain, [4, 8, 10])
        with ranks.split(comm.rank // 2) as pair:
            if pair.size > 1:
                Folder(pair, fewer.path).train(*overrides)
        ranks.barrier()
        torch.testing.assert_close(exported_by(fewer), exported_by(run), rtol=0, atol=0)


@suite.case(**three_ranks, each=["sharded", "with a callback"])
def a_run_that_did_not_train_its_loss_resumes_and_does(comm, variant):
    overrides = [*STEPS, CENTRES, "shard=true"]
    options = {"after_step": lambda *_: None}
    if variant == "with a callback":  # Its group comes after the loss's place.
        overrides, options = [*STEPS, CENTRES, *RECIPES["unfrozen by itself"][0][:2]], unfreeze(2)

    class AsReleased(Objective):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.loss_module = None

    def after_step(step, model, optimizer):
        options["after_step"](step, model, optimizer)
        if step == 4:
            optimizer.add_param_group({"params": model.loss.centres.requires_grad_()})

    with folder(comm) as run:
        with mock.patch("dpar.train.job.Objective", AsReleased):
            run.train(*overrides, "max_steps=4")
        run.train(*overrides)
        kind = partial(NetAndCentres, ["loss", "conv"] if "kind" in options else ["loss"])
        assert_run(run, Plain(10, kind=kind, after_step=after_step), [4, 8, 10])


@suite.case(**two_ranks, gpu=False)
def a_teacher_that_did_not_change_is_not_exported(comm):
    with folder(comm) as run:
        run.train(*STEPS, f"loss={own('Distilling')}", "max_steps=2", "optimizer.weight_decay=0.1")
        assert exported_by(run).keys() == weights(run.output).keys()


@suite.case(**three_ranks)
def a_losss_buffers_are_saved_only_if_they_change(comm):
    def saved_objects(run):
        states = sorted(run.output.glob("checkpoints/*/state.json"))
        return json.loads(states[-1].read_text())["objects"]

    centred = recipe_job.Centred().double()
    plain = Plain(10, loss=lambda *pair: centred(*pair).mean())
    with folder(comm) as run, folder(comm) as constant:
        run.stop_at_call(8, *THIRDS, f"loss={own('Centred')}")
        run.train(*THIRDS, f"loss={own('Centred')}")
        expected = plain.models[10].state_dict() | {"loss.centre": centred.centre}
        torch.testing.assert_close(exported_by(run), dict(expected), rtol=0, atol=1e-9)
        for steps in (4, 8):
            constant.train(*STEPS, f"loss={own('Centred', rate=0)}", f"max_steps={steps}")
        assert_run(constant, Plain(8), [4, 8])
        assert "loss" in saved_objects(run) and "loss" not in saved_objects(constant)
    with folder(comm) as run, pytest.raises(MismatchError, match=r"loss\.centre"):
        run.train(*STEPS, f"loss={own('Centred', comm=None)}")


@suite.case(**gpus_too)
def evaluating_uses_rank_0s_buffers_and_leaves_each_rank_its_own(comm):
    overrides = [*STEPS, f"model={own('Remembering')}", "checks.local_buffers=[hidden_*]"]
    overrides += ["checks.exactness=false"]
    with folder(comm) as often, folder(comm) as seldom:
        often.train(*overrides, "eval_every_steps=1")
        seldom.train(*overrides)
        assert_weights(often.output, weights(seldom.output), tolerance=0)
        model = recipe_job.Remembering().double().eval()
        model.load_state_dict(weights(often.output))
        x, y = user_job.tensors(recipe_job.HELD_OUT, 1)
        expected = F.cross_entropy(model(x.double()), y).item()
        assert rows(often.output)[-1]["val_loss"] == pytest.approx(expected, abs=1e-9)


@suite.case(**three_ranks)
def what_only_rank_0_keeps_resumes_on_fewer_ranks(comm):
    overrides = [*STEPS, MEDIAN, "sync_batchnorm=false", "ema.decay=0.7", "checks.exactness=false"]
    with folder(comm) as run, comm.split(comm.rank // 2) as pair:
        run.stop_at_call(9, *overrides)
        if pair.size > 1:
            Folder(pair, run.path).train(*overrides)
            assert [row["step"] for row in rows(run.output) if row["train_median"]] == [4, 8, 10]


@suite.case(**two_ranks, gpu=False)
def a_stored_run_may_gain_from_logits_but_not_change_it(comm):
    metric = "{name: 'torchmetrics.classification:MulticlassAUROC', num_classes: 3}"
    overrides = [*STEPS, f"metrics={{m: {metric}, a: accuracy}}"]
    with folder(comm) as run:
        run.train(*overrides, "max_steps=1")
        overrides.append("metrics.a.from_logits=true")
        run.train(*overrides, "max_steps=2", "metrics.m.from_logits=true")
        with pytest.raises(InputError, match=r"metrics\.m\.from_logits: true -> false"):
            run.train(*overrides, "metrics.m.from_logits=false")


@suite.case(**one_and_three)
def evaluating_leaves_no_trace_in_a_layer_that_merges_its_weights(comm):
    overrides = [*STEPS, f"model={own('Merging')}", "ema.decay=0.7"]
    with folder(comm) as often, folder(comm) as seldom:
        often.train(*overrides, "eval_every_steps=1")
        seldom.train(*overrides)
        assert_weights(often.output, weights(seldom.output))
        often.train(*overrides)
        assert_weights(often.output, weights(seldom.output))


@suite.case(**two_ranks, gpu=False)
def freezing_on_one_rank_and_a_long_validation_stream_are_named(comm):
    with folder(comm) as run, pytest.raises(MismatchError, match=r"(?s)callbacks.*head\.weight"):
        run.train(f"callbacks=[{own('FreezesAlone')}]")
    with (
        folder(comm) as run,
        mock.patch("dpar.train.evaluation._LONG_STREAM", 1),
        mock.patch("dpar.train.components.build_data") as build,
        pytest.warns(UserWarning, match="validation stream has given 1 batches"),
    ):
        build.return_value = recipe_job.data()[0], user_job.SampleStream()
        run.train()


@suite.case(ranks=[1], only=["shm"], gpu=False)
def train_is_called_once_an_epoch_and_a_schedule_may_supply_the_rate(comm):
    late_rate = [f"optimizer={own('without_a_rate')}", f"schedule={own('supplying_the_rate')}"]
    with folder(comm) as run:
        run.train(f"model={own('CountsEpochs')}", "epochs=3", *late_rate)
        assert [row["lr"] for row in rows(run.output)] == [0.05] * 3


def calls(run, rank=0):
    return json.loads((run.output / f"calls-{rank}.json").read_text())


@suite.case(**one_and_three)
def callbacks_see_the_run_and_can_stop_it(comm):
    dropout = [*THIRDS, "model.dropout=0.3"]
    with folder(comm) as run, folder(comm) as bare:
        bare.train(*dropout, "max_steps=5")
        for ending in ("Stopped early", "nothing was trained"):
            run.train(*dropout, f"callbacks=[{own('Recorder', stop_at=5)}]")
            assert ending in run.printed
        assert_weights(run.output, weights(bare.output), tolerance=0)
        assert rows(run.output) == rows(bare.output)
        assert [each[:4] for each in calls(run)] == [
            *(["step", step, 1, True] for step in (1, 2, 3)),
            ["evaluation", 3, 1, False],
            ["step", 4, 1, True],
            ["evaluation", 4, 1, False],
            ["step", 5, 2, True],
            ["evaluation", 5, 2, False],
        ]
        assert calls(run)[-1][4] == rows(run.output)[-1]["val_loss"]
        assert len({each[4] for each in calls(run)}) == 8
    with folder(comm) as run:
        run.train(DATA, f"callbacks=[{own('Recorder')}]")
        assert calls(run, comm.rank) == calls(run)


@suite.case(**three_ranks)
def a_recipe_resumes_on_another_number_of_ranks(comm):
    overrides = [*EVERYTHING, "model.dropout=0", "dtype=float64", "ema.decay=0.7", "shard=true"]
    with folder(comm) as run, folder(comm) as unbroken, comm.split(comm.rank // 2) as pair:
        unbroken.train(*overrides)
        if pair.size > 1:
            Folder(pair, run.path).stop_at_call(11, *overrides)
        comm.barrier()
        run.train(*overrides)
        assert "Resuming after step 5" in run.printed
        assert_weights(run.output, weights(unbroken.output))
        assert rows(run.output) == [pytest.approx(row, abs=1e-9) for row in rows(unbroken.output)]


def scores_and_labels(batches):
    outputs, labels = (torch.cat(each).detach() for each in zip(*batches, strict=True))
    return outputs.softmax(1).numpy(), labels.numpy()


def median_score(batches):
    scores, labels = scores_and_labels(batches)
    return np.median(scores[np.arange(len(labels)), labels])


@suite.case(**gpus_too)
def a_metric_with_state_sees_each_applied_sample_once(comm):
    poisoned = [
        "data.poisoned=[9]",
        "loader.shuffle=false",
        f"data.validation={recipe_job.HELD_OUT}",
    ]
    with folder(comm) as run:
        run.train(*poisoned, "epochs=1", MEDIAN)
        plain = Plain(3, batches=[slice(0, 8), slice(16, 24), slice(24, 26)])
        [row] = rows(run.output)
        assert row["train_median"] == pytest.approx(median_score(plain.seen), abs=1e-9)
        assert row["val_median"] == pytest.approx(median_score(plain.held_out(3)), abs=1e-9)


@suite.case(**one_and_three)
def torchmetrics_equal_scikit_learns_and_pick_the_best(comm):
    from sklearn.metrics import f1_score, roc_auc_score

    f1 = "{name: 'torchmetrics:F1Score', task: multiclass, num_classes: 3, average: macro}"
    overrides = [*STEPS, f"metrics={{auroc: {own('auroc')}, f1: {f1}}}", "best.metric=val_auroc"]
    with folder(comm) as run:
        run.stop_at_call(2, *overrides, "early_stopping.patience_epochs=9")
        run.train(*overrides, "early_stopping.patience_epochs=9")
        plain, before = Plain(10), 0
        for row in rows(run.output):
            step = row["step"]
            for prefix, seen in (
                ("train_", plain.seen[before:step]),
                ("val_", plain.held_out(step)),
            ):
                scores, labels = scores_and_labels(seen)
                expected = roc_auc_score(labels, scores, multi_class="ovr")
                assert row[f"{prefix}auroc"] == pytest.approx(expected, abs=1e-6)
                expected = f1_score(labels, scores.argmax(1), average="macro")
                assert row[f"{prefix}f1"] == pytest.approx(expected, abs=1e-6)
            before = step
        ranked = sorted(rows(run.output), key=lambda row: row["val_auroc"])
        assert ranked[0]["val_auroc"] < ranked[-1]["val_auroc"]
        assert_weights(run.output, plain.models[ranked[-1]["step"]])


@suite.case(**two_ranks, gpu=False)
def a_run_that_took_a_metric_with_state_for_a_mean_resumes(comm):
    metric = "{name: 'torchmetrics.classification:MulticlassAUROC', num_classes: 3}"
    overrides = [DATA, f"metrics={{auroc: {metric}}}", "best.metric=val_auroc"]
    with folder(comm) as run:
        with mock.patch("dpar.train.objectives._metric_with_state", return_value=None):
            run.stop_at_call(2, *overrides, "best.mode=min", "checks.exactness=false")  # As then.
        run.train(*overrides)
        assert_run(run, Plain(8), [4, 8])
        assert "mode: max" in (run.output / "config.resolved.yaml").read_text()


LABELS = user_job.tensors(user_job.SAMPLES, 0)[1].numpy()
SAMPLERS = {
    f"loader.sampler={own('Backwards', skip=7)}": torch.arange(25, 6, -1).split(8),
    "loader.sampler=SequentialSampler": torch.arange(26).split(8),
    f"loader.batch_sampler={own('by_class')}": recipe_job.by_class(LABELS, 8),
}


@suite.case(**one_and_three)
def samplers_describe_the_global_batch(comm):
    for override, batches in SAMPLERS.items():
        with folder(comm) as run:
            run.train(DATA, override)
            steps = len(batches)
            assert_run(run, Plain(2 * steps, batches=2 * list(batches)), [steps, 2 * steps])


@suite.case(**one_and_three)
def balanced_draws_the_classes_alike_at_any_number_of_ranks(comm):
    def drawn(config, comm):
        labels = [y for _, y in Job(config, comm).train_loader]
        parts = zip(*comm.allgather_object(labels), strict=True)
        return torch.cat([each for batch in parts for each in batch])

    with folder(comm) as run, comm.split(comm.rank) as alone:
        table = "".join(f"{n % 7}.5,{'abc'[(n % 100 > 89) + (n % 100 > 98)]}\n" for n in range(200))
        (run.path / f"{comm.rank}.csv").write_text(f"x,label\n{table}")
        overrides = [
            f"data={{name: csv, path: {run.path}/{comm.rank}.csv, validation_fraction: 0.25}}",
            "model=mlp",
            "batch_size=500",
            "loader.sampler={name: balanced, num_samples: 3000}",
        ]
        labels = run.call(drawn, *overrides)
        assert labels.bincount().tolist() == pytest.approx([1000] * 3, abs=100)  # Four deviations.
        assert torch.equal(labels, run.call(drawn, *overrides, comm=alone))


@suite.case(**three_ranks)
def only_the_trained_weights_are_exported_and_they_load_again(comm):
    overrides = [DATA, FROZEN, "epochs=1"]
    expected = Plain(4, kind=recipe_job.frozen_conv).models[4].state_dict()
    with folder(comm) as run, folder(comm) as next_run:
        run.train(*overrides, "export=trained")
        assert_weights(run.output, {k: v for k, v in expected.items() if "conv" not in k})
        start = f"init_weights={run.output}/model.safetensors"
        next_run.train(*overrides, start, "optimizer.lr=0")
        torch.testing.assert_close(weights(next_run.output)["head.bias"], expected["head.bias"])
        next_run.output = next_run.path / "another base"
        with pytest.raises(InputError, match=r"other values in conv\.weight"):
            next_run.train(*overrides, start, "seed=1")
        run.train(*overrides)
        assert_weights(run.output, expected)
    with folder(comm) as run:
        run.train(*overrides, "export=trained", f"callbacks=[{own('Unfreeze', step=2)}]")
        assert load_file(run.output / "model.safetensors").keys() == expected.keys()


@suite.case(**three_ranks)
def a_compiled_model_trains_alike_and_keeps_its_names(comm):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compile_it = partial(torch.compile, backend=backend)
    with folder(comm) as run, mock.patch("torch.compile", compile_it):
        run.train(*STEPS, f"model={own('Compilable')}", "compile=true")
        assert_run(run, Plain(10), [4, 8, 10])
        assert graphs
        run.output = run.path / "capped"
        with (
            mock.patch("dpar.train.compiling._MOST_SHAPES", 1),
            pytest.warns(UserWarning, match="too many shapes"),
        ):
            run.train(*STEPS, f"model={own('Compilable')}", "compile=true")
        assert_run(run, Plain(10), [4, 8, 10])
        run.output = run.path / "counting its calls"
        with (
            mock.patch("dpar.train.compiling._MOST_RECOMPILATIONS", 1),
            pytest.warns(UserWarning, match="compiled again and again"),
        ):
            run.train(*STEPS, "compile=true", "max_steps=3", "model.norm=none")
    torch.compiler.reset()


@suite.case(**two_ranks, gpu=False)
def verify_accepts_a_loss_that_gathers_or_has_weights(comm):
    with folder(comm) as run:
        overrides = [*STEPS, *RECIPES["contrastive"][0], "compile=true", "loader.sampler=balanced"]
        assert run.call(lambda config, comm: verify(config, comm, 5, False), *overrides) == 0
        assert run.call(lambda config, comm: verify(config, comm, 5, False), CENTRES) == 0


@suite.case(**three_ranks)
def check_shows_what_was_understood(comm):
    with folder(comm) as run:
        table = "".join(f"{n + 1},{n % 7}.5,{'ab'[n // 30]}\n" for n in range(40))
        if comm.rank == 0:
            (run.path / "t.csv").write_text(f"Id,length,label\n{table}")
        comm.barrier()
        data = f"data={{name: csv, path: {run.path}/t.csv, validation_fraction: 0.2}}"
        with pytest.raises(InputError, match="'Id'"):
            run.call(check, data, "model=mlp")
        run.call(check, data, "data.ignore=[Id]", "model=mlp", MEDIAN, "best.metric=val_median")
        lines = [" ".join(line.split()) for line in run.printed.splitlines()]
        assert lines[3:11] == [
            "features (1): length",
            "label: label, for classification",
            "split: 8 of 40 samples are held out for validation, the same share of each class",
            "classes (2):",
            "training validation",
            "a 24 6",
            "b 8 2",
            "run: 8 steps, 4 to an epoch; the best checkpoint has the highest val_median",
        ]

        unsure = [f"metrics={{m: {own('Undirected')}}}", "best.metric=train_m"]
        with pytest.raises(InputError, match=r"Set best\.mode to max or min"):
            run.call(check, f"data={own('Relabelled')}", *unsure)
        run.call(check, f"data={own('Relabelled')}", *unsure, "best.mode=min")
        assert "classes (2): training 0 20 1 6 run:" in " ".join(run.printed.split())


REFUSED = [
    ([f"callbacks=[{own('Misspelt')}]"], "callbacks.0: .* Did you mean 'on_evaluation'"),
    ([f"callbacks=[{own('WithoutMetrics')}]"], r"on_evaluation\(self, run, metrics\)"),
    ([f"callbacks=[{own('SavesOnly', step=1)}]"], "both state_dict and load_state_dict"),
    ([f"callbacks=[{own('SavesTooEarly', step=1)}]"], "a first value in __init__"),
    ([f"callbacks=[{own('hook_function')}]"], "A callback is a class"),
    ([f"callbacks=[{own('MedianScore')}]"], "has no hook"),
    ([f"data={own('endless')}", "loader.sampler=balanced"], "a stream has no indices"),
    ([f"loader.sampler={own('one_shot')}"], "every epoch must iterate"),
    (["loader.sampler=WeightedRandomSampler"], "needs a value for weights"),
    ([f"metrics={{report: {own('Report')}}}"], "metrics.report: compute.. must return a number"),
    (
        ["metrics={f1: {name: 'torchmetrics:F1Score', task: multiclass, num_classes: 5}}"],
        "metrics.f1: does not suit the model's output",
    ),
    ([f"model={own('Pair', shape=[1])}", f"loss={own('contrastive')}"], r"with \.squeeze"),
    ([f"model={own('Pair', shape=[3, 1])}", f"loss={own('contrastive')}"], "a shared matrix"),
    ([*RECIPES["contrastive"][0], "micro_batches=2"], "`checks.exactness: false`"),
    (["compile={backnd: eager}"], "Did you mean 'backend'"),
    (["compile={backend: nothing}"], "torch.compile refuses this"),
]


@suite.case(**two_ranks, gpu=False)
def check_names_a_recipes_mistakes(comm):
    for overrides, text in REFUSED:
        with folder(comm) as run, pytest.raises(InputError, match=text):
            run.call(check, *overrides)
