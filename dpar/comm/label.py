"""What the ranks must have in common when they average gradients, beyond the tensors."""

from collections.abc import Iterable, Mapping
from operator import methodcaller

from dpar.comm.group import Group


class StepLabel:
    """Describes the running step, for the check that opens an exchange. Get it with `group.shared`.

    It shows up ranks that are on different batches, or whose schedulers were fed local losses.
    """

    def __init__(self, group: Group) -> None:
        self.steps = 0
        self._rates = self._batch = ""
        self.has_optimizer = False  # One has been wrapped, so the program is one that trains.

    def note_rates(self, param_groups: Iterable[Mapping[str, object]]) -> None:
        rates = map(methodcaller("get", "lr"), param_groups)
        distinct = {f"{rate:.12g}": None for rate in rates if isinstance(rate, float)}
        self._rates = f" (last lr {', '.join(distinct)})" if distinct else ""

    def note_batch(self, batch: str) -> str:
        """Return the batch that was noted before."""
        before, self._batch = self._batch, batch
        return before

    def forget_batch(self, batch: str, before: str = "") -> None:
        """Does nothing if another loader has noted a batch since."""
        if self._batch == batch:
            self._batch = before

    def __str__(self) -> str:
        batch = f" ({self._batch})" if self._batch else ""
        return f"update {self.steps + 1}{self._rates}{batch}"
