"""Averages gradients as each backward pass ends, for all the optimizers of one communicator."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import NamedTuple, cast

import torch
from torch import Tensor

from dpar.comm.channel import Channel
from dpar.errors import JobError
from dpar.nn.collectives import Span
from dpar.nn.gradients.layout import DENSE, LATE, MISFIT, RESEND, SPARSE, Layout, Part
from dpar.nn.gradients.overlap import Overlap
from dpar.nn.gradients.sparse import mean_sparse
from dpar.nn.gradients.tracked import Seal, Tracked
from dpar.nn.torch_private import after_outermost_backward, current_backward_id, same_forms


class _Usual(NamedTuple):
    flags: bytes
    fits: Callable[..., bool]


class Reducer:
    """One pass may reach different optimizers on different ranks, so they share one reducer."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._layout = Layout(channel, bucketed=True)
        self._overlap = Overlap(channel, self._layout)
        self._by_id: dict[int, Tracked] = {}
        self._backward_ids: set[int] = set()
        self._pauses = 0
        self._usual: _Usual | None = None
        self.optimizers = 0
        self._steps = 0
        self._rates = ""
        self.exchanges = 0

    @staticmethod
    def of(channel: Channel) -> "Reducer":
        if not isinstance(channel.pipeline, Reducer):
            channel.pipeline = Reducer(channel)
        return channel.pipeline

    @property
    def started(self) -> int:
        return self._overlap.started

    def catch_up(self, started: int) -> None:
        self._overlap.catch_up(started)

    def knows(self, parameter: Tensor) -> bool:
        tracked = self._by_id.get(id(parameter))
        return tracked is not None and tracked.parameter() is parameter

    def track(self, parameter: Tensor, name: str) -> Tracked:
        self._usual = None
        if not self.knows(parameter):
            tracked = self._by_id[id(parameter)] = Tracked(parameter, name)
            self._layout.tracked.append(tracked)
            if parameter.is_floating_point() or parameter.is_complex():
                # torch refuses a hook on a frozen parameter, but keeps one across freezing.
                trainable = parameter.requires_grad
                parameter.requires_grad_(True)
                parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, tracked))
                parameter.requires_grad_(trainable)
        return self._by_id[id(parameter)]

    @contextmanager
    def paused(self, members: Sequence[Tracked]) -> Iterator[None]:
        members = list(members)
        self._pauses += 1
        for each in members:
            each.paused += 1
        try:
            yield
        finally:
            self._pauses -= 1
            for each in members:
                each.paused -= 1

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        """The next exchange compares rates: a scheduler fed a local loss makes them differ."""
        self._steps += 1
        rates = (group.get("lr") for group in optimizer.param_groups)
        distinct = dict.fromkeys(f"{rate:.12g}" for rate in rates if isinstance(rate, float))
        self._rates = f" (last lr {', '.join(distinct)})" if distinct else ""

    def expect_gradients(self) -> None:
        """Exchange at the end of the running backward pass, whatever it reaches on this rank."""
        if not self._pauses:
            self._exchange_after_backward()

    def settle(self, members: Sequence[Tracked], exchanged_since_last_step: bool) -> None:
        """Before a step, average what no backward pass has: hand-made or unsynchronised."""
        for each in members:
            gradient = each.gradient()
            if gradient is None:
                each.local = False
            elif each.global_gradient is None or each.global_gradient() is not gradient:
                each.local = True
            if each.seal is not None:
                seal, each.seal = each.seal, None
                if gradient is not None and not seal.is_intact(gradient):
                    raise JobError(
                        f"the gradient of {each.name} was clipped or scaled before it was global "
                        "on every rank. Run the last backward before step() on every rank, "
                        "outside no_sync(), on a loss from dpar.global_mean."
                    )
        if not exchanged_since_last_step or any(each.local for each in members):
            self._exchange(members)

    @torch.compiler.disable
    def _on_gradient(self, tracked: Tracked, parameter: Tensor) -> None:
        tracked.local = True
        if tracked.paused:
            gradient = parameter.grad
            tracked.seal = None if gradient is None else Seal(gradient)
            return
        if current_backward_id() not in self._backward_ids:
            self._exchange_after_backward()
        if self._overlap.worthwhile:
            self._overlap.on_gradient(tracked)

    def _exchange_after_backward(self) -> None:
        backward_id = current_backward_id()
        if backward_id not in self._backward_ids:
            self._backward_ids.add(backward_id)
            after_outermost_backward(self._on_backward_end)

    def _on_backward_end(self) -> None:
        if self._backward_ids:  # Nested passes each ask for an exchange, and one serves them all.
            self._backward_ids.clear()
            self._exchange()

    @torch.compiler.disable
    @torch.no_grad()
    def _exchange(self, stepping: Sequence[Tracked] | None = None) -> None:
        with Span(self._channel, "gradient exchange"):
            self._make_global(stepping)

    def _make_global(self, stepping: Sequence[Tracked] | None) -> None:
        layout = self._layout
        gradients = [None if (p := each.parameter()) is None else p.grad for each in layout.tracked]
        usual = None if stepping else self._survey_as_usual(gradients)
        mine, addresses = usual or self._survey(stepping)
        flags, regular = layout.combine(f"update {self._steps + 1}{self._rates}", mine)
        present = set(flags)
        if any(flag & MISFIT for flag in present):
            self._overlap.finish()
            flags = layout.rebuild(flags)
            self._by_id = {id(each.parameter()): each for each in layout.tracked}
            addresses = [each.address(each.gradient()) for each in layout.tracked]

        for part in layout.parts:  # Early buckets are unpacked while later ones still travel.
            self._average(part, flags, addresses, self._overlap.wait_for(part))
        self._overlap.finish()
        if not (usual and regular):
            gradients = self._complete(flags)
            plain = regular and present <= {0, DENSE} and DENSE in present
            self._usual = _Usual(flags, same_forms(_chosen(gradients, flags))) if plain else None

        # A late rank has gone past any clipping, so the others must not clip either.
        guard = stepping is None and any(flag & LATE for flag in present)
        moved = flags if usual and regular else bytes(flag & (DENSE | SPARSE) for flag in flags)
        for each, gradient in zip(
            compress(layout.tracked, moved), _chosen(gradients, moved), strict=True
        ):
            each.local, each.global_gradient = False, weakref.ref(gradient)
            each.seal = Seal(gradient) if guard else None
        self._overlap.plan_next(flags, regular and stepping is None)
        self.exchanges += 1

    def _complete(self, flags: bytes) -> list[Tensor | None]:
        """Average the sparse gradients too, and list all as they now are."""
        for each, flag in zip(self._layout.tracked, flags, strict=True):
            if flag & SPARSE and not flag & DENSE and (parameter := each.parameter()) is not None:
                mean_sparse(self._channel, each.name, parameter)
        return [each.gradient() for each in self._layout.tracked]

    def _survey_as_usual(
        self, gradients: list[Tensor | None]
    ) -> tuple[bytearray, list[int]] | None:
        """What `_survey` would find, at a fraction of its cost, if all is as in the last pass."""
        usual, tracked = self._usual, self._layout.tracked
        if usual is None or self._pauses or self._overlap.started:
            return None
        # Gradients that this pass did not reach must be absent, as they then need no checks.
        present = bytearray([gradient is not None for gradient in gradients])
        if present != usual.flags or bytearray([each.local for each in tracked]) != present:
            return None
        if not usual.fits(*compress(gradients, present)):
            return None
        return present, [0 if gradient is None else gradient.data_ptr() for gradient in gradients]

    def _survey(self, stepping: Sequence[Tracked] | None) -> tuple[bytearray, list[int]]:
        """This rank's flags and addresses. `step()` sends its parameters even inside no_sync()."""
        flags, addresses = bytearray(), []
        forced, sent = set(stepping or ()), self._overlap.started
        for each in self._layout.tracked:
            gradient = each.gradient()
            address, flag = each.address(gradient), 0
            if gradient is not None and each.local and (not each.paused or each in forced):
                if gradient.requires_grad:
                    raise JobError(
                        f"the gradient of {each.name} is itself differentiable, and dpar does not "
                        "support backward(create_graph=True). Use torch.autograd.grad for the "
                        "inner gradient, and a plain backward() for the final loss."
                    )
                flag = DENSE if address or gradient.layout is torch.strided else SPARSE
            if address < 0 and (flag or each.form is not None):
                flag |= MISFIT
            if sent and self._overlap.must_resend(each, address):
                flag |= RESEND
            flags.append(flag)
            addresses.append(address)
        if stepping is not None and flags:
            flags[0] |= LATE
        return flags, addresses

    def _average(self, part: Part, flags: bytes, addresses: list[int], was_sent: bool) -> None:
        sources = targets = [addresses[index] for index in part.indices]
        kinds = {flags[index] for index in part.indices}
        if kinds != {DENSE} or not all(sources):
            was_sent &= not any(flag & (RESEND | SPARSE) for flag in kinds)
            targets = [0] * len(sources)
            for position, index in enumerate(part.indices):
                if flags[index] & DENSE:
                    sources[position] = sources[position] or _make_dense(
                        self._layout.tracked[index]
                    )
                    targets[position] = sources[position]
        if any(flag & DENSE for flag in kinds):
            with self._layout.scope(part):
                if was_sent:
                    part.flat.scatter(part.bucket, targets)
                else:
                    part.flat.mean(part.bucket, sources, targets)


def _chosen(gradients: list[Tensor | None], flags: bytes) -> list[Tensor]:
    return cast(list[Tensor], list(compress(gradients, flags)))


def _make_dense(tracked: Tracked) -> int:
    """Give a dense gradient to a parameter that has one only on other ranks."""
    parameter = tracked.parameter()
    assert parameter is not None and tracked.form is not None
    if parameter.grad is not None and parameter.grad.layout is torch.strided:
        return 0  # It has no elements, and so no address.
    dense = tracked.form.new_gradient().zero_()
    parameter.grad = dense if parameter.grad is None else dense.add_(parameter.grad)
    return dense.data_ptr()
