"""Cases for on_empty="borrow"."""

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


@topic.case(**ONCE, gpu=False)
def a_loop_that_may_have_counted_a_borrowed_sample_is_warned(comm):
    loader = dpar.create_loader(range(3), comm, 2, on_empty="borrow")
    with pytest.warns(UserWarning, match="may have been counted") if comm.rank else no_warnings():
        list(loader)


@topic.case(**ONCE, gpu=False)
def a_rank_that_skips_its_empty_batch_is_told_of_borrowing(comm):
    with pytest.raises(MismatchError, match='on_empty="borrow"'):
        for batch in dpar.create_loader(range(3), comm, 2):
            if len(batch):
                dpar.global_mean(1.0, 1, comm)
            comm.barrier()
