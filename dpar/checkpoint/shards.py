"""Saves a sharded optimizer as if it were whole, while each rank's state stays with that rank."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from dpar.checkpoint.encoding import Encoded, Encoder, Rows
from dpar.comm.group import Group
from dpar.optim.sharding import Sharding, has_rows


def sharding_of(target: Any, group: Group) -> Sharding | None:
    """How `target` is sharded, if it is an optimizer that is sharded over these very ranks."""
    sharding = Sharding.of(target) if isinstance(target, Optimizer) else None
    return sharding if sharding is not None and sharding.is_over(group) else None


def state_without_gathering(
    optimizer: Optimizer, sharding: Sharding, group: Group, encoder: Encoder, path: str
) -> dict[str, Any]:
    """Its `state_dict()`, with the state already encoded. `encoder` gets this rank's pieces.

    Collective. The rank with a parameter's first rows describes its state, and saves the scalars.
    """
    with sharding.not_gathering_state():
        result = optimizer.state_dict()
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    described, sparse, problem = {}, {}, None
    for index, parameter in enumerate(parameters):
        state, piece = result["state"].get(index), sharding.own_piece(parameter)
        # Rank 0 answers for what stays with every rank.
        if not state or piece is None or (sharding.pieces_of(parameter) is None and group.rank):
            continue
        first_row = piece.rows.start if piece.rows else 0
        if piece.rows is not None:
            if any(isinstance(value, Tensor) and value.is_sparse for value in state.values()):
                sparse[index] = state  # Its entries have no fixed places, so it is gathered.
                continue
            state = {
                key: Rows(value, first_row, len(parameter)) if has_rows(value) else value
                for key, value in state.items()
                if has_rows(value) or not first_row
            }
        try:
            encoded = encoder.encode(state, f"{path}/state/{index}")
        except TypeError as error:
            problem = str(error)
            break
        if not first_row:
            described[index] = Encoded(encoded)

    whole = sharding.whole_state(sparse)
    for refusal, theirs in group.allgather_object((problem, described), f"saving {path}"):
        if refusal is not None:
            raise TypeError(refusal)
        whole |= theirs
    return result | {"state": dict(sorted(whole.items()))}
