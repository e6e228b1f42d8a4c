"""What a graph takes for granted about a step's arguments and results."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dpar.util.batches import map_batch

VALUES = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)


class UnreplayableError(Exception):
    """Its text goes on from "the step"."""


def signature(tree: Any, tensors: list[Tensor]) -> str:
    """The structure, the tensors' forms and the other values. It adds the tensors to the list."""

    def of_tensor(tensor: Tensor) -> object:
        if tensor.requires_grad or not (tensor.is_cuda and is_plain(tensor)):
            raise UnreplayableError(
                "takes or returns a tensor that is not on the GPU, is sparse or requires a gradient"
            )
        tensors.append(tensor)
        return f"{tensor.shape}{tensor.stride()}{tensor.dtype}{tensor.device}"

    def of_other(value: object) -> object:
        if isinstance(value, VALUES):
            return value
        if isinstance(value, nn.Module | Optimizer):
            return id(value)
        raise UnreplayableError(f"takes or returns a {type(value).__name__}, which may change")

    return repr(map_batch(of_tensor, tree, of_other))


def is_plain(tensor: Tensor) -> bool:
    """Whether its values are those in its storage."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
