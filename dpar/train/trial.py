"""Finds at start-up what would otherwise fail at the end of an epoch, or at the first save."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dpar.checkpoint.encoding import Encoder
from dpar.data.loader import Loader
from dpar.errors import InputError
from dpar.nn.torch_private import BatchNorm

if TYPE_CHECKING:
    from dpar.train.job import Job


def try_one_sample(job: "Job") -> None:
    """Gives lazy layers their sizes, and refuses a batch too small for batch norm."""
    model, loader = job.model, job.train_loader
    lazy = any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()]))
    if not isinstance(loader, Loader):
        if lazy:
            raise job.config.model.error("has lazy layers, which a stream cannot size. Size them.")
        return
    norms = [module for module in model.modules() if isinstance(module, BatchNorm)]
    lone_sample = bool(norms) and loader._smallest_part() == 1
    if not (lazy or lone_sample):
        return

    values_a_channel: list[int] = []

    def note(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        values_a_channel.extend(each[0, 0].numel() for each in inputs[:1])

    hooks = [module.register_forward_pre_hook(note) for module in norms]
    model.eval()
    with torch.no_grad():
        job.measure(loader._first_sample())
    for hook in hooks:
        hook.remove()
    if lone_sample and 1 in values_a_channel:
        raise job.config.error(
            "batch_size",
            f"{len(job.train_data)} samples leave a batch or micro-batch of one, on which batch "
            "norm cannot train. Change it, or set loader.drop_last: true.",
        )


def try_saving(job: "Job") -> None:
    states: dict[str, Any] = {
        "model": {k: v for k, v in job.model.state_dict().items() if not isinstance(v, Tensor)},
        "optimizer": job.optimizer.defaults,
        "scheduler": job.schedule and job.schedule.state_dict(),
    }
    try:
        for name, state in states.items():
            Encoder().encode(state, name)
    except TypeError as error:
        raise InputError(str(error)) from None
