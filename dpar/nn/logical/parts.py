"""dpar.Parts: what a loader gives for each batch, if its communicator has logical ranks."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpar.comm.group import Group
from dpar.comm.label import StepLabel
from dpar.nn.local_buffers import LocalBuffers
from dpar.nn.logical.buffers import CHANGE, PartBuffers
from dpar.nn.logical.gradients import PartGradients
from dpar.nn.logical.ranks import LOOP_OVER_PARTS, LogicalRanks
from dpar.nn.logical.sums import BatchSum, Key
from dpar.util.seeding import random_state_kept, seed_all


class Cut(NamedTuple):
    """How one global batch is cut."""

    sizes: list[int]  # The samples in each part.
    mine: range  # The parts that are this rank's.
    seed: tuple[int, ...]  # Tells this batch from every other.


class Parts:
    """This rank's parts of one global batch. Loop over them, with forward and backward inside.

    Each part has its own random numbers, and sees the buffers that the batch began with. The end
    of the loop is collective: it leaves the batch's gradients and buffers on every rank.

    Attributes:
        samples: The number of samples in the global batch.
        sums: After the loop, the batch's total and count for each call of `global_mean` in a part.
    """

    def __init__(self, group: Group, device: str, cut: Cut, batches: list[Any]) -> None:
        self._group, self._device, self._cut, self._batches = group, device, cut, batches
        self._loops = 0  # Each draws new numbers, as a second forward pass would.
        self.samples = sum(cut.sizes)
        self.sums: list[tuple[Tensor, Tensor]] = []
        self._hint_at_loop(True)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        group, cut, ranks = self._group, self._cut, self._group.shared(LogicalRanks)
        count, self._loops = len(cut.sizes), self._loops + 1

        def room_for(key: Key) -> Tensor:
            return (buffers if key.kind == CHANGE else means).room_for(key)

        self._hint_at_loop(False)
        with ExitStack() as afterwards:
            with (
                ranks.running_parts(count, self.samples, self._device) as means,
                random_state_kept(self._device),
            ):
                with torch.no_grad():
                    buffers = PartBuffers(ranks.models(), group.shared(LocalBuffers).tensors())
                gradients = PartGradients(ranks.parameters())
                afterwards.callback(gradients.close)
                statistics = BatchSum(group, count, room_for)
                gradient_sum = BatchSum(group, count, gradients.room_for)
                for part, batch in zip(cut.mine, self._batches, strict=True):
                    seed_all(self._device, *cut.seed, self._loops, part)
                    try:
                        yield batch
                    finally:  # A loop that is left early leaves the buffers as they were.
                        with torch.no_grad():
                            changes = buffers.take(cut.sizes[part])
                    own_gradients, own_means = gradients.take(), means.take()
                    self._hint_at_loop(not (own_gradients or own_means))
                    gradient_sum.add(part, own_gradients)
                    statistics.add(part, changes | own_means)
                    del own_gradients  # Once added to a sibling's, they can be freed.

            with torch.no_grad():
                label = f"sum of the parts for {group.shared(StepLabel)}"
                # The counts go first, as they decide what the gradients are multiplied by.
                sums = statistics.over_ranks(label, torch.ones((), device=self._device))
                self.sums = means.totals_and_counts(sums)
                summed = gradient_sum.over_ranks(label, means.gradient_factor(sums))
                gradients.put(summed)
                buffers.put(sums, self.samples)
            ranks.has_summed_gradients |= bool(summed)
            self._hint_at_loop(not self.sums)

    def _hint_at_loop(self, looks_unused: bool) -> None:
        """`for x, y in loader` unpacks the parts, and fails in ways that do not say so."""
        is_new = not self._group.shared(LogicalRanks).has_summed_gradients
        self._group.status_record.hint = LOOP_OVER_PARTS if looks_unused and is_new else ""
