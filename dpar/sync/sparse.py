"""The mean of sparse gradients, which stays sparse so that sparse optimizers can take it."""

import torch
from torch import Tensor

from dpar.comm.arrays import buffer_of
from dpar.comm.group import Group
from dpar.sync.parameters import Holds, ParameterState, mark


def mean_sparse(group: Group, state: ParameterState) -> None:
    """Replace the gradient of a parameter, which some ranks may lack, by the mean. Collective."""
    name, parameter = state.name, state.parameter
    gradient = parameter.grad
    if gradient is not None and not gradient.is_sparse:
        raise TypeError(f"{name} has a {gradient.layout} gradient; dpar takes dense or sparse COO")
    mine = None if gradient is None else gradient.coalesce()
    label = f"sparse gradient of {name}"
    sparse_dims = group.begin(label, 0 if mine is None else mine.sparse_dim()).high
    counts = group.gather_notes(0 if mine is None else len(mine.values()))

    wide = torch.promote_types(parameter.dtype, torch.float32)
    indices = parameter.new_zeros((max(counts), sparse_dims), dtype=torch.int64)
    values = parameter.new_zeros((max(counts), *parameter.shape[sparse_dims:]), dtype=wide)
    if mine is not None:
        indices[: counts[group.rank]] = mine.indices().T
        values[: counts[group.rank]] = mine.values().to(wide) / group.size

    def joined(padded: Tensor) -> Tensor:
        buffer, rows = buffer_of(padded), padded.new_empty(group.size, *padded.shape)
        with group.scope(buffer.gpu, torch_stream=True):
            group.backend_for(buffer.gpu).allgather(buffer, buffer_of(rows))
        return torch.cat([row[:count] for row, count in zip(rows, counts, strict=True)])

    total = torch.sparse_coo_tensor(
        joined(indices).T, joined(values), parameter.shape, check_invariants=False
    )
    parameter.grad = total.coalesce().to(parameter.dtype)
    mark([state], [parameter.grad], Holds.MEAN)
