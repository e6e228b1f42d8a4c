"""How far a run has come. All of it goes into each checkpoint."""

import json
import math
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from typing import Any

from dpar.train.config import Config
from dpar.train.step import StepResult

Row = dict[str, Any]


@dataclass
class Progress:
    """The step and the epoch, a row for each evaluation, and the sums for the next row."""

    step: int = 0
    epoch: int = 0  # Those that are finished.
    epoch_steps: int = 0
    epoch_samples: int = 0
    metrics: str = ""  # metrics.jsonl, as text so that a long run stays cheap to save.
    skipped_in_a_row: int = 0
    is_stopped_by_callback: bool = False
    is_before_on_step: bool = False  # Only in some checkpoints that earlier releases wrote.
    # Since the last row. An evaluation can be due only if `steps` is above 0.
    steps: int = 0
    skipped: int = 0
    samples: int = 0
    sums: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rows: list[Row] = [json.loads(line) for line in self.metrics.splitlines()]

    @property
    def epoch_of_last_step(self) -> int:
        """From 1."""
        return max(1, self.epoch + bool(self.epoch_steps))

    def add(self, result: StepResult) -> None:
        self.step += 1
        self.steps += 1
        self.epoch_steps += 1
        self.samples += result.samples
        self.epoch_samples += result.samples
        self.skipped += not result.applied
        self.skipped_in_a_row = 0 if result.applied else self.skipped_in_a_row + 1
        if result.applied:
            self.sums = [a + b for a, b in zip_longest(self.sums, result.sums, fillvalue=0.0)]

    def add_row(self, row: Row) -> None:
        """JSON has no NaN, so a value that is not finite becomes null."""
        finite = {
            key: value if value is None or math.isfinite(value) else None
            for key, value in row.items()
        }
        self.rows.append(finite)
        self.metrics += json.dumps(finite) + "\n"
        self.restart_row()

    def restart_row(self) -> None:
        self.steps, self.skipped, self.samples, self.sums = 0, 0, 0, []

    def start_epoch(self, epoch: int) -> None:
        self.epoch, self.epoch_steps, self.epoch_samples = epoch, 0, 0

    def is_at_limit(self, config: Config) -> bool:
        """Whether `epochs` or `max_steps` are done."""
        limits = (self.epoch, config.epochs), (self.step, config.max_steps)
        return any(limit is not None and done >= limit for done, limit in limits)

    def has_stalled(self, config: Config) -> bool:
        """Whether early stopping's patience has run out."""
        if config.early_stopping is None:
            return False
        sign = 1 if config.best.mode == "min" else -1
        best, waited = float("inf"), 0
        for row in self.rows:
            value = row.get(config.best.metric)
            if value is not None and sign * value < best - config.early_stopping.min_delta:
                best, waited = sign * value, 0
            else:
                waited += 1
        return waited >= max(1, config.early_stopping.patience_epochs)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "epoch" not in state:  # Saved by a release that had one row for each epoch.
            self.epoch = state["metrics"].count("\n")
            self.epoch_steps, self.epoch_samples = state["steps"], state.get("samples", 0)
        vars(self).update(state)
        self.__post_init__()
