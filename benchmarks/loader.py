"""The loader's own cost for each sample: its time above reading and collating by hand."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

import dpar
from benchmarks.timing import Row, interleave
from dpar import Communicator

_BATCHES, _BATCH_A_RANK = 40, 64


class _Samples:
    """A plain map-style data set, which adds to each sample what `draw` gives."""

    def __init__(self, rows: list[tuple[Tensor, int]], draw: Callable[[], float]) -> None:
        self._rows, self._draw = rows, draw

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int, float]:
        return *self._rows[index], self._draw()


def _from_torch() -> float:
    return torch.rand(()).item()


def _from_all() -> float:
    return _from_torch() + np.random.random() + random.random()


def measure(comm: Communicator, rounds: int, only: list[str]) -> Iterator[Row]:
    samples = _BATCHES * _BATCH_A_RANK
    rows = [(row, index) for index, row in enumerate(torch.zeros(samples * comm.size, 16))]
    datasets: dict[str, Any] = {
        "a list": rows,
        "draws nothing": _Samples(rows, lambda: 1.0),
        "draws from torch": _Samples(rows, _from_torch),
        "draws from all three": _Samples(rows, _from_all),
    }
    own = np.arange(len(rows)).reshape(_BATCHES, comm.size, -1)[:, comm.rank].tolist()
    for name in only or datasets:
        loader = dpar.create_loader(datasets[name], comm, _BATCH_A_RANK * comm.size)
        if [batch[1].tolist() for batch in loader] != own:
            raise AssertionError(f"the loader reads other samples of {name} than the loop does")
        passes = {"hand": partial(_by_hand, datasets[name], own), "loader": partial(list, loader)}
        times = interleave(comm, passes, 3 * rounds)
        hand_us, loader_us = (1000 * times[each] / samples for each in passes)
        low, median, high = np.percentile(loader_us - hand_us, [25, 50, 75]).tolist()
        yield {
            "data set": name,
            "by_hand_us": float(np.median(hand_us)),
            "loader_us": float(np.median(loader_us)),
            "own_cost_us": median,
            "quartiles_us": [low, high],
        }


def _by_hand(dataset: Any, batches: list[list[int]]) -> list[Any]:
    return [default_collate([dataset[index] for index in batch]) for batch in batches]
