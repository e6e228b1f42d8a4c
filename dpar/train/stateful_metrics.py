"""Metrics that are not means, such as AUROC: objects with `update`, `compute` and `reset`.

There is no general way to merge two such objects. So the ranks send their outputs to rank 0, whose
metric sees the batches that one process would see.
"""

import copy
import pickle
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dpar import Checkpointer, Communicator, InputError
from dpar.train import probabilities
from dpar.train.config import Component
from dpar.train.config.lookup import comes_from
from dpar.train.config.signatures import parameters_of
from dpar.train.measures import logits_if_any, widen
from dpar.train.probabilities import Probabilities
from dpar.util.batches import map_batch, map_output
from dpar.util.text import warn

_A_METERS_COUNT = ("n", "num", "count", "batch_size", "weight")
_MODULES_OWN = frozenset(vars(nn.Module()))


class Outputs(NamedTuple):
    """What the metrics need of one rank's batch, on the CPU."""

    output: Any
    target: Any
    batch: Any


def has_state(metric: Any) -> bool:
    """Whether this class or object gathers a state over batches, rather than giving their means."""
    if not all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset")):
        return False
    kind = metric if isinstance(metric, type) else type(metric)
    lacks_forward = getattr(kind, "forward", None) is nn.Module.forward
    if lacks_forward or not any("__call__" in vars(each) for each in kind.__mro__):
        return True
    # One that can be called may be a mean, with a meter of its own: `update(value, n)`.
    parameters = list(parameters_of(metric.update).values())[metric is kind :]
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return True
    return len(parameters) >= 2 and parameters[1].name not in _A_METERS_COUNT


class StatefulMetric:
    """The config's `metric`, which is only ever copied. `loss` is the kind of the run's loss."""

    def __init__(self, component: Component, metric: Any, loss: str | None) -> None:
        self.component, self._metric = component, metric
        self.takes_batch = list(parameters_of(metric.update))[1:2] == ["batch"]
        self.higher_is_better: bool | None = getattr(metric, "higher_is_better", None)
        self.is_stock = comes_from(type(metric).update, "torchmetrics")
        self._prepare: dict[str, Probabilities] = {}
        for path, part in (parts := _parts(metric)).items():
            if name := probabilities.name_if_classifier(part):
                thresholds, is_direct = getattr(part, "thresholds", None), _is_direct(path, parts)
                self._prepare[path] = Probabilities(
                    component, name, thresholds, loss, is_direct=is_direct
                )
        if not self._prepare and probabilities.without_option(component) != component:
            raise component.error(
                "is only for torchmetrics' classification metrics. Remove it.", probabilities.OPTION
            )

    def new(self) -> Any:
        metric = copy.deepcopy(self._metric)
        for path, part in _parts(metric).items():
            if hasattr(part, "distributed_available_fn"):  # It must not wait for the other ranks.
                part.distributed_available_fn = lambda: False
            if path in self._prepare:  # Here, since a wrapper may hold metrics of several kinds.
                part.update = partial(_update_prepared, part.update, self._prepare[path])
        metric.reset()
        return metric

    def arguments(self, output: Any, target: Any, batch: Any) -> tuple[Any, Any]:
        """Those of its `update`. torchmetrics' own get them in the forms that they expect."""
        if self.takes_batch:
            return output, batch
        if not (self.is_stock and isinstance(output := logits_if_any(output), Tensor)):
            return output, target
        output = widen(output)
        is_column = output.shape[1:] == (1,) and isinstance(target, Tensor) and target.ndim == 1
        return output[:, 0] if is_column else output, target


def _update_prepared(
    update: Any, prepare: Probabilities, preds: Any, target: Any, *args: Any, **kwargs: Any
) -> None:
    update(*prepare(preds, target), *args, **kwargs)


def _is_direct(path: str, parts: Mapping[str, Any]) -> bool:
    """Whether the metrics that hold this one hand it the scores as they come."""
    holders = (each for key, each in parts.items() if path.startswith(f"{key}."))
    methods = (
        getattr(each, name, None) for each in holders for name in ("update", "transform_pred")
    )
    return all(each is None or comes_from(each, "torchmetrics") for each in methods)


def outputs_for(
    metrics: Collection[StatefulMetric], output: Any, target: Any, batch: Any
) -> Outputs:
    """A copy of as little as `metrics` need."""
    if all(each.is_stock for each in metrics):
        output = logits_if_any(output)
    batch = batch if any(each.takes_batch for each in metrics) else None
    return Outputs(map_output(_on_cpu, output), *map_batch(_on_cpu, (target, batch)))


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


