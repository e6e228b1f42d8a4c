"""The state behind a wrapped optimizer, and the methods that replace the optimizer's own."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.communicator import Communicator, group_of
from dpar.errors import JobError
from dpar.nn.batch_norm import name_layers
from dpar.nn.logical.gradients import NoReducer
from dpar.nn.mean import global_mean
from dpar.optim.drift import DriftCheck
from dpar.optim.replicas import copy_from_rank_0, copy_optimizer_state, require_supported_layers
from dpar.optim.sharding import Sharding
from dpar.sync.arriving import wait_for_all
from dpar.sync.label import StepLabel
from dpar.sync.reducer import Reducer
from dpar.sync.stale import StaleReducer
from dpar.sync.swapping import allow_swapping
from dpar.sync.tracked import Tracked, TrackedOptimizer
from dpar.util.torch_private import has_step_hooks, step_within

_IN_FLIGHT = "dpar_stale_gradients"
_AVERAGES_AGAIN = "dpar_averages_again"
_IS_STALE = "_dpar_double_buffering"
_ORDER = "dpar_gradient_order"


def has_gradients_in_flight(optimizer: Optimizer) -> bool:
    """Whether it was wrapped with `double_buffering`."""
    return _IS_STALE in vars(optimizer)


class Wrapper:
    """Made by `create_multi_node_optimizer`, from its arguments.

    A method that replaces one of the optimizer's takes that method first, and then its arguments.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        comm: Communicator,
        model: nn.Module | None,
        wire_dtype: np.dtype | None,
        shard: bool,
        shard_gradients: bool,
        double_buffering: bool,
        drift_every_steps: int,
    ) -> None:
        self._optimizer, self._comm, self._model = optimizer, comm, model
        self._group, self._is_stale = group_of(comm), double_buffering
        self._reducer: Reducer | StaleReducer | NoReducer = NoReducer()
        if double_buffering:
            self._reducer = StaleReducer(self._group)
            vars(optimizer)[_IS_STALE] = True
        elif not comm.logical_ranks:
            self._reducer = self._group.shared(Reducer)
        self._record = TrackedOptimizer(wire_dtype)
        self._sharding: Sharding | None = None
        self._shards_gradients = shard and shard_gradients
        self._tracked: dict[Tensor, Tracked] = {}
        self._member_ids: list[int] = []
        self._share: list[Tensor] = []  # What `gradient_shard` covers if nothing is sharded.
        reducer = self._reducer if isinstance(self._reducer, Reducer) else None
        self._drift = DriftCheck(comm, reducer, self._record, model, drift_every_steps)

        allow_swapping()
        wait_for_all()
        if model is not None:
            require_supported_layers(model)
            name_layers(model)
            others = {**dict(model.named_parameters()), **dict(model.named_buffers())}
            optimized = set(self._parameters())
            copy_from_rank_0({name: t for name, t in others.items() if t not in optimized}, comm)
        self._adopt_new_parameters()
        if model is not None and isinstance(self._reducer, Reducer):
            # Clipping over model.parameters() reads gradients that no optimizer applies.
            self._record.bystanders = [
                self._reducer.track(parameter, name, None)
                for name, parameter in model.named_parameters()
                if parameter not in self._tracked
            ]
        options = f"shard={shard}, double_buffering={double_buffering}"
        options += ", shard_gradients=True" * self._shards_gradients
        self._share_state(f"{options}, drift_every_steps={drift_every_steps}")
        if shard:
            arrival = self._arrival_of if shard_gradients else None
            self._sharding = Sharding(optimizer, self._group, arrival)
            self._shard(self._parameters())
        self._drift.start(is_sharded=shard)
        self._reducer.begin_step(self._record)

    @torch.compiler.disable
    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parameters = self._adopt_new_parameters()
        if (self._is_stale or self._shards_gradients) and hasattr(self._optimizer, "grad_scale"):
            option = "double_buffering" if self._is_stale else "shard_gradients"
            raise JobError(
                f"GradScaler cannot work with {option}, which shows it only this rank's "
                f"gradients. Use bf16, which needs no scaling, or turn {option} off."
            )
        closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
        if closure is None:
            self.prepare_gradients()  # First, as a rank that ran no backward is an exchange behind.
            self._drift.before_update(parameters)
            result = self._update(step, *args, **kwargs)
        elif self._sharding is None and not self._is_stale:
            self._drift.before_update(parameters)
            if "closure" in kwargs:
                kwargs["closure"] = lambda: self._evaluate(closure)
            else:
                args = (lambda: self._evaluate(closure), *args[1:])
            result = step(*args, **kwargs)
        else:
            with torch.enable_grad():
                result = self._evaluate(closure)
            self._drift.before_update(parameters)  # The closure may have written to a weight.
            kwargs.pop("closure", None)
            self._update(step, **kwargs)
        self._drift.after_step(parameters)
        self._reducer.forget(self._record)
        self._reducer.begin_step(self._record)
        self._group.shared(StepLabel).note_step(self._optimizer)
        self._comm.set_step(max(self._group.journal.step, 1) + 1)
        return result

    def prepare_gradients(self) -> None:
        """Put in `.grad` what the next `step()` will apply, so that it can be clipped."""
        self._reducer.prepare(self._record)
        self._drift.check_gradients(self._parameters())

    def check_drift(self) -> None:
        """Compare the ranks' parameters and buffers now. Collective."""
        self.wait_for_parameters()
        self._drift.check_weights()

    def gradient_shard(self) -> list[Tensor]:
        """Parts of the mean gradients, to read. Between the ranks, they hold each element once."""
        if self._sharding is not None:
            return self._sharding.own_gradients(self._parameters())
        gradients = (each.grad for each in self._share)
        return [each for each in gradients if each is not None]

    def wait_for_parameters(self) -> None:
        """With `shard_gradients`, let all the updated parameters arrive."""
        if self._sharding is not None:
            self._sharding.finish_gathering()

    def no_sync(self) -> AbstractContextManager[None]:
        """A block in which backward accumulates gradients without averaging them."""
        return self._reducer.no_sync(self._record)

    @torch.compiler.disable
    def zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._adopt_new_parameters()
        self._reducer.forget(self._record, zeroing=True)
        zero_grad(*args, **kwargs)

    def add_param_group(self, add: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        add(*args, **kwargs)
        self._adopt_new_parameters()

    def state_dict(self, state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        result = state_dict()
        if self._sharding is not None:
            result["state"] = self._sharding.whole_state(result["state"])
        if isinstance(self._reducer, StaleReducer):
            arrived = self._reducer.arrived()
            result[_IN_FLIGHT] = {
                index: arrived[each].clone()
                for index, each in enumerate(self._record.members)
                if each in arrived
            }
        elif any(each.arrival >= 0 for each in self._record.members):
            result[_ORDER] = [each.arrival for each in self._record.members]
        if self._drift.averages_again:
            result[_AVERAGES_AGAIN] = True
        return result

    def load_state_dict(self, load: Callable[..., None], state_dict: dict[str, Any]) -> None:
        load(state_dict)
        self._drift.averages_again |= state_dict.get(_AVERAGES_AGAIN, False)
        if self._sharding is not None:
            self._sharding.drop_foreign_state(self._parameters())
        if isinstance(self._reducer, StaleReducer):
            saved, members = state_dict.get(_IN_FLIGHT, {}), self._record.members
            self._reducer.restore({members[index]: saved[index].clone() for index in saved})
        elif isinstance(self._reducer, Reducer):
            self._reducer.restore_order(self._record, state_dict.get(_ORDER, ()))

    def other_method(self, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """One that a sharded optimizer's class adds. It may move parameters from their state."""
        assert self._sharding is not None
        return self._sharding.call_and_gather(name, lambda: method(*args, **kwargs))

    def _update(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._sharding is None:
            return step(*args, **kwargs)
        self._sharding.finish_gathering()
        is_hooked = has_step_hooks(self._optimizer)

        def own_shard_only() -> AbstractContextManager[None]:
            assert self._sharding is not None
            if is_hooked:  # Those that run before the update have had their turn.
                self._drift.check_gradients(self._parameters())
            return self._sharding.own_shard_only()

        return step_within(own_shard_only, self._optimizer, step, args, kwargs)

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """LBFGS branches on the loss, so every rank must see the same one."""
        self._reducer.begin_step(self._record)
        loss = closure()
        self.prepare_gradients()
        if loss is None or self._comm.logical_ranks:  # Then it is the whole batch's already.
            return loss
        with torch.no_grad():
            mean = global_mean(loss, 1, self._comm)
        return mean if isinstance(loss, Tensor) else mean.item()

    def _parameters(self) -> list[Tensor]:
        return [each for group in self._optimizer.param_groups for each in group["params"]]

    def _adopt_new_parameters(self) -> list[Tensor]:
        """Returns all the optimizer's parameters, new and old."""
        parameters = self._parameters()
        ids = list(map(id, parameters))
        if ids == self._member_ids:
            return parameters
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
        copy_from_rank_0({name: parameter for parameter, name in new.items()}, self._comm)
        for parameter, name in new.items():
            self._tracked[parameter] = self._reducer.track(parameter, name, self._record)
        self._shard(list(new))
        largest_first = sorted(dict.fromkeys(parameters), key=Tensor.numel, reverse=True)
        self._share = largest_first[self._comm.rank :: self._comm.size]
        self._record.members, self._member_ids = [self._tracked[each] for each in parameters], ids
        return parameters

    def _shard(self, parameters: list[Tensor]) -> None:
        if self._sharding is not None:
            self._sharding.adopt(parameters)
            for each in parameters if self._shards_gradients else ():
                if pieces := self._sharding.pieces_of(each):
                    self._record.pieces[self._tracked[each]] = pieces

    def _arrival_of(self, parameter: Tensor) -> int:
        return self._tracked[parameter].arrival

    def _share_state(self, options: str) -> None:
        optimizer, comm = self._optimizer, self._comm
        copy_optimizer_state(optimizer, comm)
        settings = [
            f"{key} is {value} in group {index}"
            for index, group in enumerate(optimizer.param_groups)
            for key, value in sorted(group.items())
            if isinstance(value, int | float | str | tuple)
        ]
        comm.require_same(
            "the optimizer",
            [f"{type(optimizer).__name__} with {options}", *settings],
            "Give every rank the same settings.",
        )
