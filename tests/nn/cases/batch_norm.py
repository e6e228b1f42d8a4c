"""Batch normalization by the statistics of the global batch."""

import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm

import dpar
from dpar import InputError, MismatchError
from dpar.nn import batch_norm_function
from tests import simulated_gpu
from tests.simulated_gpu import counts
from tests.support import oracle
from tests.support.oracle import FEW, ONCE, Parallel, Topic, exact, mlp, normed_mlp, sgd

topic = Topic()


def rows(tensor):
    return tensor.movedim(1, -1).flatten(0, -2)


def random_inputs(comm, shapes):
    return [torch.randn(shape, dtype=torch.float64).to(comm.device) for shape in shapes]


def run_layers(comm, inputs, layer_dtype=torch.float64, gradient_for=torch.randn_like, **options):
    """dpar's results on `inputs[rank]`, and those of torch in float64 on all the inputs' values."""
    channels = inputs[0].shape[1]
    plain = nn.BatchNorm1d(channels, **options).to(comm.device, torch.float64)
    for parameter in plain.parameters():
        parameter.data.copy_(torch.randint(1, 9, (channels,)) / 4)
    layer = dpar.MultiNodeBatchNormalization(channels, comm, **options).to(comm.device, layer_dtype)
    layer.load_state_dict(plain.state_dict())
    lengths = [len(rows(each)) for each in inputs]
    for _ in range(2):
        upstream = [gradient_for(each) for each in inputs]
        x = inputs[comm.rank].clone().requires_grad_()
        output = layer(x)
        output.backward(upstream[comm.rank])
        whole = torch.cat([rows(each) for each in inputs]).double().requires_grad_()
        expected = plain(whole)
        expected.backward(torch.cat([rows(each) for each in upstream]).double())
    assert (output.shape, output.dtype) == (x.shape, x.dtype)
    for parameter in layer.parameters():
        comm.allreduce(parameter.grad)
    oracle.assert_identical_on_all_ranks(comm, layer)
    mine = [each.split(lengths)[comm.rank] for each in (expected, whole.grad)]
    return (rows(output), rows(x.grad), layer), (*mine, plain)


@topic.case(each=[2, 3, 4, 5])
def any_dimensions_with_other_sizes_on_each_rank(comm, dimensions):
    shapes = [([3, 1, 0, 2][r], 3, *[r + 2] * (dimensions - 2)) for r in range(comm.size)]
    inputs = random_inputs(comm, shapes)
    inputs[0] = inputs[0].movedim(1, -1).contiguous().movedim(-1, 1)  # Channels last.
    oracle.assert_close(*run_layers(comm, inputs))


@topic.case(ranks=[2, 3, 4])
def one_value_on_each_rank(comm):
    oracle.assert_close(*run_layers(comm, random_inputs(comm, [(1, 3)] * comm.size)))


@topic.case
def one_value_on_all_ranks_together_is_refused_as_in_torch(comm):
    layer = dpar.MultiNodeBatchNormalization(3, comm, device=comm.device)
    with pytest.raises(InputError if comm.size > 1 else ValueError, match="more than 1 value"):
        layer(torch.ones(int(comm.rank == 0), 3, device=comm.device))


@topic.case
def no_value_on_any_rank_leaves_the_statistics_alone(comm):
    layer = dpar.MultiNodeBatchNormalization(3, comm, device=comm.device)
    layer(torch.ones(0, 3, device=comm.device, requires_grad=True)).sum().backward()
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0] * 3, [1] * 3)


@topic.case(ranks=[2, 3], each=[3, 1100])
def large_images_and_many_channels(comm, channels):
    """Large images have their own sums, and many channels do not fit beside the header."""
    shapes = [(2, channels, 8, 9), (1, channels, 2, 2), (0, channels, 8, 8)]
    oracle.assert_close(*run_layers(comm, random_inputs(comm, shapes[: comm.size])))


