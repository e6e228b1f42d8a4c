"""Turns `state_dict()`s into JSON and named tensors, and back.

docs/checkpoints.md lists the tags.
"""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpar.checkpoint.pieces import Piece
from dpar.util.torch_private import sparse_entries

TensorTag = dict[str, Any]


@dataclass
class Rows:
    """Stands for a tensor of `total` rows, of which this rank has those from `first` on."""

    values: Tensor
    first: int
    total: int


@dataclass
class Encoded:
    """Stands for a value that another encoder, perhaps on another rank, has dealt with."""

    json: Any


class Encoder:
    """Collects the tensors in `pieces`, without copying them."""

    def __init__(self) -> None:
        self.pieces: dict[str, Piece] = {}
        self._tied: dict[Hashable, Any] = {}

    def encode_module(self, state: Any, path: str) -> Any:
        """As `encode`, but tied weights become one tensor, within a module and across modules."""
        if not isinstance(state, dict):
            return self.encode(state, path)
        outline = OrderedDict(state)
        vars(outline).update(getattr(state, "__dict__", {}))
        for key, value in state.items():
            if (memory := memory_of(value)) is not None:
                if memory not in self._tied:
                    self._tied[memory] = self.encode(value, f"{path}/{key}")
                outline[key] = Encoded(self._tied[memory])
        return self.encode(outline, path)

    def name_of(self, weight: Any) -> str | None:
        """The name that `encode_module` gave a dense tensor."""
        return next((tag["tensor"] for tag in tags_in(self._tied.get(memory_of(weight)))), None)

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
        if isinstance(value, Rows):
            return self._tensor(value.values.detach(), path, value)
        if isinstance(value, Encoded):
            return value.json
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
            if isinstance(value, set):  # Each process has an order of its own for strings.
                return {"set": sorted(items, key=repr)}
            return {"tuple": items}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, torch.dtype):
            return {"dtype": _name(value)}
        raise TypeError(
            f"cannot save {path}: checkpoints hold no pickles, and so no {type(value).__name__}. "
            "Use tensors, arrays, numbers, strings, lists and dicts."
        )

    def _tensor(self, tensor: Tensor, path: str, rows: Rows | None = None) -> dict[str, Any]:
        if tensor.is_sparse:
            # Coalescing would change later roundings, so the entries stay as they are.
            parts = (*sparse_entries(tensor), list(tensor.shape), tensor.is_coalesced())
            return {"sparse": self.encode(list(parts), path)}
        if tensor.is_complex():
            return {"complex": self._tensor(torch.view_as_real(tensor.resolve_conj()), path, rows)}
        name = path
        while name in self.pieces:
            name += "'"
        self.pieces[name] = Piece.of(name, tensor, rows.first if rows else 0)
        tag = tag_for(name, tensor)
        if not tensor.is_contiguous():
            # Fused optimizers assume that their state is laid out like its parameter.
            tag["dim_order"] = sorted(range(tensor.ndim), key=tensor.stride)[::-1]
            if rows:  # They are outermost, although the stride of a single one may not show it.
                tag["dim_order"] = [0, *(dim for dim in tag["dim_order"] if dim != 0)]
        if rows:
            tag["shape"][0] = rows.total
        return tag


def memory_of(value: Any) -> Hashable | None:
    """The same for tensors that are the same view of the same memory. None if there is none."""
    if type(value) not in (Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
        return None
    view = value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()
    return (value.device, value.data_ptr(), *view) if value.data_ptr() else None


def tag_for(name: str, tensor: Tensor) -> TensorTag:
    """What stands for a contiguous tensor in the JSON."""
    return {"tensor": name, "dtype": _name(tensor.dtype), "shape": list(tensor.shape)}


def is_tag(value: Any) -> bool:
    """Whether an encoded value stands for a tensor."""
    return isinstance(value, dict) and "tensor" in value


def tags_in(value: Any) -> Iterator[TensorTag]:
    """Those of all the tensors in an encoded value, or in a list of them."""
    if is_tag(value):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, dict | list):
                yield from tags_in(item)


def entries(value: Any) -> dict[Any, Any]:
    """The still encoded values of an encoded dict, by those keys that are strings or integers."""
    pairs = value.get("dict", []) if isinstance(value, dict) else []
    return {key: item for key, item in pairs if isinstance(key, str | int)}


def dtype_of(tag: TensorTag) -> torch.dtype:
    """That of the tensor which `tag` stands for."""
    return _dtype_named(tag["dtype"])


def empty_for(tag: TensorTag, rows: int | None = None, device: Any = "cpu") -> Tensor:
    """Room for the tensor, or for that many of its rows, laid out in memory as it was."""
    shape = tag["shape"] if rows is None else [rows, *tag["shape"][1:]]
    order = tag.get("dim_order", list(range(len(shape))))
    strides = torch.empty_permuted(shape, order, device="meta").stride()
    return torch.empty_strided(shape, strides, dtype=dtype_of(tag), device=device)


def decode(value: Any, tensor_named: Callable[[str], Tensor]) -> Any:
    """The value that `Encoder.encode` was given, from its result and the tensors."""

    def inner(item: Any) -> Any:
        return decode(item, tensor_named)

    match value:
        case list():
            return [inner(item) for item in value]
        case {"tensor": name}:
            return tensor_named(name)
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
        case {"dtype": name}:
            return _dtype_named(name)
        case dict():
            raise ValueError(f"unknown value {list(value)}")
    return value


def _dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"unknown dtype {name}")
    return dtype


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
