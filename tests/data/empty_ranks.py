"""Cases for on_empty="borrow"."""

from itertools import cycle, islice

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import dpar
from dpar import MismatchError
from tests.data.helpers import no_warnings
from tests.support.oracle import FEW, ONCE, Topic, assert_exact, normed_mlp, sgd

topic = Topic()


@topic.case(**FEW, each=[False, True])
def a_borrowed_sample_counts_for_nothing_with_shard(comm, shard):
    data = TensorDataset(torch.randn(7, 4, dtype=torch.float64), torch.arange(7) % 3)

    def program(job):
        model, seen = job.place(normed_mlp()), 0
        optimizer, is_plain = job.wrap(sgd(model), model), job.size == 1
        loader = dpar.create_loader(data, comm, 5, on_empty="borrow")
        for _ in range(2):
            for x, y in DataLoader(data, 5) if is_plain else loader:
                optimizer.zero_grad()
                logits = model(x.to(job.device).view(len(x), -1))  # Which fails on an empty batch.
                whole = logits if is_plain else dpar.global_cat(logits, comm)
                total = F.cross_entropy(logits, y.to(job.device), reduction="sum")
                (job.mean(total, len(y)) + (whole @ whole.T).logsumexp(0).mean()).backward()
                optimizer.step()
                seen += 0 if not is_plain and loader.is_borrowed else len(y)
        return model, job.mean(seen, 1 / job.size)

    with no_warnings():
        assert_exact(comm, program, shard=shard)


def borrowing(comm):
    return dpar.create_loader(torch.tensor([1.0, 2.0, 6.0]), comm, 2, on_empty="borrow")


def mean_of(batch, comm):
    return dpar.global_mean(batch.sum(), len(batch), comm).item()


@topic.case(**ONCE, gpu=False)
def a_loop_that_may_have_counted_a_borrowed_sample_is_warned(comm):
    def on_the_borrower(text):
        return pytest.warns(UserWarning, match=text) if comm.rank else no_warnings()

    with on_the_borrower("may have been counted"):
        list(borrowing(comm))
    with on_the_borrower("keeps its batches"):
        for batch in islice(cycle(borrowing(comm)), 3):
            mean_of(batch, comm)
    with on_the_borrower("If those are other data"), torch.no_grad():
        for batch in borrowing(comm):
            mean_of(batch, comm), mean_of(torch.ones(5), comm)


@topic.case(**ONCE, gpu=False)
def a_batch_stays_borrowed_across_an_evaluation(comm):
    with no_warnings():
        for batch, expected in zip(loader := borrowing(comm), [1.5, 6], strict=True):
            assert mean_of(batch, comm) == expected
            for other in dpar.create_loader(torch.arange(2.0), comm, 2):
                assert mean_of(other, comm) == 0.5
                assert loader.is_borrowed == (expected == 6 and comm.rank == 1)
            assert mean_of(batch, comm) == expected


@topic.case(**ONCE, gpu=False, each=["a look", "a whole pass"])
def real_samples_count_when_they_are_summed_after(comm, kind):
    other = dpar.create_loader(torch.arange(2.0), comm, 2)
    with pytest.warns(UserWarning, match="given real ones since") if comm.rank else no_warnings():
        for batch, expected in zip(borrowing(comm), [1.5, 6], strict=True):
            assert mean_of(batch, comm) == expected
            values = next(iter(other)) if kind == "a look" else torch.cat(list(other))
            assert mean_of(values, comm) == 0.5
            assert dpar.global_cat(values, comm).tolist() == [0, 1]


@topic.case(**ONCE, gpu=False)
def a_rank_that_skips_its_empty_batch_is_told_of_borrowing(comm):
    with pytest.raises(MismatchError, match='on_empty="borrow"'):
        for batch in dpar.create_loader(range(3), comm, 2):
            if len(batch):
                dpar.global_mean(1.0, 1, comm)
            comm.barrier()
