"""Horovod's DistributedOptimizer, over dpar's gradient exchange."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from dpar import JobError, create_multi_node_optimizer
from dpar.horovod.choices import (
    Average,
    Compression,
    Op,
    Sum,
    global_process_set,
    operation,
    require_all_ranks,
)
from dpar.horovod.differentiable import allreduce
from dpar.horovod.session import session, size


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: Op = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: object = None,
    sparse_as_dense: bool = False,
    process_set: object = global_process_set,
) -> Any:
    """Make `optimizer` combine the ranks' gradients before each step, and return it.

    It gains `synchronize()`, `skip_synchronize()` and `set_backward_passes_per_step(passes)`.

    `gradient_predivide_factor` keeps a sum from overflowing, and `groups` and `num_groups` pack
    tensors together. dpar always divides first and packs, so they change nothing.
    """
    require_all_ranks(process_set)
    if operation(op) not in ("avg", "sum"):
        raise ValueError(f"op must be hvd.Average or hvd.Sum, not {op!r}")
    if gradient_predivide_factor != 1 and op is not Average:
        raise ValueError("gradient_predivide_factor needs op=hvd.Average")
    if hasattr(optimizer, "skip_synchronize"):
        raise ValueError("this optimizer is already a DistributedOptimizer")
    names = _names(named_parameters)
    exchange = _Exchange(optimizer, names, compression, op, sparse_as_dense)
    exchange.set_backward_passes_per_step(backward_passes_per_step)
    _replace_step(optimizer, exchange.step)
    for method in ("synchronize", "skip_synchronize", "set_backward_passes_per_step"):
        setattr(optimizer, method, getattr(exchange, method))
    if op is Sum:
        vars(optimizer)["zero_grad"] = partial(exchange.zero_grad, optimizer.zero_grad)
    return optimizer


class _Idle(Optimizer):
    """What dpar wraps in place of the script's optimizer, whose steps may skip the exchange."""

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """The wrapper has averaged the gradients, and that is all."""


class _Exchange:
    """The state behind a DistributedOptimizer."""

    def __init__(
        self,
        optimizer: Optimizer,
        names: dict[Tensor, str],
        compression: Any,
        op: Op,
        sparse_as_dense: bool,
    ) -> None:
        self._optimizer, self._names = optimizer, names
        self._compression, self._op, self._sparse_as_dense = compression, op, sparse_as_dense
        self._averager: Any = None
        self._pause = ExitStack()
        self._passes = 1
        self._is_skipping = self._is_synchronized = False
        self._summed: set[int] = set()  # The parameters' ids, until new gradients come.
        self._watched: set[Tensor] = set()

    def set_backward_passes_per_step(self, passes: int) -> None:
        """With one pass, gradients travel during backward. With more, they travel once, after."""
        if not (isinstance(passes, int) and passes >= 1):
            raise ValueError(f"backward_passes_per_step must be 1 or more, not {passes!r}")
        self._passes = passes
        self._pause.close()
        if passes > 1 and self._averager is not None:
            self._pause.enter_context(self._averager.no_sync())

    @torch.compiler.disable
    def synchronize(self) -> None:
        """Put the combined gradients in `.grad`, for example to clip them."""
        self._is_synchronized = True
        self._combine()
        if self._op is Sum:
            summed = self._summed
            summed.update(id(each) for each in _parameters(self._optimizer))
            for each in _parameters(self._optimizer):
                if each.requires_grad and each not in self._watched:
                    self._watched.add(each)
                    each.register_post_accumulate_grad_hook(lambda _: summed.clear())

    def zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Call the optimizer's own, which drops the sums."""
        self._summed.clear()
        zero_grad(*args, **kwargs)

    @torch.compiler.disable
    def _combine(self) -> None:
        if size() == 1:
            return
        parameters = [each for each in _parameters(self._optimizer) if each.requires_grad]
        is_built_in = self._compression in (Compression.none, Compression.fp16)
        if is_built_in and parameters:
            self._average(parameters)
        with torch.no_grad():
            for parameter in parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                elif parameter.grad.is_sparse and self._sparse_as_dense:
                    parameter.grad = parameter.grad.to_dense()
                if not is_built_in:
                    options = {"compression": self._compression, "op": self._op}
                    parameter.grad.copy_(allreduce(parameter.grad, **options))
                elif self._op is Sum:
                    parameter.grad.mul_(size())

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """A block in which `step()` takes the gradients as they are."""
        self._is_skipping = True
        try:
            yield
        finally:
            self._is_skipping = False

    def step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the optimizer's own `step`, with combined gradients."""
        if self._is_skipping:
            pass
        elif args and callable(args[0]):
            args = (partial(self._evaluate, args[0]), *args[1:])
        elif kwargs.get("closure") is not None:
            kwargs["closure"] = partial(self._evaluate, kwargs["closure"])
        else:
            self._combine()
            if self._is_synchronized and self._op is Sum:  # A second average changes nothing.
                self._require_new_gradients()
        result = step(*args, **kwargs)
        self._is_synchronized = False
        return result

    def _require_new_gradients(self) -> None:
        """Collective, since a rank with no samples may have run no backward pass."""
        if not allreduce(torch.tensor(float(not self._summed)), op=Sum):
            raise JobError(
                "optimizer.step() would sum the gradients a second time. After synchronize(), "
                "call it inside `with optimizer.skip_synchronize():`.",
                on_every_rank=True,
            )

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self._is_synchronized = False
        loss = closure()
        if not self._is_synchronized:  # The closure may have done so itself, in order to clip.
            self._combine()
        if isinstance(self._optimizer, LBFGS):  # It branches on the loss, and the ranks must agree.
            return allreduce(torch.as_tensor(loss, dtype=torch.float64).detach(), op=self._op)
        return loss

    def _average(self, parameters: list[Tensor]) -> None:
        """dpar wraps at the first step, when the script has placed and broadcast its model."""
        if self._averager is None:
            comm = session().comm_for(parameters)
            wire = "fp16" if self._compression is Compression.fp16 else None
            idle = _Idle(self._named(parameters), {})
            self._averager = create_multi_node_optimizer(
                idle, comm, wire_dtype=wire, drift_every_steps=0
            )
            self.set_backward_passes_per_step(self._passes)
        known = set(_parameters(self._averager))
        if new := [each for each in parameters if each not in known]:
            self._averager.add_param_group({"params": self._named(new)})
            self.set_backward_passes_per_step(self._passes)
        self._averager.step()

    def _named(self, parameters: list[Tensor]) -> list[tuple[str, Tensor]]:
        return [(self._names.get(each, "a parameter"), each) for each in parameters]


def _replace_step(optimizer: Optimizer, replacement: Callable[..., Any]) -> None:
    """A hook would not do: torch runs it again when a subclass calls its parent's `step`."""
    original = optimizer.step

    @wraps(original)  # That keeps the mark of a scheduler that was made earlier.
    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    # GradScaler reads the signature, and that of a method must begin with `self`.
    vars(step)["__wrapped__"] = type(optimizer).step
    vars(optimizer)["step"] = MethodType(step, optimizer)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _names(named: Iterable[tuple[str, Tensor]] | None) -> dict[Tensor, str]:
    """They only serve in messages."""
    pairs = list(named or ())
    if not all(isinstance(each, tuple) for each in pairs):
        raise ValueError("named_parameters must be pairs, as from model.named_parameters()")
    return {parameter: name for name, parameter in pairs}
