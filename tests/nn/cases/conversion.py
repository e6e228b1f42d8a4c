"""convert_batchnorm changes where the statistics come from, and nothing else."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import swa_utils

import dpar
from dpar import JobError
from tests.support import oracle
from tests.support.oracle import ONCE, Parallel, Topic, exact, mlp, normed_mlp, sgd

topic = Topic()


class NormThenActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu_()


class DirectCall(nn.BatchNorm1d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight * 2, training=self.training, momentum=0.3)


class AlwaysFrozen(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


@topic.case(each=[NormThenActivation, DirectCall, AlwaysFrozen, nn.SyncBatchNorm])
@exact
def subclasses_keep_their_behaviour(job, kind):
    model = job.place(mlp(kind(6))).train()
    assert isinstance(model[1], kind)
    job.train(model, job.wrap(sgd(model)))
    return model, model.eval()(torch.ones(2, 4, dtype=torch.float64, device=job.device))


@topic.case(**ONCE)
def identity_mode_and_frozen_flags_are_kept(comm):
    model = mlp(nn.BatchNorm1d(6).eval(), nn.Sequential(nn.BatchNorm1d(6)))
    model[2][0].weight.requires_grad_(False)

    def facts():
        tensors = model.state_dict(keep_vars=True)
        flags = {name: (id(tensor), tensor.requires_grad) for name, tensor in tensors.items()}
        return flags, [module.training for module in model.modules()]

    before = facts()
    for _ in range(2):
        assert dpar.convert_batchnorm(model, comm) is model
        assert facts() == before
    for layer in (model[1], model[2][0], dpar.convert_batchnorm(nn.BatchNorm3d(2), comm)):
        assert isinstance(layer, dpar.MultiNodeBatchNormalization)


@topic.case
@exact
def a_deep_copy_serves_as_a_moving_average(job):
    model = job.place(normed_mlp())
    optimizer = job.wrap(sgd(model), model)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    for _ in range(2):
        job.train(model, optimizer, 1)
        average.update_parameters(model)
    swa_utils.update_bn(job.batches(), average)
    twin = copy.deepcopy(model)
    job.train(twin, job.wrap(sgd(twin), twin), 2)
    return model, average, twin


@topic.case(**ONCE)
def a_converted_model_can_be_saved(comm):
    job, file = Parallel(comm), io.BytesIO()
    model = job.place(mlp(nn.BatchNorm1d(6), NormThenActivation(6)))
    job.train(model, job.wrap(sgd(model), model))
    plain = mlp(nn.BatchNorm1d(6), NormThenActivation(6)).to(comm.device, torch.float64)
    plain.load_state_dict(model.state_dict(), strict=True)
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    x, _ = next(job.batches())
    for other in (plain, loaded):
        assert torch.equal(other.eval()(x), model.eval()(x))
    with pytest.raises(JobError, match=r"loaded from a pickle.*convert_batchnorm"):
        loaded.train()(x)
    oracle.assert_close(dpar.convert_batchnorm(loaded, comm)(x), model.train()(x))


@topic.case(**ONCE)
def layers_that_cannot_be_converted_are_named(comm):
    with pytest.raises(ValueError, match="'1' is lazy"):
        dpar.convert_batchnorm(mlp(nn.LazyBatchNorm1d()), comm)
    with pytest.raises(ValueError, match="'1' is TorchScript"):
        dpar.convert_batchnorm(torch.jit.script(normed_mlp()), comm)


@topic.case(**ONCE)
def a_converted_model_can_be_scripted_or_traced_for_serving(comm):
    model = Parallel(comm).place(normed_mlp()).eval()
    x = torch.randn(2, 4, dtype=torch.float64, device=comm.device)
    for exported in (torch.jit.trace(model, x), torch.jit.script(model)):
        oracle.assert_close(exported(x), model(x))
