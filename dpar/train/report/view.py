"""The events of a run. A view overrides those that it shows."""

from dataclasses import dataclass

from dpar.train.progress import Row
from dpar.train.timing import Split


@dataclass(frozen=True)
class Snapshot:
    """Where the run stands, with the loss and the rate of its latest steps."""

    epoch: int  # The running one, from 1.
    step: int
    total_steps: int | None
    loss: float
    lr: float
    samples_per_s: float
    seconds_left: float | None
    skipped_steps: int


class View:
    """One way of reporting a run."""

    def progress(self, snapshot: Snapshot) -> None:
        """A few times a second at most, while training."""

    def evaluating(self) -> None:
        """After each validation batch."""

    def timing(self, step: int, split: Split) -> None:
        """Every hundred steps, and after each evaluation."""

    def row(self, row: Row) -> None:
        """A new row of metrics.jsonl."""

    def notice(self, text: str) -> None:
        """Something that the user should know of."""

    def end(self, state: str, text: str) -> None:
        """`state` is finished, stopped or failed."""