@topic.case(ranks=[2], each=["float64", "float32", "bfloat16"])
def channels_last_with_any_number_of_pixels(comm, name):
    """On the CPU, several pixels share a row if their number allows it."""
    dtype = getattr(torch, name)
    for shape in [(8, 4, 8, 5), (3, 1, 1, 5), (3, 3, 3, 5), (2, 2, 2, 300), (2, 2, 4, 1)]:
        inputs = [(x + 3).to(dtype).movedim(-1, 1) for x in random_inputs(comm, [shape] * 2)]
        (*actual, _), (*expected, _) = run_layers(
            comm, inputs, torch.promote_types(dtype, torch.float32),
            lambda x: torch.randn(x.shape).to(x),
        )  # fmt: skip
        limit = {torch.float64: oracle.TOLERANCE, torch.float32: 1e-5, torch.bfloat16: 2**-6}[dtype]
        for found, wanted in zip(actual, expected, strict=True):
            oracle.assert_close(found.double(), wanted, limit * wanted.abs().max().item())


@topic.case
def a_mean_a_million_times_the_deviation(comm):
    inputs = random_inputs(comm, [(rank + 4, 3) for rank in range(comm.size)])
    oracle.assert_close(*run_layers(comm, [each + 1e6 for each in inputs], affine=False))


@topic.case(**FEW)
def a_large_mean_in_large_images(comm):
    """torch's own sum of so many values is off by 1e-9, so it gets them shifted back, exactly."""
    inputs = [each + 1e6 for each in random_inputs(comm, [(5, 3, 8, 8)] * comm.size)]
    layer = dpar.MultiNodeBatchNormalization(3, comm, device=comm.device, dtype=torch.float64)
    expected = F.batch_norm(torch.cat(inputs) - 1e6, None, None, training=True)
    oracle.assert_close(layer(inputs[comm.rank]), expected.split(5)[comm.rank])


@topic.case(ranks=[2, 3], each=["float16", "bfloat16"])
def half_input_with_more_values_than_fp16_can_count(comm, name):
    dtype = getattr(torch, name)
    shapes = [(7, 2, 10_000)] + [(1, 2, 100)] * (comm.size - 1)
    inputs = [(each * 300 + 1000).to(dtype) for each in random_inputs(comm, shapes)]
    (output, gradient, layer), (*expected, plain) = run_layers(comm, inputs, torch.float32)
    for actual, wanted in zip((output, gradient), expected, strict=True):
        limit = torch.finfo(dtype).eps * wanted.abs().max().item()
        oracle.assert_close(actual.double(), wanted, limit)
    # The rounding of a float32 sum. A single rounding to 16 bits would be far larger.
    limit = math.sqrt(70_000) * torch.finfo(torch.float32).eps
    for name in ("running_mean", "running_var"):
        torch.testing.assert_close(
            getattr(layer, name), getattr(plain, name).float(), rtol=limit, atol=0
        )


@topic.case(ranks=[2, 3], each=["float16", "bfloat16"])
def a_scaled_loss_gives_sums_that_16_bits_cannot_hold(comm, name):
    for shape in [(4, 3, 500), (4, 3, 25, 20), (4, 3, 5, 5, 20), (2000, 3)]:
        inputs = [
            each.to(getattr(torch, name)) for each in random_inputs(comm, [shape] * comm.size)
        ]
        (*_, layer), (*_, plain) = run_layers(
            comm, inputs, torch.float32, lambda x: 256 * (1 + x + torch.rand_like(x))
        )
        for actual, expected in zip(layer.parameters(), plain.parameters(), strict=True):
            assert expected.grad.min() > 4 * torch.finfo(torch.float16).max
            limit = math.sqrt(2000) * torch.finfo(torch.float32).eps
            torch.testing.assert_close(actual.grad, expected.grad.float(), rtol=limit, atol=0)


OPTIONS = {"momentum": None, "affine": False, "track_running_stats": False, "eps": 0.5}


@topic.case(each=OPTIONS)
def torchs_options(comm, name):
    inputs = random_inputs(comm, [(rank + 2, 3, 2) for rank in range(comm.size)])
    oracle.assert_close(*run_layers(comm, inputs, **{name: OPTIONS[name]}))


@topic.case(**ONCE)
def the_momentum_may_be_a_tensor(comm):
    inputs = random_inputs(comm, [(2, 3, 2)] * comm.size)
    oracle.assert_close(*run_layers(comm, inputs, momentum=torch.tensor(0.25)))


