"""The state behind a wrapped optimizer, and the methods that replace the optimizer's own."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.comm.communicator import Communicator
from dpar.errors import JobError
from dpar.nn.batch_norm import name_layers
from dpar.nn.collectives import Span
from dpar.nn.gradients.double_buffer import DoubleBuffer
from dpar.nn.gradients.reducer import Reducer
from dpar.nn.gradients.tracked import Tracked
from dpar.nn.mean import global_mean
from dpar.nn.replicas import (
    copy_from_rank_0,
    load_optimizer_state,
    require_same,
    require_supported_layers,
)
from dpar.nn.sharding import Sharding
from dpar.nn.torch_private import map_tensors, step_within

_IN_FLIGHT = "dpar_stale_gradients"


class Wrapper:
    """Each public method takes the optimizer's own method first, and then its arguments."""

    def __init__(
        self,
        optimizer: Optimizer,
        comm: Communicator,
        model: nn.Module | None,
        wire_dtype: np.dtype | None,
        shard: bool,
        double_buffering: bool,
    ) -> None:
        self._optimizer, self._comm, self._model = optimizer, comm, model
        self._channel, self._wire_dtype = comm._channel, wire_dtype
        self._reducer = Reducer.of(self._channel)
        self._serial = self._reducer.optimizers = self._reducer.optimizers + 1
        self._exchanges_at_last_step = self._reducer.exchanges
        self._stale = DoubleBuffer(self._channel) if double_buffering else None
        self._swapped = False
        self._sharding: Sharding | None = None
        self._tracked: dict[Tensor, Tracked] = {}
        self._members: list[Tracked] = []
        self._member_ids: list[int] = []
        self._bystanders: list[Tracked] = []

        if model is not None:
            require_supported_layers(model)
            name_layers(model)
            others = {**dict(model.named_parameters()), **dict(model.named_buffers())}
            optimized = set(self._parameters())
            copy_from_rank_0(comm, {name: t for name, t in others.items() if t not in optimized})
        self._adopt_new_parameters()
        if model is not None and not double_buffering:
            # Clipping over model.parameters() reads gradients that no optimizer applies.
            named = model.named_parameters()
            self._bystanders = [
                self._reducer.track(p, n) for n, p in named if p not in self._tracked
            ]
        self._share_state(f"shard={shard}, double_buffering={double_buffering}")
        if shard:
            self._sharding = Sharding(optimizer, self._channel)
            self._sharding.adopt(self._parameters())

    @property
    def holds_a_share(self) -> bool:
        return self._sharding is not None

    @torch.compiler.disable
    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._adopt_new_parameters()
        if self._stale is not None and hasattr(self._optimizer, "found_inf"):
            raise JobError(
                "GradScaler cannot work with double_buffering, which shows it only this rank's "
                "gradients. Use bf16, which needs no scaling, or turn double_buffering off."
            )
        closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
        if closure is None:
            self.prepare_gradients()
            result = self._update(step, *args, **kwargs)
        elif self._sharding is None and self._stale is None:
            if "closure" in kwargs:
                kwargs["closure"] = lambda: self._evaluate(closure)
            else:
                args = (lambda: self._evaluate(closure), *args[1:])
            result = step(*args, **kwargs)
        else:
            with torch.enable_grad():
                result = self._evaluate(closure)
            kwargs.pop("closure", None)
            self._update(step, **kwargs)
        self._forget_gradients()
        self._exchanges_at_last_step = self._reducer.exchanges
        self._reducer.note_step(self._optimizer)
        self._channel.journal.step = max(self._channel.journal.step, 1) + 1
        return result

    def prepare_gradients(self) -> None:
        """Put in `.grad` what the next step will apply. The trainer calls this before it clips."""
        if self._stale is None:
            exchanged = self._reducer.exchanges != self._exchanges_at_last_step
            self._reducer.settle(self._members, exchanged)
        elif not self._swapped:
            with Span(self._channel, "gradient exchange"):
                self._stale.swap()
            self._swapped = True

    def no_sync(self) -> AbstractContextManager[None]:
        if self._stale is not None:
            return nullcontext()
        unowned = [each for each in self._bystanders if not each.optimizer]
        return self._reducer.paused(self._members + unowned)

    @torch.compiler.disable
    def zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        zero_grad(*args, **kwargs)
        self._adopt_new_parameters()
        self._forget_gradients()

    def add_param_group(self, add: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        add(*args, **kwargs)
        self._adopt_new_parameters()

    def state_dict(self, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        result = state_dict()
        if self._sharding is not None:
            result["state"] = self._sharding.whole_state(result["state"])
        if self._stale is not None:
            arrived = self._stale.arrived()
            result[_IN_FLIGHT] = {
                index: arrived[each].clone()
                for index, each in enumerate(self._members)
                if each in arrived
            }
        return result

    def load_state_dict(self, load: Callable[..., None], state_dict: dict[str, Any]) -> None:
        load(state_dict)
        if self._sharding is not None:
            self._sharding.drop_foreign_state(self._parameters())
        if self._stale is not None:
            saved = state_dict.get(_IN_FLIGHT, {})
            self._stale.restore({self._members[index]: saved[index].clone() for index in saved})

    def _update(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._sharding is None:
            return step(*args, **kwargs)
        return step_within(self._sharding.own_share_only, self._optimizer, step, args, kwargs)

    def _forget_gradients(self) -> None:
        """Whatever is in `.grad` at the next step may have been written there by hand."""
        self._swapped = False
        for each in self._members:
            each.local, each.global_gradient, each.seal = False, None, None

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """LBFGS branches on the loss, so every rank must see the same one."""
        self._exchanges_at_last_step = self._reducer.exchanges
        loss = closure()
        self.prepare_gradients()
        if loss is None:
            return None
        with torch.no_grad():
            mean = global_mean(loss, 1, self._comm)
        return mean if isinstance(loss, Tensor) else mean.item()

    def _parameters(self) -> list[Tensor]:
        return [each for group in self._optimizer.param_groups for each in group["params"]]

    def _adopt_new_parameters(self) -> None:
        parameters = self._parameters()
        ids = list(map(id, parameters))
        if ids == self._member_ids:
            return
        known: dict[Tensor, str] = {}
        if self._model is not None:
            known.update((parameter, name) for name, parameter in self._model.named_parameters())
        for group in self._optimizer.param_groups:
            known.update(zip(group["params"], group.get("param_names", ()), strict=False))
        new = {
            parameter: known.get(parameter, f"parameter {index}")
            for index, parameter in enumerate(parameters)
            if parameter not in self._tracked
        }
        if len(set(new.values())) < len(new):
            new = {p: f"{name} ({index})" for index, (p, name) in enumerate(new.items())}
        copy_from_rank_0(self._comm, {name: parameter for parameter, name in new.items()})
        for parameter, name in new.items():
            tracked = self._tracked[parameter] = (self._stale or self._reducer).track(
                parameter, name
            )
            tracked.optimizer, tracked.wire_dtype, tracked.form = (
                self._serial,
                self._wire_dtype,
                None,
            )
        if self._sharding is not None:
            self._sharding.adopt(list(new))
        self._members, self._member_ids = [self._tracked[each] for each in parameters], ids

    def _share_state(self, options: str) -> None:
        """A program may have loaded a saved state on rank 0 alone."""
        optimizer, channel = self._optimizer, self._channel
        if any(channel.begin("wrapping an optimizer", len(optimizer.state))):
            state = channel.broadcast_object(
                map_tensors(Tensor.cpu, optimizer.state_dict()) if channel.rank == 0 else None
            )
            if channel.rank != 0:
                load_optimizer_state(optimizer, state)
        settings = [
            f"{key} is {value} in group {index}"
            for index, group in enumerate(optimizer.param_groups)
            for key, value in sorted(group.items())
            if isinstance(value, int | float | str | tuple)
        ]
        require_same(
            channel,
            "the optimizer",
            [f"{type(optimizer).__name__} with {options}", *settings],
            "Give every rank the same settings.",
        )
