"""The train command's automatic saves. test_training.py runs these cases."""

import os
import signal
from unittest import mock

import torch

from dpar.checkpoint.interval import SaveTimer
from dpar.train.progress import Progress
from dpar.train.state import RunState
from tests.support.suite import Suite
from tests.train.folders import JOB, folder, two_ranks
from tests.train.runs import assert_same_bits

suite = Suite(__file__)


class Shrinking:
    def on_step(self, run):
        if str(run.step) != os.environ.get("MISSED_STEP"):
            run.model.head.bias.data.mul_(0.9)


def stream(rank, size):
    generator = torch.Generator().manual_seed(rank)
    return (
        (torch.randn(3, 1, 4, 4, generator=generator), torch.randint(3, (3,), generator=generator))
        for _ in range(4)
    )


def saved_steps(run):
    return [int(each.name.rpartition("-")[2]) for each in sorted(run.output.glob("*/*-step-*"))]


SHRINKING = f"callbacks=['{__file__}:Shrinking']"
SETTINGS = {
    "shards": ["shard=true", "optimizer=AdamW"],
    "double buffering": ["double_buffering=true"],
    "streams": [f"data={__file__}:stream"],
    "callbacks and averages": [SHRINKING, "ema.decay=0.9", "model.norm=batch"],
    "own statistics": ["model.norm=batch", "sync_batchnorm=false", "ema.decay=0.9"],
}


@suite.case(only=["shm"], ranks=[1, 2], each=SETTINGS)
def automatic_saves_change_no_bit_and_neither_does_resuming_from_one(comm, setting):
    overrides = [f"model={{name: '{JOB}:Net', dropout: 0.3}}", *SETTINGS[setting]]
    with folder(comm) as unbroken, folder(comm) as run:
        unbroken.train(*overrides)
        run.fail_after_automatic_saves(7, *overrides)
        assert saved_steps(run) == [4, 6, 7]
        run.train(*overrides)
        assert "Resuming after step 7" in run.printed and saved_steps(run) == [4, 8]
        assert_same_bits(run.output, unbroken.output)


@suite.case(**two_ranks, gpu=False)
def a_nan_in_flight_does_not_pass_over_the_best_weights(comm):
    overrides = ["double_buffering=true", "data.poisoned=[25]", "data.validation=24"]
    overrides += ["loader.shuffle=false", "epochs=4", "early_stopping.patience_epochs=9"]
    with folder(comm) as run:
        run.train(*overrides)
        assert "The best weights, of step 4," in run.printed and "not finite in" not in run.printed


@suite.case(**two_ranks)
def with_every_steps_there_are_no_automatic_saves(comm):
    with folder(comm) as run, mock.patch.object(SaveTimer, "is_due", return_value=True):
        run.train("checkpoint={every_steps: 3, keep: 9}")
        assert saved_steps(run) == [3, 4, 6, 8]


@suite.case(**two_ranks, gpu=False)
def a_stop_in_the_evaluation_after_a_save_does_not_save_again(comm):
    save = RunState.save

    def save_and_signal(*arguments):
        save(*arguments)
        signal.raise_signal(signal.SIGUSR1)

    with folder(comm) as unbroken, folder(comm) as run:
        with mock.patch.object(RunState, "save", save_and_signal):
            run.stop_at_call(1000, "checkpoint.every_steps=4")
        assert saved_steps(run) == [4] and not (run.output / "metrics.jsonl").read_text()
        run.train()  # The interval may change.
        unbroken.train()
        assert_same_bits(run.output, unbroken.output)


@suite.case(**two_ranks, gpu=False)
def a_stored_run_with_the_old_interval_and_a_callback_to_come_resumes(comm):
    """Earlier releases saved such a checkpoint when a job failed between a step and `on_step`."""
    state_dict = Progress.state_dict

    def as_it_was_saved(progress):
        return state_dict(progress) | {"is_before_on_step": True}

    with folder(comm) as unbroken, folder(comm) as run:
        with (
            mock.patch.object(Progress, "state_dict", as_it_was_saved),
            mock.patch.dict(os.environ, MISSED_STEP="3"),
        ):
            run.stop_at_call(3, SHRINKING, "checkpoint.every_steps=500")
        assert saved_steps(run) == [3]
        run.train(SHRINKING)
        unbroken.train(SHRINKING)
        assert_same_bits(run.output, unbroken.output)
