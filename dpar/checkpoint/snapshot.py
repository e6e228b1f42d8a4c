"""The state of a program's objects after a step, taken cheaply enough to do so in every step.

Whatever is small is copied. Weights, the optimizer's state and other large tensors are not: they
stay as they are until the next update begins, and the snapshot is dropped then.
"""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.checkpoint.contents import state_of
from dpar.checkpoint.encoding import Encoder, memory_of
from dpar.data.loader import Loader
from dpar.nn.batch_norm import MultiNodeBatchNormalization
from dpar.nn.logical.buffers import LARGEST_ELEMENTS
from dpar.util.supervision import NoRescueError
from dpar.util.torch_private import extra_states, saved_buffers, versions


class Snapshot:
    """Of `objects`. The `steady` ones are read only by `encode`, so they must not change."""

    def __init__(self, steady: Mapping[str, Any], objects: Mapping[str, Any]) -> None:
        self._objects, self._copies = {**objects, **steady}, dict[str, Any]()
        self.hash = xxhash.xxh3_64()  # Of the small values in which the ranks may differ.
        self._weights: list[Tensor] = []
        self._others: list[Tensor] = []  # Large tensors that are not weights.
        self.local_buffers: dict[str, Tensor] = {}  # Each rank may update these in its own way.
        for name, each in objects.items():
            if isinstance(each, nn.Module):
                self._copies[name] = self._buffers_of(name, each)
                self._copies[name] |= self._copy(extra_states(each), compare=True)
                self._weights += each.parameters()
            elif isinstance(each, Optimizer):
                groups = [{**group, "params": None} for group in each.param_groups]
                self._copies[name] = self._copy(groups, compare=False)
            else:
                state = {name: state_of(name, each)}
                self._copies |= self._copy(state, compare=not isinstance(each, Loader))
        self._versions = versions(self._weights + self._others)

    @property
    def writes(self) -> int:
        """How often the weights have been written so far."""
        return sum(self._versions[: len(self._weights)])

    def require_intact(self) -> None:
        if versions(self._weights + self._others) != self._versions:
            raise NoRescueError("the program has written to the weights since that step")

    @property
    def large_tensors(self) -> object:
        """Changes when a large tensor that is not a weight is written to, or replaced."""
        return list(map(memory_of, self._others)), self._versions[len(self._weights) :]

    def local_buffer_changed_since(self, earlier: "Snapshot") -> str | None:
        """The name of one, if there is any."""
        for name, now in self.local_buffers.items():
            if (then := earlier.local_buffers.get(name)) is None or not (
                now is then or torch.equal(now, then)
            ):
                return name
        return None

    def encode(self, encoder: Encoder) -> dict[str, Any]:
        encoded = {}
        for name, each in self._objects.items():
            kept: Any = self._copies.get(name)
            if isinstance(each, nn.Module):
                state = each.state_dict()
                state.update({key: buffer for key, buffer in (kept or {}).items() if key in state})
                encoded[name] = encoder.encode_module(state, name)
            elif isinstance(each, Optimizer) and kept:
                state = each.state_dict()
                pairs = zip(kept, state["param_groups"], strict=True)
                groups = [{**then, "params": now["params"]} for then, now in pairs]
                encoded[name] = encoder.encode({**state, "param_groups": groups}, name)
            else:
                state = kept if name in self._copies else state_of(name, each)
                encoded[name] = encoder.encode(state, name)
        return encoded

    def _buffers_of(self, name: str, model: nn.Module) -> dict[str, Tensor]:
        buffers = {}
        for slot in saved_buffers(model):
            buffers[slot.name] = self._copy(slot.get(), compare=False)
            if not isinstance(slot.module, MultiNodeBatchNormalization):
                self.local_buffers[f"{name}.{slot.name}"] = buffers[slot.name]
        return buffers

    def _copy(self, value: Any, *, compare: bool) -> Any:
        if isinstance(value, Tensor):
            if value.numel() > LARGEST_ELEMENTS or value.layout is not torch.strided:
                self._others.append(value)
                return value
            value = value.detach().clone()
            if compare:
                self.hash.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            return value
        if isinstance(value, Mapping):
            twin = copy.copy(value) if isinstance(value, dict) else dict(value)
            for key, each in value.items():
                twin[key] = self._copy(each, compare=compare)
            return twin
        if isinstance(value, list | tuple):
            items = [self._copy(each, compare=compare) for each in value]
            return items if isinstance(value, list) else tuple(items)
        if compare:
            self.hash.update(
                value.tobytes() if isinstance(value, np.ndarray) else ascii(value).encode()
            )
        return value.copy() if isinstance(value, np.ndarray | set) else value
