"""Tells a stream of samples, which dpar cuts into batches, from a stream of ready batches."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from dpar.train.components import data_takes
from dpar.train.config import Config
from dpar.train.objectives import inputs_and_target


def declared_kind(config: Config, stream: Any) -> str:
    """It is "samples" or "batches", or "auto" if only the stream's first item can tell."""
    kind = config.loader.stream
    if kind == "samples" and (data_takes(config, "rank") or isinstance(stream, DataLoader)):
        raise config.error(
            "loader.stream",
            "every rank reads the whole of a stream of samples, so the data function cannot take "
            "`rank` or return a DataLoader. Change it, or set this to batches.",
        )
    makes_batches = data_takes(config, "rank") or data_takes(config, "batch_size")
    if kind == "auto" and (makes_batches or isinstance(stream, DataLoader)):
        return "batches"
    return kind


def require_sample(config: Config, item: Any) -> None:
    """Only a sample has a single label, unless a loss of the user's own takes one for a batch."""
    _, target = inputs_and_target(item)
    if target is None or getattr(target, "ndim", 0) > 0 or ":" in config.loss.name:
        raise config.error(
            "loader.stream",
            "dpar cannot tell what each item of the data stream is. If it is one sample, set "
            "`loader.stream: samples`. If it is a ready batch, set `loader.stream: batches`.",
        )


class Reopened(IterableDataset[Any]):
    """A generator runs only once, so this builds a new one for each pass."""

    def __init__(self, build: Callable[[], Iterator[Any]]) -> None:
        self._build = build

    def __iter__(self) -> Iterator[Any]:
        return self._build()
