"""Cases for jobs whose result depends on how a batch is split, and for those that only seem to."""

import warnings

import pytest
import torch

from dpar import InputError
from dpar.train.exactness import require_exactness
from dpar.train.job import Job
from dpar.train.verification import verify
from tests.support.suite import Suite
from tests.train import exactness_job
from tests.train.folders import folder, two_ranks

suite = Suite(__file__)
JOB = exactness_job.__file__
TOKEN_MEAN, FIXED = f"loss={JOB}:token_mean", "data.collate=to_a_fixed_length"
BASE = [f"model={JOB}:Tagger", f"data={JOB}:data", f"loss={JOB}:with_count", "dtype=float32"]

REFUSED = {
    "a mean over tokens": ([TOKEN_MEAN], "the loss is not a sum"),
    "that, with dropout in attention": ([TOKEN_MEAN, "model.layer=attention"], "is not a sum"),
    "that, with noise": ([TOKEN_MEAN, "model.layer=noise"], "is not a sum"),
    "that, with masks from NumPy": ([TOKEN_MEAN, "model.layer=own masks"], "is not a sum"),
    "that, with a random collate": ([TOKEN_MEAN, "data.collate=masking"], "is not a sum"),
    "that, in mixed precision": ([TOKEN_MEAN, "precision=bf16"], "is not a sum"),
    "that, on samples": ([TOKEN_MEAN, f"data={JOB}:Stream", "loader.stream=samples"], "not a sum"),
    "that, on batches": ([TOKEN_MEAN, f"data={JOB}:batches"], "is not a sum"),
    "that, with a head of zeros": ([TOKEN_MEAN, "model.layer=zeros"], "is not a sum"),
    "a metric": ([f"metrics.m={JOB}:token_mean"], "the metric 'm' is not a sum"),
    "experts": (["model.layer=experts", FIXED], r"'experts' \(Experts\) returns a number"),
    "padding": (["model.layer=norm", "loader.workers=1"], "padding reaches 'norm'"),
}
ACCEPTED = {
    "a count": [],
    "attention": ["model.layer=attention"],
    "noise": ["model.layer=noise"],
    "masks from NumPy": ["model.layer=own masks"],
    "masks that are drawn until they fit": ["model.layer=redrawn masks"],
    "mixup": ["data.collate=mixup"],
    "masking": ["data.collate=masking"],
    "fixed padding": ["model.layer=norm", FIXED],
    "batches of one length": ["model.layer=norm", f"loader.batch_sampler={JOB}:by_length"],
    "unsynchronised batch norm": ["model.layer=norm", "sync_batchnorm=false"],
    "a loss with comm": [f"loss={JOB}:contrastive"],
    "a model that needs gradients": ["model.layer=needs gradients"],
    "a model that fails on one part": ["model.layer=needs three"],
    "logical ranks": [TOKEN_MEAN, "logical_ranks=3", "sync_batchnorm=false"],
    "the word of the user": [TOKEN_MEAN, "checks.exactness=false"],
}


def trial(config, comm):
    job = Job(config, comm)
    before = {name: each.clone() for name, each in job.model.state_dict().items()}
    random_state = torch.get_rng_state()
    require_exactness(job)
    assert job.model.calls == 0 and torch.equal(random_state, torch.get_rng_state())
    torch.testing.assert_close(job.model.state_dict(), before, rtol=0, atol=0)


@suite.case(only=["shm"], ranks=[3], gpu=False, each=REFUSED)
def the_trial_refuses(comm, name):
    overrides, cause = REFUSED[name]
    ways_on = r"\(total, count\).*logical_ranks.*checks.exactness: false"
    with folder(comm) as run, pytest.raises(InputError, match=f"(?s){cause}.*{ways_on}"):
        run.call(trial, *BASE, *overrides)


@suite.case(only=["shm"], ranks=[3], gpu=False, each=ACCEPTED)
def the_trial_accepts(comm, name):
    with folder(comm) as run, warnings.catch_warnings(record=True, action="always") as said:
        run.call(trial, *BASE, *ACCEPTED[name])
    assert any("could not try" in str(each.message) for each in said) == ("a model that" in name)


@suite.case(only=["shm"], ranks=[1], gpu=False)
def the_trial_covers_micro_batches_on_one_rank(comm):
    with folder(comm) as run:
        run.call(trial, *BASE, TOKEN_MEAN)
        run.call(trial, *BASE, "model.layer=norm", "micro_batches=2")
        with pytest.raises(InputError, match="is not a sum"):
            run.call(trial, *BASE, TOKEN_MEAN, "micro_batches=2")


@suite.case(**two_ranks)
def the_trial_comes_before_anything_is_written(comm):
    with folder(comm) as run:
        with pytest.raises(InputError, match="padding reaches 'norm'"):
            run.train(*BASE, "model.layer=norm")
        assert not run.output.exists()


@suite.case(**two_ranks, gpu=False)
def verify_blames_the_padding_and_not_batch_norm(comm):
    with folder(comm) as run:
        overrides = *BASE, "model.layer=norm", "model.dropout=0"
        assert run.call(lambda config, comm: verify(config, comm, 2, False), *overrides) == 1
        assert "padding reaches 'norm'" in run.printed
