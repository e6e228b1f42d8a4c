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
    """The step, the metrics of the finished epochs, and the sums of the running one."""

    step: int = 0
    metrics: str = ""  # metrics.jsonl, as text so that a long run stays cheap to save.
    skipped_in_a_row: int = 0
    # The running epoch.
    steps: int = 0
    skipped: int = 0
    samples: int = 0
    sums: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.rows: list[Row] = [json.loads(line) for line in self.metrics.splitlines()]

    @property
    def epoch(self) -> int:
        return len(self.rows)

    def add(self, result: StepResult) -> None:
        self.step += 1
        self.steps += 1
        self.samples += result.samples
        self.skipped += not result.applied
        self.skipped_in_a_row = 0 if result.applied else self.skipped_in_a_row + 1
        if result.applied:
            self.sums = [a + b for a, b in zip_longest(self.sums, result.sums, fillvalue=0.0)]

    def finish_epoch(self, row: Row) -> None:
        """JSON has no NaN, so a value that is not finite becomes null."""
        finite = {
            key: value if value is None or math.isfinite(value) else None
            for key, value in row.items()
        }
        self.rows.append(finite)
        self.metrics += json.dumps(finite) + "\n"
        self.restart_epoch()

    def restart_epoch(self) -> None:
        self.steps, self.skipped, self.samples, self.sums = 0, 0, 0, []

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
        vars(self).update(state)
        self.__post_init__()
