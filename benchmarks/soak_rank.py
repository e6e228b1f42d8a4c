"""A rank of the soak run: the train command, which can be told to kill itself in a given phase.

Some phases last a millisecond, which is too short to hit from another process.
"""

import json
import os
import random
import shutil
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

import dpar.train.__main__
from dpar.checkpoint.checkpointer import Checkpointer
from dpar.checkpoint.saving import Save

# Inner phases first. Each has the function that it is, and about how many seconds that takes.
PHASES: dict[str, tuple[Any, str, float]] = {
    "clean-up": (shutil, "rmtree", 0.002),
    "a save's pause": (Checkpointer, "save", 0.02),
    "a save's background work": (Save, "_finish", 0.06),
    "a restore": (Checkpointer, "restore", 0.06),
}
ORDER = "DPAR_SOAK_ORDER"
_running: set[str] = set()


def model() -> nn.Module:
    """Large enough for both ranks to write files, and for the frozen layer to get its own."""
    frozen = nn.Linear(512, 1024).requires_grad_(False)
    first = nn.Flatten(), nn.Linear(64, 512), nn.BatchNorm1d(512), nn.ReLU(), frozen, nn.ReLU()
    return nn.Sequential(*first, nn.Dropout(0.2), nn.Linear(1024, 768), nn.Linear(768, 8))


def _watched(phase: str, function: Callable[..., Any], order: dict[str, Any]) -> Any:
    chance = random.Random(order["seed"])

    def die() -> None:
        now = next((each for each in PHASES if each in _running), "training")
        if now == phase or phase == "a restore":  # A restore does not come again.
            Path(order["report"]).write_text(now)
            os.kill(os.getpid(), signal.SIGKILL)

    def wrapper(*arguments: Any, **options: Any) -> Any:
        if phase == order["phase"] and (phase == "a restore" or chance.random() < 0.5):
            threading.Timer(chance.uniform(0, PHASES[phase][2]), die).start()
        # Removing a folder that has been published, and so is not there, is no clean-up.
        if phase != "clean-up" or os.path.exists(arguments[0]):
            _running.add(phase)
        try:
            return function(*arguments, **options)
        finally:
            _running.discard(phase)

    return wrapper


if __name__ == "__main__":
    order = json.loads(os.environ.get(ORDER, "{}"))
    if str(order.get("rank")) == os.environ["PMI_RANK"]:
        for phase, (owner, name, _) in PHASES.items():
            setattr(owner, name, _watched(phase, getattr(owner, name), order))
    dpar.train.__main__.main()
