"""Turns `state_dict()`s into JSON and named tensors, and back.

docs/checkpoints.md lists the tags.
"""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpar.util.torch_private import sparse_entries


class Encoder:
    """Tensors are copied to the CPU, so that training can go on while they are written."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufc":
            kind = "array" if isinstance(value, np.ndarray) else "array_scalar"
            return {kind: self.encode(torch.from_numpy(np.array(value)), path)}
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if isinstance(value, Tensor):
            return self._tensor(value.detach(), path)
        if isinstance(value, Mapping):
            pairs = [
                [self.encode(k, path), self.encode(v, f"{path}/{k}")] for k, v in value.items()
            ]
            if versions := getattr(value, "_metadata", None):
                return {"dict": pairs, "module_versions": self.encode(versions, path)}
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, list | tuple | set):
            items = [self.encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            if isinstance(value, list):
                return items
            return {"tuple" if isinstance(value, tuple) else "set": items}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        raise TypeError(
            f"cannot save {path}: checkpoints hold no pickles, and so no {type(value).__name__}. "
            "Use tensors, arrays, numbers, strings, lists and dicts."
        )

    def _tensor(self, tensor: Tensor, path: str) -> dict[str, Any]:
        if tensor.is_sparse:
            # Coalescing would change later roundings, so the entries stay as they are.
            parts = (*sparse_entries(tensor), list(tensor.shape), tensor.is_coalesced())
            return {"sparse": self.encode(list(parts), path)}
        if tensor.is_complex():
            return {"complex": self._tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        name = path
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if tensor.is_contiguous():
            return {"tensor": name}
        # Fused optimizers assume that their state is laid out like its parameter.
        return {"tensor": name, "dim_order": sorted(range(tensor.ndim), key=tensor.stride)[::-1]}


def decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The value that `Encoder.encode` was given, from its result and the encoder's `tensors`."""

    def inner(item: Any) -> Any:
        return decode(item, tensors)

    match value:
        case list():
            return [inner(item) for item in value]
        case {"tensor": name, "dim_order": order}:
            stored = tensors[name]
            return torch.empty_permuted(stored.shape, order, dtype=stored.dtype).copy_(stored)
        case {"tensor": name}:
            return tensors[name]
        case {"dict": pairs, "module_versions": versions}:
            state = OrderedDict(inner(pairs))
            vars(state)["_metadata"] = inner(versions)
            return state
        case {"dict": pairs}:
            return dict(inner(pairs))
        case {"counter": pairs}:
            return Counter(dict(inner(pairs)))
        case {"tuple": items}:
            return tuple(inner(items))
        case {"set": items}:
            return set(inner(items))
        case {"float": text}:
            return float(text)
        case {"array": tensor}:
            return inner(tensor).numpy()
        case {"array_scalar": tensor}:
            return inner(tensor).numpy()[()]
        case {"complex": tensor}:
            return torch.view_as_complex(inner(tensor))
        case {"sparse": parts}:
            *contents, coalesced = inner(parts)
            return torch.sparse_coo_tensor(*contents, is_coalesced=coalesced, check_invariants=True)
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"dtype": name} if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        case dict():
            raise ValueError(f"unknown value {list(value)}")
    return value
