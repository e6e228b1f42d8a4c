"""Tells a stream of samples, which dpar cuts into batches, from a stream of ready batches."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from dpar.train.components import data_takes
from dpar.train.config import Config
from dpar.train.objectives import inputs_and_target
from dpar.util.batches import is_map_style, tensors_in


def may_hold_samples(config: Config, data: Any) -> bool:
    """Whether `data` is a stream that `holds_samples` must read from."""
    if data is None or is_map_style(data) or isinstance(data, DataLoader):
        return False
    if config.loader.stream != "auto":
        return config.loader.stream == "samples"
    makes_batches = data_takes(config, "rank") or data_takes(config, "batch_size")
    return isinstance(data, IterableDataset) and not makes_batches


def holds_samples(config: Config, stream: Any, *, speaks: bool) -> bool:
    """Reads the stream's first item, so the caller must build it again."""
    if config.loader.stream == "samples":
        if data_takes(config, "rank"):
            raise config.error(
                "loader.stream",
                "every rank reads the whole of a stream of samples, so the data function cannot "
                "take `rank`. Remove that parameter, or set this to batches.",
            )
        return True
    for item in islice(stream, 1):
        _, target = inputs_and_target(item)
        # A loss of the user's own may take one label for a whole batch.
        if target is not None and not getattr(target, "ndim", 0) and ":" not in config.loss.name:
            return True
        rows = next((len(each) for each in tensors_in(item) if each.ndim), None)
        if speaks and rows != config.batch_size:
            warn(
                "each item of the data stream is taken as a ready batch, and batch_size is not "
                "used. If each is one sample, set `loader.stream: samples`; if not, `batches`."
            )
    return False


class Reopened(IterableDataset[Any]):
    """A generator runs only once, so this builds a new one for each pass."""

    def __init__(self, build: Callable[[], Iterator[Any]]) -> None:
        self._build = build

    def __iter__(self) -> Iterator[Any]:
        return self._build()
