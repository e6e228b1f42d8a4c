"""Cases for data that differs between the ranks, changes in mid-run, or would be repeated."""

import pytest
import torch

from dpar import InputError, JobError, MismatchError
from dpar.train.streams import StreamLoader
from tests.support.suite import Suite
from tests.train import data_job
from tests.train.folders import Folder, folder, three_ranks, two_ranks
from tests.train.runs import assert_same_bits, assert_weights, rows, weights

suite = Suite(__file__)
ON_CPU = {**two_ranks, "gpu": False}
JOB_FILE = data_job.__file__


def data(name, **options):
    return [f"data={JOB_FILE}:{name}", *(f"data.{key}={value}" for key, value in options.items())]


@suite.case(**ON_CPU)
def other_data_is_refused_on_another_rank_and_on_resuming(comm):
    with folder(comm) as run, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATA_SEED", str(comm.rank))
        with pytest.raises(MismatchError, match=r"checks\.data: false"):
            run.train(*data("seeded"))
    with folder(comm) as run, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATA_SEED", "0")
        run.train(*data("seeded"))
        patch.setenv("DATA_SEED", "1")
        with pytest.raises(InputError, match=r"checks\.data: false"):
            run.train(*data("seeded"))
        run.train(*data("seeded"), "checks.data=false", "epochs=3")
        assert len(rows(run.output)) == 3


@suite.case(**ON_CPU, each=[False, True])
def ranks_that_read_all_the_shards_are_refused_with_shuffle(comm, shuffle):
    with folder(comm) as run, pytest.raises(InputError, match="the same samples"):
        run.train(*data("shards", is_split=False, shuffle=shuffle))
    with folder(comm) as run:
        run.train(*data("shards", shuffle=shuffle))
        assert [row["step"] for row in rows(run.output)] == [3, 6]


@suite.case(**three_ranks)
def a_resume_that_would_repeat_batches_needs_the_users_word(comm):
    pair = comm.split(comm.rank // 2)
    for options, again, text in [
        (data("shards"), comm, "a stream for each of 2 ranks"),
        (data("shards", shuffle=True), pair, "its shuffle is not seeded"),
    ]:
        with folder(comm) as run:
            if pair.size > 1:
                Folder(pair, run.path).stop_at_call(2, *options)
            comm.barrier()
            if again.size > 1:
                with pytest.raises(InputError, match=text):
                    run.train(*options, comm=again)
                run.train(*options, "checks.data=false", comm=again)


@suite.case(**ON_CPU)
def streams_that_differ_only_in_their_text_are_their_ranks_own(comm):
    batches = [(torch.arange(2), [f"{comm.rank} {step}"] * 2) for step in range(2)]
    loader = StreamLoader(batches, list, comm, 0, is_strict=True, must_differ=True)
    assert len(list(loader.steps())) == 2


@suite.case(only=["shm"], ranks=[1], gpu=False)
def a_dataloader_with_persistent_workers_resumes_in_a_later_epoch(comm):
    with folder(comm) as unbroken, folder(comm) as broken:
        unbroken.train(*data("persistent"))
        broken.stop_at_call(8, *data("persistent"))
        broken.train(*data("persistent"))
        assert_same_bits(broken.output, unbroken.output)


@suite.case(**ON_CPU)
def a_run_without_a_result_is_not_finished(comm):
    with folder(comm) as run, pytest.raises(JobError, match="nothing was trained"):
        run.train(f"data.poisoned={list(range(26))}")
    with folder(comm) as run, pytest.raises(JobError, match="val_loss was never finite"):
        run.train(*data("spoiled_validation"), "early_stopping.patience_epochs=1")


@suite.case(**two_ranks, each=[1, 4])
def workers_see_what_a_callback_changes_after_step(comm, step):
    options = [*data("changing"), f"callbacks=[{{name: '{JOB_FILE}:Change', step: {step}}}]"]
    with folder(comm) as alone, folder(comm) as helped, folder(comm) as unchanged:
        alone.train(*options)
        helped.train(*options, "loader.workers=1")
        assert_same_bits(helped.output, alone.output)
        unchanged.train(*data("changing"))
        with pytest.raises(AssertionError):
            assert_weights(alone.output, weights(unchanged.output))