class MetricStates:
    """The state of each of `metrics` over some batches. Rank 0's gives the values."""

    def __init__(self, metrics: Mapping[str, StatefulMetric], comm: Communicator) -> None:
        self._metrics, self._comm = metrics, comm
        self.reset()

    def reset(self) -> None:
        self._states = {name: metric.new() for name, metric in self._metrics.items()}
        self._is_empty = True
        self._lost: set[str] = set()  # A checkpoint could not hold their state.

    def gather(self, parts: Sequence[Outputs | None]) -> list[Outputs]:
        """A global batch for `update`, from this rank's parts; None had no sample. Collective."""
        if not self._metrics:
            return []
        ranks = self._comm.allgather_object(parts)
        return [each for part in zip(*ranks, strict=True) for each in part if each is not None]

    @torch.no_grad()
    def update(self, batch: list[Outputs]) -> None:
        for name, state in self._states.items() if batch and self._comm.rank == 0 else ():
            self._is_empty = False
            with self._blaming(name):
                for arguments in _joined([self._metrics[name].arguments(*each) for each in batch]):
                    state.update(*arguments)

    def compute(self, *, may_be_too_few: bool = False) -> dict[str, float | None]:
        """Each metric's value, or None if it has seen nothing. Collective.

        With `may_be_too_few` samples, a metric that fails gives a warning and None.
        """
        if not self._metrics:
            return {}

        def values() -> dict[str, float | None]:
            return {name: self._value(name, may_be_too_few) for name in self._states}

        computed = self._comm.on_rank_0("computing the metrics", values)
        return self._comm.broadcast_object(computed or {})

    def _value(self, name: str, may_be_too_few: bool) -> float | None:
        if self._is_empty:
            return None
        if name in self._lost:
            warn(
                f"train_{name} has no value in this row, because a checkpoint could not hold the "
                "metric's state. Keep that in tensors, numbers, lists and dicts."
            )
            return None
        with self._blaming(name):
            try:
                result = self._states[name].compute()
            except (ArithmeticError, LookupError, RuntimeError, ValueError) as error:
                if not may_be_too_few:
                    raise
                warn(f"the metric {name!r} has no value for the latest training steps: {error}")
                return None
        if isinstance(result, list) and all(isinstance(each, Real | Tensor) for each in result):
            result = np.array(result)
        if isinstance(result, Real | Tensor | np.ndarray) and getattr(result, "ndim", 0) <= 1:
            return torch.as_tensor(result, dtype=torch.float64).mean().item()
        shape = f" of shape {list(result.shape)}" if hasattr(result, "shape") else ""
        raise self._metrics[name].component.error(
            f"compute() must return a number, not {type(result).__name__}{shape}. List one metric "
            "for each number that you want."
        )

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        """What a library refuses is the config's fault. A user's own error keeps its traceback."""
        try:
            yield
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            is_stock = comes_from(type(self._states[name]), "torchmetrics")
            if isinstance(error, InputError) or not is_stock:
                raise
            raise self._metrics[name].component.error(
                f"does not suit the model's output and the target: {error}"
            ) from None

    def state_dict(self) -> dict[str, Any]:
        if self._is_empty:
            return {}
        return {name: self._state_of(name) for name in self._states}

    def _state_of(self, name: str) -> dict[str, Any] | None:
        """None if something that a checkpoint cannot hold has changed, as a tokenizer does not."""
        saved, new = {}, _parts(self._metrics[name].new())
        for path, part in _parts(self._states[name]).items():
            saved[path], others = _attributes(part)
            if not all(_are_equal(v, getattr(new.get(path), k, None)) for k, v in others.items()):
                return None
        return None if name in self._lost else saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._is_empty = not saved
        if saved:  # torchmetrics does not count the updates from before a resume.
            warnings.filterwarnings("ignore", ".* was called before the ``update``")
        self._lost = {name for name, parts in saved.items() if parts is None}
        for name in saved.keys() - self._lost:
            for path, part in _parts(self._states[name]).items():
                for key, value in saved[name][path].items():
                    if isinstance(present := getattr(part, key, None), dict):
                        present.update(value)  # A defaultdict must stay one.
                    else:
                        setattr(part, key, value)


def _joined(updates: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """One update, where the parts fit together. Ranks may have padded theirs differently."""
    columns = list(zip(*updates, strict=True))
    for column in columns:
        if not all(isinstance(t, Tensor) and t.ndim for t in column):
            return updates
        if len({t.shape[1:] for t in column}) > 1:
            return updates
    return [tuple(map(torch.cat, columns))]


def _parts(metric: Any, path: str = "") -> dict[str, Any]:
    """The metric, and by their paths the modules and other metrics that it holds."""
    inner = {key: each for key, each in getattr(metric, "__dict__", {}).items() if _is_part(each)}
    if isinstance(metric, nn.Module):
        inner |= dict(metric.named_children())
    parts = {path: metric}
    for key, each in inner.items():
        parts |= _parts(each, f"{path}.{key}")
    return parts


def _is_part(value: Any) -> bool:
    return isinstance(value, nn.Module) or (has_state(value) and not isinstance(value, type))


def _attributes(part: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that a checkpoint can hold, and the others. Few metrics have a full `state_dict()`."""
    found = dict(part.named_buffers(recurse=False)) if isinstance(part, nn.Module) else {}
    passed_over, others = _MODULES_OWN, {}
    if hasattr(part, "metric_state"):
        from torchmetrics import SumMetric

        # A collection's is that of its members, and reading it brings them all up to date.
        state = part.metric_state
        found |= {} if isinstance(part, nn.ModuleDict) else state
        is_stock = comes_from(type(part), "torchmetrics")
        is_stock |= isinstance(part, nn.ModuleDict)
        passed_over = frozenset(vars(part if is_stock else SumMetric()))
    for key, value in getattr(part, "__dict__", {}).items():
        if key in passed_over or _is_part(value) or callable(value):
            continue
        try:
            Checkpointer.require_savable(metric={key: value})
            found[key] = value
        except TypeError:
            others[key] = value
    return found, others


def _are_equal(one: Any, other: Any) -> bool:
    try:
        return pickle.dumps(one) == pickle.dumps(other)
    except (AttributeError, TypeError, pickle.PicklingError):
        return False
