"""One training step with fused AdamW, done in each of the ways that are compared."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import dpar
from benchmarks.workloads import Workload
from dpar import Communicator
from dpar.communicator import group_of
from dpar.sync.exchange import Exchange
from dpar.sync.reducer import Reducer

FLOOR = "no communication"
ADAMW: dict[str, Any] = {"lr": 1e-4, "fused": True}


class Plain:
    """The floor: each rank trains alone."""

    works_between_steps = False  # Whether a transfer may outlast the step that started it.

    def __init__(self, workload: Workload, comm: Communicator) -> None:
        self.comm, self.model = comm, workload.fresh_model(comm.device)
        self.forward: Callable[[Tensor], Tensor] = self.model
        self.optimizer: Any = torch.optim.AdamW(workload.parameter_groups(self.model), **ADAMW)
        self.x, self.y = workload.batch(comm.rank, comm.device)

    def __call__(self) -> None:
        self.optimizer.zero_grad()
        self.backward()
        self.optimizer.step()

    def backward(self) -> None:
        F.cross_entropy(self.forward(self.x), self.y).backward()

    def drain(self) -> None:
        """Let such a transfer end, to keep it off the next contender's turn."""


class Meetings(Plain):
    """Sends nothing, but has an empty hook for each gradient and meets the others where dpar does.

    That is for the loss, for the gradients, and twice for each batch-norm layer.
    """

    def __init__(self, workload: Workload, comm: Communicator) -> None:
        super().__init__(workload, comm)
        for parameter in self.model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda _: None)
        for layer in self.model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_hook(lambda *_: comm.barrier())
                layer.weight.register_post_accumulate_grad_hook(lambda _: comm.barrier())

    def backward(self) -> None:
        loss = F.cross_entropy(self.forward(self.x), self.y)
        self.comm.barrier()
        loss.backward()
        self.comm.barrier()


class PlainMpi(Plain):
    """One MPI_Allreduce of a flat buffer, after backward."""

    def __init__(self, workload: Workload, comm: Communicator) -> None:
        super().__init__(workload, comm)
        self.sizes = [each.numel() for each in self.model.parameters()]
        self.flat = torch.empty(sum(self.sizes))

    def backward(self) -> None:
        from mpi4py import MPI

        (F.cross_entropy(self.forward(self.x), self.y) / self.comm.size).backward()
        gradients = [p.grad.view(-1) for p in self.model.parameters() if p.grad is not None]
        torch.cat(gradients, out=self.flat)
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, self.flat.numpy())
        torch.split_with_sizes_copy(self.flat, self.sizes, out=gradients)


class Ddp(Plain):
    def __init__(
        self,
        workload: Workload,
        comm: Communicator,
        zero: bool = False,
        sync_batchnorm: bool = False,
        hook: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(workload, comm)
        if sync_batchnorm:
            self.model = _with_sync_batchnorm(self.model)
        self.forward = ddp = DistributedDataParallel(self.model, broadcast_buffers=False, **options)
        if hook is not None:
            ddp.register_comm_hook(None, hook)
        if zero:
            groups = workload.parameter_groups(self.model)
            self.optimizer = ZeroRedundancyOptimizer(
                groups, torch.optim.AdamW, parameters_as_bucket_view=True, **ADAMW
            )


class Dpar(Plain):
    """It has a reducer of its own, as it would if it were the only model in the job.

    With a shared one, each contender would pay for the others' tensors and options. A communicator
    for each is no way out: beside a second one, NCCL's transfers do not overlap with backward.
    """

    def __init__(
        self, workload: Workload, comm: Communicator, sync_batchnorm: bool = False, **options: Any
    ) -> None:
        super().__init__(workload, comm)
        self._group = group_of(comm)
        self._reducer = self._group._shared[Reducer] = Reducer(self._group)
        self.works_between_steps = bool(options.keys() & {"double_buffering", "shard_gradients"})
        if sync_batchnorm:
            dpar.convert_batchnorm(self.model, comm)
        dpar.create_multi_node_optimizer(self.optimizer, comm, model=self.model, **options)

    def __call__(self) -> None:
        self._group._shared[Reducer] = self._reducer
        if self._group._early_buckets is not (plan := self._reducer._plan):
            self._group.begin_step(plan, plan.key)
        super().__call__()

    def drain(self) -> None:
        self._group.shared(Exchange).drain()

    def backward(self) -> None:
        total = F.cross_entropy(self.forward(self.x), self.y, reduction="sum")
        dpar.global_mean(total, len(self.y), self.comm).backward()


def compiled(
    make: Callable[..., Plain], workload: Workload, comm: Communicator, mode: str | None = None
) -> Plain:
    """The contender that `make` gives, with its forward under torch.compile."""

    # A class for each contender, or all would reuse the graph that was compiled for the first.
    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = workload.model()

        def forward(self, x: Tensor) -> Tensor:
            return self.inner(x)

    contender = make(workload._replace(model=Model), comm)
    contender.forward = torch.compile(contender.forward, mode=mode)
    return contender


def ddp_settings() -> dict[str, Callable[..., Plain]]:
    view: dict[str, Any] = {"gradient_as_bucket_view": True}
    settings: dict[str, dict[str, Any]] = {
        "DDP": {},
        "DDP view": view,
        "DDP view, static": {**view, "static_graph": True},
        "DDP view, 4 MB buckets": {**view, "bucket_cap_mb": 4},
        "DDP view, ZeRO": {**view, "zero": True},
    }
    if "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters:
        settings["DDP view, batched"] = {**view, "batched_grad_copy": True}
        settings["DDP view, batched, static"] = {
            **settings["DDP view, batched"],
            "static_graph": True,
        }
    return {name: partial(Ddp, **options) for name, options in settings.items()}


class _AlwaysSynchronised(nn.SyncBatchNorm):
    """On one rank SyncBatchNorm becomes plain batch norm, which is not what is being compared."""

    def forward(self, input: Tensor) -> Tensor:
        from torch.nn.modules._functions import SyncBatchNorm

        state = (self.weight, self.bias, self.running_mean, self.running_var)
        return SyncBatchNorm.apply(
            input, *state, self.eps, self.momentum, torch.distributed.group.WORLD, 1
        )


def _with_sync_batchnorm(model: nn.Module) -> nn.Module:
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm) and torch.distributed.get_world_size() == 1:
            module.__class__ = _AlwaysSynchronised
    return model
