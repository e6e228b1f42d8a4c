"""Takes each part's gradients out of `.grad`, and puts the batch's there in the end."""

import torch
from torch import Tensor

from dpar.errors import JobError
from dpar.nn.logical.sums import Key, Terms
from dpar.util.complex import as_real

_GRADIENT = "gradient"
_SUMMED_AS_IS = (torch.float32, torch.float64)


class PartGradients:
    """Those of `parameters`, by number. Any that they have already are added in the end."""

    def __init__(self, parameters: dict[int, Tensor]) -> None:
        self._parameters = parameters
        self._places = [
            (Key(_GRADIENT, number), each, each.is_contiguous())
            for number, each in parameters.items()
        ]
        self._earlier = {number: each.grad for number, each in parameters.items()}
        for each in parameters.values():
            each.grad = None

    def take(self) -> Terms:
        terms, memory = {}, set()
        for key, parameter, is_plain in self._places:
            if (gradient := parameter.grad) is None:
                continue
            parameter.grad = None
            if gradient.layout is not torch.strided or gradient.requires_grad:
                raise JobError(
                    "logical_ranks needs plain, dense gradients. Set sparse=False in embeddings, "
                    "and leave create_graph out of backward()."
                )
            is_ready = is_plain and gradient.is_contiguous() and gradient.dtype in _SUMMED_AS_IS
            # Two gradients may be views of one tensor, as those of `a[None] + b[None]` are.
            # Those that start at its beginning share an address, and the others are copied.
            address = gradient.data_ptr()
            if is_ready and not gradient.storage_offset() and address not in memory:
                memory.add(address)
                terms[key] = gradient
            else:
                terms[key] = as_real(_wide_like(parameter).copy_(gradient))
        return terms

    def room_for(self, key: Key) -> Tensor:
        return as_real(_wide_like(self._parameters[key.number]))

    def put(self, sums: Terms) -> None:
        """Add the batch's gradients to those that were set aside."""
        for key, total in sums.items():
            earlier = self._earlier[key.number]
            if (dtype := _gradient_dtype(self._parameters[key.number])) != total.dtype:
                total = (torch.view_as_complex(total) if dtype.is_complex else total).to(dtype)
            self._earlier[key.number] = total if earlier is None else earlier.add_(total)

    def close(self) -> None:
        for number, parameter in self._parameters.items():
            parameter.grad = self._earlier[number]


def _wide_like(parameter: Tensor) -> Tensor:
    """Sums in 16 bits would lose most of each term."""
    wide = torch.promote_types(_gradient_dtype(parameter), torch.float32)
    return torch.empty_like(parameter, dtype=wide, requires_grad=False)


def _gradient_dtype(parameter: Tensor) -> torch.dtype:
    return getattr(parameter, "grad_dtype", None) or parameter.dtype
