"""The state behind a wrapped optimizer, and the methods that replace the optimizer's own."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.comm.label import StepLabel
from dpar.communicator import Communicator, group_of
from dpar.errors import JobError
from dpar.nn.batch_norm import name_layers
from dpar.nn.local_buffers import LocalBuffers
from dpar.nn.mean import global_mean
from dpar.nn.random_streams import RandomStreams
from dpar.optim.drift import DriftCheck, Replicas
from dpar.optim.replicas import copy_from_rank_0, copy_optimizer_state, require_supported_layers
from dpar.optim.sharding import Sharding
from dpar.sync.arriving import wait_for_all
from dpar.sync.parameters import OptimizerState, ParameterState
from dpar.sync.reducer import NoReducer, Reducer
from dpar.sync.stale import StaleReducer
from dpar.util.seeding import derive_seed
from dpar.util.torch_private import step_within

_IN_FLIGHT = "dpar_stale_gradients"
_ORDER = "dpar_gradient_order"
_SEED = "dpar_random_seed"
_WRAPPER = "_dpar_wrapper"


class Options(NamedTuple):
    """The arguments of `create_multi_node_optimizer` that are in effect."""

    wire_dtype: np.dtype | None
    shard: bool
    shard_gradients: bool
    double_buffering: bool
    drift_every_steps: int


class Wrapper:
    """A method that replaces one of the optimizer's takes that method first, then its arguments."""

    def __init__(
        self, optimizer: Optimizer, comm: Communicator, model: nn.Module | None, options: Options
    ) -> None:
        self._optimizer, self._comm, self._model, self._options = optimizer, comm, model, options
        self._group = group = group_of(comm)
        self.is_stale, vars(optimizer)[_WRAPPER] = options.double_buffering, self
        self._label, self._reducer = group.shared(StepLabel), NoReducer()
        if options.double_buffering:
            self._reducer = StaleReducer(group)
        elif not comm.logical_ranks:
            self._reducer = group.shared(Reducer)
        self._state = state = OptimizerState(options.wire_dtype, is_sharded=options.shard)
        self._sharding: Sharding | None = None
        self._tracked: dict[Tensor, ParameterState] = {}
        self._member_ids: list[int] = []
        self._share: list[Tensor] = []  # What `gradient_shard` covers if nothing is sharded.
        self._drift = DriftCheck(group, state, model, options.drift_every_steps)
        self._let_go_with_the_program()

        wait_for_all()
        if model is not None:
            require_supported_layers(model)
            name_layers(model)
            others = {**dict(model.named_parameters()), **dict(model.named_buffers())}
            left_out = {*self._parameters(), *group.shared(LocalBuffers).tensors()}
            copy_from_rank_0({name: t for name, t in others.items() if t not in left_out}, comm)
        self._adopt_new_parameters()
        if isinstance(self._reducer, Reducer):
            self._reducer.after_backward[state] = self._drift.after_backward
            # Clipping over model.parameters() reads gradients that no optimizer applies.
            state.bystanders = [
                self._reducer.track(parameter, name, state, is_member=False)
                for name, parameter in (model.named_parameters() if model is not None else ())
                if parameter not in self._tracked
            ]
        self._share_state()
        self._streams, self._is_training = group.shared(RandomStreams), False
        seed = self._streams.begin(comm.device)
        # Another class than torch's may draw, and every replica must get the same update.
        is_torchs = type(optimizer).__module__.startswith("torch.")
        may_draw = not (is_torchs or options.shard or comm.logical_ranks)
        self._seed = derive_seed(seed, len(self._tracked)) if may_draw else None
        if options.shard:
            arrival = self._arrival_of if options.shard_gradients else None
            self._sharding = Sharding(optimizer, group, arrival)
            self._shard(self._parameters())
        self._reducer.begin_step(state)

    @staticmethod
    def of(optimizer: Optimizer) -> "Wrapper | None":
        """None on one rank, where an optimizer needs none."""
        return vars(optimizer).get(_WRAPPER)

    @torch.compiler.disable
    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._adopt_new_parameters()
        is_stale, reducer = self.is_stale, self._reducer
        if (is_stale or self._options.shard_gradients) and hasattr(self._optimizer, "grad_scale"):
            option = "double_buffering" if is_stale else "shard_gradients"
            raise JobError(
                f"GradScaler cannot work with {option}, which shows it only this rank's "
                f"gradients. Use bf16, which needs no scaling, or turn {option} off."
            )
        reducer.after_backward.pop(self._state, None)
        closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
        if closure is None:
            reducer.prepare(self._state)  # First, as a rank that ran no backward is behind.
            result = self._update(step, args, kwargs)
        elif self._sharding is None and not is_stale:
            evaluate = partial(self._evaluate, closure, checks=True)
            if "closure" in kwargs:
                kwargs["closure"] = evaluate
            else:
                args = (evaluate, *args[1:])
            result = step(*args, **kwargs)
        else:
            with torch.enable_grad():
                result = self._evaluate(closure, checks=False)
            kwargs.pop("closure", None)
            self._update(step, (), kwargs)
        if self._group.capture is None:
            self._count_step()
            self._label.note_rates(self._optimizer.param_groups)
        self.end_step()
        return result

    def end_step(self) -> None:
        """The gradients have been applied."""
        self._reducer.forget(self._state)
        self._reducer.begin_step(self._state)

    def after_replay(self) -> None:
        """A CUDA graph has taken the place of `step()`. Collective."""
        is_due = self._state.is_being_checked
        self._count_step()
        self._reducer.begin_step(self._state)
        if is_due:
            self._drift.check_weights(fix_rounding=True)

    @property
    def is_checking_drift(self) -> bool:
        """In the running step."""
        return self._state.is_being_checked

    @property
    def needs_eager_step(self) -> bool:
        """Whether the next step must check or hold back what a replay would not."""
        is_written = self._sharding is not None and bool(self._drift.written_since_step())
        return is_written or self._reducer.wants_drift_check or bool(self._reducer.paused)

    def prepare_gradients(self) -> None:
        """Put in `.grad` what the next `step()` will apply, so that it can be clipped."""
        self._reducer.prepare(self._state)

    def check_drift(self) -> None:
        """Compare the ranks' parameters and buffers now. Collective."""
        wait_for_all()
        self._drift.check_weights()

    def gradient_shard(self) -> list[Tensor]:
        """Parts of the mean gradients, to read. Between the ranks, they hold each element once."""
        if self._sharding is not None:
            return self._sharding.own_gradients(self._parameters())
        gradients = (each.grad for each in self._share)
        return [each for each in gradients if each is not None]

    def wait_for_parameters(self) -> None:
        """With `shard_gradients`, let all the updated parameters arrive."""
        wait_for_all()

    def no_sync(self) -> AbstractContextManager[None]:
        """A block in which backward accumulates gradients without averaging them."""
        return self._reducer.no_sync(self._state)

    @torch.compiler.disable
    def zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._adopt_new_parameters()
        if not self._is_training:
            self._is_training = True
            self._streams.separate()
        self._reducer.forget(self._state, zeroing=True)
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
                for index, each in enumerate(self._state.members)
                if each in arrived
            }
        elif any(each.arrival >= 0 for each in self._state.members):
            result[_ORDER] = [each.arrival for each in self._state.members]
        if self._seed is not None:
            result[_SEED] = self._seed
        return result

    def load_state_dict(self, load: Callable[..., None], state_dict: dict[str, Any]) -> None:
        load(state_dict)
        if self._seed is not None:
            self._seed = state_dict.get(_SEED, self._seed)
        if self._sharding is not None:
            self._sharding.drop_foreign_state(self._parameters())
        if isinstance(self._reducer, StaleReducer):
            saved, members = state_dict.get(_IN_FLIGHT, {}), self._state.members
            self._reducer.restore({members[index]: saved[index].clone() for index in saved})
        elif isinstance(self._reducer, Reducer):
            self._reducer.restore_order(self._state, state_dict.get(_ORDER, ()))

    def other_method(self, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """One that a sharded optimizer's class adds. It may move parameters from their state."""
        assert self._sharding is not None
        return self._sharding.call_and_gather(name, lambda: method(*args, **kwargs))

    def _count_step(self) -> None:
        self._streams.separate()
        self._drift.after_step()
        self._label.steps += 1
        self._group.status_record.step = (self._group.status_record.step or 1) + 1

    def _update(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        if self._sharding is None:
            self._reducer.wants_drift_check |= self._drift.before_update()
            if self._seed is None:
                return step(*args, **kwargs)
            self._seed = derive_seed(self._seed)
            with self._streams.alike(self._seed):
                return step(*args, **kwargs)
        wait_for_all()

        def check(description: str) -> None:
            self._reducer.wants_drift_check |= self._drift.before_sharded_update(description)

        own_shard_only = partial(self._sharding.own_shard_only, check)
        return step_within(own_shard_only, self._optimizer, step, args, kwargs)

    def _evaluate(self, closure: Callable[[], Any], *, checks: bool) -> Any:
        """LBFGS branches on the loss, so every rank must see the same one."""
        self._reducer.begin_step(self._state)
        loss = closure()
        self.prepare_gradients()
        if checks:
            self._reducer.wants_drift_check |= self._drift.before_update()
        if loss is None or self._comm.logical_ranks:  # Then it is the whole batch's already.
            return loss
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
        copy_from_rank_0({name: parameter for parameter, name in new.items()}, self._comm)
        for parameter, name in new.items():
            self._tracked[parameter] = self._reducer.track(parameter, name, self._state)
        self._shard(list(new))
        largest_first = sorted(dict.fromkeys(parameters), key=Tensor.numel, reverse=True)
        self._share = largest_first[self._comm.rank :: self._comm.size]
        self._state.members, self._member_ids = [self._tracked[each] for each in parameters], ids

    def _shard(self, parameters: list[Tensor]) -> None:
        if self._sharding is not None:
            self._sharding.adopt(parameters)
            for each in parameters if self._options.shard_gradients else ():
                if pieces := self._sharding.pieces_of(each):
                    self._state.pieces[self._tracked[each]] = pieces

    def _arrival_of(self, parameter: Tensor) -> int:
        return self._tracked[parameter].arrival

    def _let_go_with_the_program(self) -> None:
        """The group holds the parameters until the optimizer and its model are both dropped."""
        checks = (replicas := self._group.shared(Replicas)).checks
        number = next(replicas.numbers)
        if self._options.drift_every_steps:
            checks[number] = self._drift
        self._lease = lease = set[None]()  # Anything that can have a weak reference.
        weakref.finalize(lease, checks.pop, number, None).atexit = False
        if isinstance(self._reducer, Reducer):
            weakref.finalize(lease, self._reducer.release, self._state).atexit = False
        if self._model is not None:
            weakref.finalize(self._model, lease.clear).atexit = False

    def _share_state(self) -> None:
        optimizer, comm = self._optimizer, self._comm
        copy_optimizer_state(optimizer, comm)
        settings = [
            f"{key} is {value} in group {index}"
            for index, group in enumerate(optimizer.param_groups)
            for key, value in sorted(group.items())
            if isinstance(value, int | float | str | tuple)
        ]
        options = ", ".join(f"{key}={value}" for key, value in self._options._asdict().items())
        comm.require_same(
            "the optimizer",
            [f"{type(optimizer).__name__} with {options}", *settings],
            "Give every rank the same settings.",
        )
