"""Lets a restored loop finish an epoch whose scheduler step is still to come."""

from collections.abc import Collection
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from dpar.data.loader import Loader
from dpar.util.torch_private import unchained


def keep_unfinished_epochs(restored: Collection[Any]) -> None:
    """A loader that was saved after an epoch's last batch would go on with the next epoch.

    That skips the `scheduler.step()` after the inner loop, so this keeps the epoch's empty pass.
    """
    outer = (each for each in restored if isinstance(each, LRScheduler))
    schedulers = [each for scheduler in outer for each in unchained(scheduler)]
    steps = [each.last_epoch for each in schedulers if hasattr(each, "last_epoch")]
    for loader in restored:
        if steps and isinstance(loader, Loader):
            epoch = loader.state_dict()["epoch"]
            if min(steps) <= epoch:
                loader.epoch = epoch
