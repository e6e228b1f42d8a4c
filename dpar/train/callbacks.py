"""The user's callbacks, and the view of the run that they get."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from dpar import Checkpointer, Communicator
from dpar.train.config import Component, Config
from dpar.train.config.arguments import call
from dpar.train.config.lookup import find
from dpar.train.config.messages import suggest
from dpar.train.config.signatures import parameters_of
from dpar.train.mlflow_logger import MlflowLogger
from dpar.util.seeding import random_state_kept, seed_all

HOOKS = {
    "on_start": ["run"],
    "on_step": ["run"],
    "on_evaluation": ["run", "metrics"],
    "on_end": ["run"],
}
CALLBACKS: dict[str, Callable[..., Any]] = {"mlflow": MlflowLogger}


@dataclass
class Run:
    """What a callback is given."""

    step: int  # Steps done.
    epoch: int  # The one that the latest step belongs to, from 1.
    model: nn.Module
    optimizer: Optimizer
    comm: Communicator
    output: Path
    config: dict[str, Any]
    stop: Callable[[], None]  # Ends the run after this step. One rank's call is enough.


class Callbacks:
    """Those of `config`, in its order."""

    def __init__(self, config: Config) -> None:
        self._seed = config.seed
        self._callbacks = [_build(component) for component in config.callbacks]
        self._is_stopping = False

    def ask_to_stop(self) -> None:
        self._is_stopping = True

    def have(self, hook: str) -> bool:
        return any(hasattr(each, hook) for each in self._callbacks)

    def call(self, hook: str, run: Run, *arguments: dict[str, Any]) -> bool:
        """Call each one's `hook`, and return whether any rank has asked to stop. Collective."""
        comm = run.comm

        def call_each() -> None:
            for each in self._callbacks:
                if hasattr(each, hook):
                    getattr(each, hook)(run, *map(dict, arguments))

        # What they draw is the same on all ranks and after a resume, and shifts no dropout mask.
        with random_state_kept(comm.device):
            seed_all(comm.device, self._seed, hook, run.step)
            comm.together(f"the callbacks' {hook}", call_each)
        return bool(comm.allreduce(np.array(self._is_stopping), "max"))

    def state_dict(self) -> dict[int, Any]:
        return {index: each.state_dict() for index, each in self._with_state()}

    def load_state_dict(self, states: dict[int, Any]) -> None:
        for index, each in self._with_state():
            if index in states:
                each.load_state_dict(states[index])

    def _with_state(self) -> Sequence[tuple[int, Any]]:
        return [(i, each) for i, each in enumerate(self._callbacks) if hasattr(each, "state_dict")]


def _build(component: Component) -> Any:
    factory = find(component, CALLBACKS)
    form = f"A callback is a class with any of the methods {', '.join(HOOKS)}."
    if next(iter(parameters_of(factory)), None) == "run" and "run" not in component.options:
        raise component.error(f"{component.name} is called once, to make the callback. {form}")
    callback = call(component, factory)
    hooks = [n for n in dir(callback) if n.startswith("on_") and callable(getattr(callback, n))]
    for name in hooks:
        if name not in HOOKS:
            raise component.error(f"dpar never calls {name}. {suggest(name, HOOKS, 'hooks')}")
        if not _accepts(getattr(callback, name), len(HOOKS[name])):
            raise component.error(f"define it as {name}(self, {', '.join(HOOKS[name])}).")
    if not hooks:
        raise component.error(f"{component.name} has no hook. {form}")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise component.error("to resume, it needs both state_dict and load_state_dict.")
    if hasattr(callback, "state_dict"):
        try:
            Checkpointer.require_savable(state={"dict": callback.state_dict()})
        except TypeError as error:
            raise component.error(str(error)) from None
        except AttributeError as error:
            raise component.error(
                f"state_dict() fails before on_start ({error}), and on a resume load_state_dict() "
                "comes before it too. Give the state a first value in __init__."
            ) from None
    return callback


def _accepts(method: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(method).bind(*[None] * arguments)
    except TypeError:
        return False
    return True
