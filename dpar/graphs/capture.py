"""Captures a step, and compares its first replay with an eager step from the same state."""

import traceback
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from dpar.graphs.graph import EagerUpdate, Graph
from dpar.graphs.runner import Runner
from dpar.graphs.signature import is_plain
from dpar.graphs.trace import Trace, line_among
from dpar.graphs.update import Scaling, Update
from dpar.sync.reducer import Reducer
from dpar.sync.saved_gradients import SavedGradients
from dpar.util.batches import map_batch, tensors_in
from dpar.util.reachable import instances_of
from dpar.util.torch_private import copy_all, reset_grad_scalers, tensors_among

# A share of what the step changes. Kernels that add in no fixed order need this much, since Adam
# turns rounding in a gradient near zero into a full-sized step.
_TOLERANCE = 0.05


class Capture:
    """Call `run_eagerly`, and then maybe `make_graph`, which leaves the state as it finds it."""

    def __init__(
        self, runner: Runner, trace: Trace, parameters: list[Tensor], graph: Graph
    ) -> None:
        self._runner, self._graph, self._device = runner, graph, runner.comm.device
        self._parameters = parameters
        self._state = _state_of(runner, trace)
        self._around_updates: list[tuple[list[Tensor], list[Tensor]]] = []
        self._comparison = _Comparison()

    def run_eagerly(self) -> Any:
        """This is the real step."""

        def on_update(update: Update, scaling: Scaling) -> Any:
            gradients = [] if update.is_capturable else _on_host(update.gradients())
            result = update.step(scaling)
            if not update.is_capturable:
                update.optimizer.wait_for_parameters()
                self._around_updates.append((gradients, _on_host(update.parameters)))
            return result

        self._first_gradients = SavedGradients(self._runner.group, self._parameters)
        self._before = self._save()
        with self._runner.on_side_stream():
            result = self._runner.run(self._graph.arguments, on_update)
        self._result = map_batch(Tensor.clone, result)
        return self._result

    def make_graph(self) -> str:
        """Returns what went wrong on any rank, or nothing. Collective."""
        runner, group = self._runner, self._runner.group
        gradients, checksum = SavedGradients(group, self._parameters), 0
        try:
            self._first_gradients.restore()
            checksum, problem = self._graph.capture(self._parameters), ""
        except Exception as error:
            line = line_among(reversed(list(traceback.walk_tb(error.__traceback__))))
            self._abandon_pass()  # Or the next check would have the others start its buckets.
            problem = f"could not be captured at {line} ({str(error).partition(chr(10))[0]})"
        problem = runner.on_any_rank(problem)
        if not problem and group.check("comparing the captures", checksum).differ:
            problem = "makes other collectives, or gathers other numbers of rows, on some ranks"
        if problem:
            reset_grad_scalers(instances_of(torch.amp.GradScaler))
            self._abandon_pass()
        else:
            problem = runner.on_any_rank(self._compare())
        gradients.restore()
        return problem

    def _abandon_pass(self) -> None:
        if not (group := self._runner.group).is_plain:
            group.shared(Reducer).abandon_pass()

    @torch.no_grad()
    def _compare(self) -> str:
        around_updates, comparison = iter(self._around_updates), self._comparison

        def as_before(eager: EagerUpdate) -> None:
            """The optimizer's own state could not be put back, so it does not step again."""
            gradients, parameters = next(around_updates)
            eager.gradients.restore()
            for pair in zip(eager.update.gradients(), gradients, strict=True):
                comparison.add("the gradients", *pair)
            copy_all(eager.update.parameters, parameters)

        after = self._save()
        try:
            self._load(self._before)
            self._graph.launch(as_before)
            for (now, kind), *values in zip(self._state, after[0], self._before[0], strict=True):
                comparison.add(kind, now, *values)
        finally:
            self._load(after)
        results = zip(tensors_in(self._graph.result), tensors_in(self._result), strict=True)
        for index, pair in enumerate(results):
            comparison.add(("what it returns", index), *pair)
        kind = comparison.first_difference()
        return kind and f"differs in {kind} when it is replayed"

    def _save(self) -> tuple[list[Tensor], Tensor]:
        return _on_host(each for each, _ in self._state), torch.cuda.get_rng_state(self._device)

    def _load(self, saved: tuple[list[Tensor], Tensor]) -> None:
        copy_all([each for each, _ in self._state], saved[0])
        torch.cuda.set_rng_state(saved[1], self._device)


class _Comparison:
    """Tensors of one kind are measured together, as one of them may hold nothing but rounding."""

    def __init__(self) -> None:
        self._squares: dict[Any, Tensor] = defaultdict(lambda: torch.zeros(2, device="cpu"))

    def add(self, kind: Hashable, replayed: Tensor, eager: Tensor, *before: Tensor) -> None:
        wide = torch.promote_types(eager.dtype, torch.float32)
        ours, theirs, *start = (
            each.to("cpu", wide).nan_to_num(0, 0, 0) for each in (replayed, eager, *before)
        )
        norms = [torch.linalg.vector_norm(each) for each in (ours - theirs, theirs - sum(start))]
        self._squares[kind] += torch.stack(norms).square()

    def first_difference(self) -> str:
        for kind, (error, change) in self._squares.items():
            if error > _TOLERANCE**2 * change:
                return kind if isinstance(kind, str) else kind[0]
        return ""


def _state_of(runner: Runner, trace: Trace) -> list[tuple[Tensor, Hashable]]:
    """A flat view of all the memory that the step may change, each with its kind."""
    dtypes = {each(): dtype for each, dtype in trace.written.items()}
    kinds: dict[Any, Hashable] = {}
    # dpar's kernels write parameters and batch norm's buffers behind torch's back.
    buffers = [each for module in trace.modules for each in module.buffers(recurse=False)]
    parameters = [each for update in runner.stepped for each in update.parameters]
    for each in filter(lambda each: each.is_cuda and is_plain(each), buffers + parameters):
        dtypes[each.untyped_storage()] = each.dtype
    states = [[*each.optimizer.state.values()] for each in runner.stepped if each.is_capturable]
    by_kind: dict[str, list[Any]] = {
        "the parameters": parameters,
        "the gradients": [each.grad for each in runner.parameters_in(trace)],
        "the optimizer's state": [each for each in tensors_among(states) if each.ndim],
    }
    for kind, tensors in by_kind.items():
        kinds |= {each.untyped_storage(): kind for each in tensors if each is not None}
    other = "a buffer or another tensor that it writes"
    return [
        (torch.empty(0, dtype=dtype, device=at.device).set_(at), kinds.get(at, (other, id(at))))
        for at, dtype in dtypes.items()
        if at is not None
    ]


def _on_host(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [each.detach().to("cpu", copy=True) for each in tensors]
