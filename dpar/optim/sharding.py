"""shard=True: each rank runs the user's optimizer on its shard, then the shards are gathered."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim

from dpar.comm.group import Group
from dpar.nn.fingerprints import fingerprints
from dpar.optim.parameter_gather import ParameterGather, is_dense, rows_are_dense
from dpar.sync.arriving import wait_for_all
from dpar.sync.shards import Piece
from dpar.util.torch_private import map_tensors, version

_CALLS_EXAMINED = 8
_SHARDING = "_dpar_sharding"
# Exact classes only: a subclass may add anything, such as a norm over all parameters.
ELEMENT_WISE = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.ASGD,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Rprop,
    optim.SGD,
)
TENSOR_WISE = (optim.Adafactor, optim.Muon, optim.SparseAdam)

# Cutting a tensor finer than this would cost more in padding and calls than it evens out.
_SMALLEST_PIECE = 4096


class Sharding:
    """Deals the parameters of `optimizer` out among `ranks`, in pieces of about equal total size.

    `optimizer.state` then holds only this rank's pieces, under the parameters they belong to.
    """

    def __init__(
        self, optimizer: optim.Optimizer, ranks: Group, arrival: Callable[[Tensor], int] | None
    ) -> None:
        """`arrival`, a parameter's place in backward, is given if the gradients are sharded too."""
        self._optimizer, self._ranks = optimizer, ranks
        # Any bucket that is to be scattered needs an equal share from every rank.
        self._cuts_every_tensor = arrival is not None
        # A kernel may round a tensor's last few elements differently, so a cut would change bits.
        self._split = type(optimizer) in ELEMENT_WISE and not ranks.logical_ranks
        self._load = [0] * ranks.size
        self._pieces: dict[Tensor, list[Piece]] = {}
        self._mine: dict[Tensor, slice | None] = {}
        self._gather = ParameterGather(ranks, self._pieces, arrival)
        self._is_in_a_call = False  # Of one of the optimizer's methods, which may call others.
        self._calls: Counter[str] = Counter()
        self._collective_methods = {"train", "eval"}
        self._gathers_state = True
        ranks.on_close(wait_for_all)
        vars(optimizer)[_SHARDING] = self

    @staticmethod
    def of(optimizer: optim.Optimizer) -> "Sharding | None":
        return vars(optimizer).get(_SHARDING)

    def is_over(self, ranks: Group) -> bool:
        return ranks is self._ranks

    def own_piece(self, parameter: Tensor) -> Piece | None:
        """What this rank has the state of, if anything."""
        if parameter in self._pieces and parameter not in self._mine:
            return None
        return Piece(self._ranks.rank, self._mine.get(parameter))

    def pieces_of(self, parameter: Tensor) -> list[Piece] | None:
        """None for one that stays with every rank."""
        return self._pieces.get(parameter)

    def own_gradients(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """The gradients of this rank's pieces. Rank 0 answers for what stays with every rank."""
        gradients = []
        for parameter in parameters:
            is_mine = parameter in self._mine if parameter in self._pieces else not self._ranks.rank
            if is_mine and (gradient := parameter.grad) is not None:
                rows = self._mine.get(parameter)
                gradients.append(gradient if rows is None else _take_rows(gradient, rows))
        return gradients

    def adopt(self, parameters: Sequence[Tensor]) -> None:
        """Deal out new parameters. Those that are not dense in memory stay with every rank."""
        dense = [each for each in parameters if is_dense(each)]
        trainable = self._ranks.broadcast_object([each.requires_grad for each in dense])
        for kind in (True, False):  # Frozen ones have no state, so must not fill a rank's share.
            self._deal([each for each, flag in zip(dense, trainable, strict=True) if flag == kind])
        self._mine = {
            parameter: piece.rows
            for parameter, pieces in self._pieces.items()
            for piece in pieces
            if piece.rank == self._ranks.rank
        }
        self.drop_foreign_state(dense)

    def _deal(self, parameters: list[Tensor]) -> None:
        size, load = self._ranks.size, self._load
        share = -(-(sum(load) + sum(each.numel() for each in parameters)) // size)
        for parameter in sorted(parameters, key=Tensor.numel, reverse=True):
            pieces = self._pieces[parameter] = []
            rows = len(parameter) if self._split and rows_are_dense(parameter) else 1
            row_elements, start = parameter.numel() // rows, 0
            even = max(-(-parameter.numel() // size), _SMALLEST_PIECE)
            least_loaded = iter(sorted(range(size), key=load.__getitem__))
            while start < rows:
                rank = next(least_loaded)
                room = even if self._cuts_every_tensor else share - load[rank]
                stop = min(rows, start + max(1, -(-room // max(1, row_elements))))
                pieces.append(Piece(rank, None if stop - start == rows else slice(start, stop)))
                load[rank] += (stop - start) * row_elements
                start = stop
        if not any(each.requires_grad for each in parameters):
            self._load = [0] * size

    def drop_foreign_state(self, parameters: Sequence[Tensor]) -> None:
        """Cut state down to this rank's pieces, where it is still that of whole tensors."""
        states = self._optimizer.state
        for parameter in parameters:
            if parameter not in states or parameter not in self._pieces:
                continue
            if parameter not in self._mine:
                del states[parameter]
            elif (rows := self._mine[parameter]) is not None:
                for key, value in states[parameter].items():
                    if has_rows(value) and len(value) == len(parameter):
                        states[parameter][key] = _take_rows(value, rows).clone()

    @contextmanager
    def not_gathering_state(self) -> Iterator[None]:
        """A block in which `state_dict()` gives this rank's pieces alone."""
        self._gathers_state = False
        try:
            yield
        finally:
            self._gathers_state = True

    def whole_state(self, mine: dict[int, dict[str, Any]]) -> dict[int, dict[str, Any]]:
        """Join every rank's `state_dict()["state"]`, on the CPU. Collective."""
        if not self._gathers_state:
            return mine
        ranks = self._ranks.allgather_object(
            map_tensors(Tensor.cpu, mine), "state_dict() of a sharded optimizer"
        )
        parameters = [each for group in self._optimizer.param_groups for each in group["params"]]
        whole = {}
        for index, parameter in enumerate(parameters):
            pieces = self._pieces.get(parameter, [Piece(0, None)])
            states = [ranks[piece.rank].get(index) for piece in pieces]
            if states[0]:
                whole[index] = {
                    key: torch.cat([state[key] for state in states])
                    if len(states) > 1 and has_rows(value)
                    else value
                    for key, value in states[0].items()
                }
        return whole

    def call_and_gather(self, name: str, method: Callable[[], Any]) -> Any:
        """Call a method other than `step`, and pass on the parameters if it may have moved them.

        Only a parameter's owner has the state to move it by. A method that writes none stays a
        local call, but the usual two are always collective. A write through `.data` shows only in
        the values, which are slow to read, so those are compared in a method's first calls.
        """
        if self._is_in_a_call:
            return method()
        wait_for_all()
        self._calls[name] += 1
        is_collective, parameters = name in self._collective_methods, list(self._pieces)
        reads_values = not is_collective and self._calls[name] <= _CALLS_EXAMINED

        def evidence() -> list[int]:
            return [*map(version, parameters), *fingerprints(parameters if reads_values else [])]

        before, self._is_in_a_call = evidence(), True
        try:
            result = method()
        finally:
            self._is_in_a_call = False
        if is_collective or before != evidence():
            self._collective_methods.add(name)
            self._ranks.check(f"{name}() of a sharded optimizer, which every rank must call")
            self._gather.run(list(self._pieces))
            wait_for_all()
        return result

    @contextmanager
    def own_shard_only(self, check: Callable[[str], None]) -> Iterator[None]:
        """Show the optimizer only this rank's pieces, and gather the updated ones afterwards.

        `check` is first given a description of the update, for the ranks to compare.
        """
        groups, states = self._optimizer.param_groups, self._optimizer.state
        complete = [group["params"] for group in groups]
        views: dict[Tensor, Tensor] = {}
        updated = [each for each in self._pieces if each.grad is not None]
        check(f"updating {len(updated)} sharded parameters")
        was_in_a_call, self._is_in_a_call = self._is_in_a_call, True
        try:
            for group in groups:
                group["params"] = [
                    self._piece_of(each, views)
                    for each in group["params"]
                    if each in self._mine or each not in self._pieces
                ]
            yield
        finally:
            self._is_in_a_call = was_in_a_call
            for group, parameters in zip(groups, complete, strict=True):
                group["params"] = parameters
            for parameter in list(views):  # A view left alive would stop the gather overlapping.
                if state := states.pop(views.pop(parameter), None):
                    states[parameter] = state
        self._gather.run(updated)

    def _piece_of(self, parameter: Tensor, views: dict[Tensor, Tensor]) -> Tensor:
        rows = self._mine.get(parameter)
        if rows is None:
            return parameter
        view = views[parameter] = parameter.detach()[rows]
        if parameter.grad is not None:
            view.grad = _take_rows(parameter.grad, rows)
        if parameter in self._optimizer.state:
            self._optimizer.state[view] = self._optimizer.state.pop(parameter)
        return view


def has_rows(value: object) -> bool:
    """In an element-wise optimizer's state, whatever is not a scalar is shaped like its piece."""
    return isinstance(value, Tensor) and value.ndim > 0


def _take_rows(tensor: Tensor, rows: slice) -> Tensor:
    if tensor.is_sparse:
        return tensor.narrow_copy(0, rows.start, rows.stop - rows.start)
    return tensor[rows]