@topic.case
@exact
def gradient_penalty(job):
    model = job.place(normed_mlp())
    optimizer = job.wrap(sgd(model))
    for x, y in job.batches():
        optimizer.zero_grad()
        logits = model(x.requires_grad_())
        (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
        penalty = job.mean((slope.norm(dim=1) - 1).square().sum(), len(x))
        (job.loss(logits, y) + penalty).backward()
        optimizer.step()
    return model


@topic.case(ranks=[2, 3, 4])
def plain_batch_norm_does_not_equal_one_process(comm):
    def program(job):
        model = normed_mlp().to(job.device, torch.float64)
        optimizer = job.wrap(sgd(model))
        x = job.mine(torch.randn(12, 4, dtype=torch.float64), step=2)
        job.mean(model(x).square().sum(), len(x)).backward()
        optimizer.step()
        return model[0].weight

    actual, expected = oracle.run_both(comm, program)
    assert (actual - expected).abs().max() > 1e-4


@topic.case(ranks=[2, 3, 4])
def rank_0_can_evaluate_alone(comm):
    def program(job):
        model = job.place(mlp(nn.BatchNorm1d(6), nn.BatchNorm1d(6, track_running_stats=False)))
        optimizer = job.wrap(sgd(model))
        job.train(model, optimizer, 2)
        x = torch.randn(5, 4, dtype=torch.float64).to(job.device)
        with oracle.collectives_of(comm) as labels:
            output = model.eval()(x) if comm.rank == 0 else None
        assert labels == []
        job.train(model.train(), optimizer, 1)
        return model, output

    oracle.assert_close(*oracle.run_both(comm, program))


@topic.case(**FEW)
def one_collective_forward_and_one_backward(comm):
    layer = dpar.MultiNodeBatchNormalization(3, comm, device=comm.device)
    x = torch.randn(4, 3, 2, device=comm.device, requires_grad=True)
    group = comm._group
    mover = (group.nccl, "sum") if group.nccl else (group.shm, "posted")
    with (
        oracle.collectives_of(comm) as labels,
        mock.patch.object(*mover, wraps=getattr(*mover)) as transfers,
    ):
        output = layer(x)
        assert (len(labels), transfers.call_count) == (1, 1)
        output.square().sum().backward()
        assert (len(labels), transfers.call_count) == (2, 2)


@topic.case(ranks=[2, 3, 4], only=["shm"])
def the_exchange_has_one_size_however_many_ranks_and_however_uneven(comm):
    layer = dpar.MultiNodeBatchNormalization(3, comm, device=comm.device)
    x = torch.randn(2 * comm.rank, 3, device=comm.device, requires_grad=True)
    group = comm._group
    mover = (group.nccl, "sum") if group.nccl else (group.shm, "post")
    with (
        mock.patch.object(*mover, wraps=getattr(*mover)) as sums,
        mock.patch.object(comm._group.host, "allgather") as allgather,
    ):
        layer(x).sum().backward()
    assert [call.args[0].nbytes for call in sums.call_args_list] == [32 * 3 + 8, 8 * 3]
    allgather.assert_not_called()


def counted(function, *arguments):
    """The result, and on the simulated GPU the operations and host synchronisations it took."""
    now = counts.current
    before = now.operations, now.host_synchronisations
    result = function(*arguments)
    return result, (now.operations - before[0], now.host_synchronisations - before[1])


def torchs_backward(comm, x, weight, gradient):
    """The input's gradient from SyncBatchNorm, and its cost. Every rank has the same `x`."""
    variance, mean = torch.var_mean(rows(x).float(), 0, correction=0)
    sizes = torch.full((comm.size,), len(rows(x)), dtype=torch.int32, device=comm.device)
    saved = x, weight, mean, (variance + 1e-5).rsqrt(), sizes
    ctx = SimpleNamespace(saved_tensors=saved, process_group=None, needs_input_grad=[True] * 3)
    with mock.patch("torch.distributed.all_reduce", lambda sums, *_, **__: comm.allreduce(sums)):
        (result, *_), cost = counted(SyncBatchNorm.backward, ctx, gradient)
    return result, cost


@topic.case(ranks=[2, 3], only=["nccl"], each=["float32", "float16"])
def five_operations_forward_and_no_more_than_syncbatchnorm_backward(comm, name):
    dtype = getattr(torch, name)
    for layout, momentum in [(torch.contiguous_format, 0.1), (torch.channels_last, None)]:
        layer = dpar.MultiNodeBatchNormalization(3, comm, momentum=momentum, device=comm.device)
        x, gradient = (
            torch.randn(4, 3, 2, 2).to(comm.device, dtype, memory_format=layout) for _ in range(2)
        )
        expected, torchs = torchs_backward(comm, x, layer.weight.detach(), gradient)
        leaves = x.requires_grad_(), *layer.parameters()
        output, forward = counted(layer, x)
        (actual, *_), backward = counted(torch.autograd.grad, output, leaves, gradient)
        # In 16 bits, torch rounds its sums.
        oracle.assert_close(actual, expected, 16 * torch.finfo(dtype).eps)
        if simulated_gpu.is_on():
            assert (forward, backward, torchs) == ((5, 0), (4, 0), (4, 0))


@topic.case(ranks=[2, 3], only=["nccl"])
def global_mean_takes_four_operations_forward_and_two_backward(comm):
    total, one = (torch.ones((), device=comm.device) for _ in range(2))
    mean, forward = counted(dpar.global_mean, total.requires_grad_(), 4, comm)
    (gradient,), backward = counted(torch.autograd.grad, mean, total, one)
    assert (mean.item(), gradient.item()) == (0.25, 0.25)
    if simulated_gpu.is_on():
        assert (forward, backward) == ((4, 0), (2, 0))


@topic.case(only=[])
def the_host_never_waits_for_the_gpu(comm):
    """Calls the function itself, which the layer bypasses on one rank."""
    x = torch.randn(4, 3, 2, device=comm.device, requires_grad=True)
    running = torch.ones(2, 3, device=comm.device)
    weight, bias = (torch.ones(3, device=comm.device, requires_grad=True) for _ in range(2))
    for mode in ("default", "error" if comm.backend == "nccl" else "default"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            output = batch_norm_function.global_batch_norm(
                comm._group, "layer", x, *running, weight, bias, 0.1, 1e-5
            )
            output.square().sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(output, F.batch_norm(x, None, None, weight, bias, training=True))


@topic.case(**FEW)
def autocast_keeps_float32_statistics(comm):
    job = Parallel(comm)
    model = job.place(normed_mlp(), torch.float32)
    optimizer, seen = job.wrap(sgd(model)), []
    model[1].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    with torch.autocast(torch.device(comm.device).type, torch.bfloat16):
        job.train(model, optimizer, 1, dtype=torch.float32)
    assert seen[0].dtype == torch.bfloat16
    whole = torch.cat(comm.allgather_object(seen[0].float().cpu()))
    torch.testing.assert_close(model[1].running_mean.cpu(), whole.mean(0) / 10)
    assert math.isfinite(model[0].weight.sum().item())
    oracle.assert_identical_on_all_ranks(comm, model)


@topic.case(ranks=[2, 3, 4])
def a_layer_skipped_on_one_rank_shows_both_sides(comm):
    layers = {"first": nn.BatchNorm1d(3), "second": nn.BatchNorm1d(3)}
    model = Parallel(comm).place(nn.ModuleDict(layers), torch.float32)
    both_sides = r"rank 0 on .*: batch norm 'first'.*\n  rank 1 on .*: batch norm 'second'"
    with pytest.raises(MismatchError, match=both_sides):
        model["second" if comm.rank == 1 else "first"](torch.ones(2, 3, device=comm.device))


@topic.case(**ONCE)
def misuse_is_named(comm):
    layer = dpar.MultiNodeBatchNormalization(3, comm, device=comm.device)
    with pytest.raises(ValueError, match="has 3 channels, not 4"):
        layer(torch.ones(2, 4, device=comm.device))
    with pytest.raises(ValueError, match="at least 2D input"):
        layer(torch.ones(3, device=comm.device))
    with pytest.raises(RuntimeError, match="is on meta, its input on"):
        layer.to("meta")(torch.ones(2, 3, device=comm.device))
    with pytest.raises(TypeError, match="create_communicator"):
        dpar.MultiNodeBatchNormalization(3, 1e-5)
