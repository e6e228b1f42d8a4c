"""Averages gradients as each backward pass ends. naive.py gives the same result in a few lines.

A hook on each parameter asks autograd for a call at the end of the pass. There the ranks agree on
which gradients exist, and average the buckets that hold any.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import NamedTuple, cast

import torch
from torch import Tensor

from dpar.comm.group import Group
from dpar.errors import JobError
from dpar.exchange.bucket import Bucket
from dpar.exchange.exchange import Exchange, Handle
from dpar.nn.collectives import Communicating
from dpar.nn.gradients.layout import DENSE, MISFIT, RESEND, SPARSE, Layout
from dpar.nn.gradients.overlap import Overlap
from dpar.nn.gradients.sparse import mean_sparse
from dpar.nn.gradients.tracked import Seal, Tracked, TrackedOptimizer
from dpar.util.torch_private import after_outermost_backward, current_backward_id, same_forms


class _LastPass(NamedTuple):
    """A pass with nothing but well-placed dense gradients, which the next is likely to repeat."""

    flags: bytes
    has_same_forms: Callable[..., bool]


class Reducer:
    """Get it with `group.shared`: one pass may reach different optimizers on different ranks."""

    def __init__(self, group: Group) -> None:
        self._group, self._exchange = group, group.shared(Exchange)
        self._layout = Layout(group, several_buckets=True)
        self._overlap = Overlap(group, self._layout)
        self._by_id: dict[int, Tracked] = {}
        self._backward_ids: set[int] = set()  # The passes that will end in an exchange.
        self._without_exchange: set[TrackedOptimizer] = set()  # Since their step began.
        self._pauses = 0
        self._last_pass: _LastPass | None = None
        group.on_close(self._close)

    def track(self, parameter: Tensor, name: str, optimizer: TrackedOptimizer | None) -> Tracked:
        """Average the gradient of `parameter` from now on, for `optimizer` if one applies it."""
        self._last_pass = None
        tracked = self._by_id.get(id(parameter))
        if tracked is None or tracked.parameter() is not parameter:
            tracked = self._by_id[id(parameter)] = Tracked(parameter, name)
            self._layout.tracked.append(tracked)
            if parameter.is_floating_point() or parameter.is_complex():
                # torch refuses a hook on a frozen parameter, but keeps one across freezing.
                trainable, hook = parameter.requires_grad, partial(self._on_gradient, tracked)
                parameter.requires_grad_(True)
                tracked.hook = parameter.register_post_accumulate_grad_hook(hook)
                parameter.requires_grad_(trainable)
        if optimizer is not None:
            tracked.optimizer, tracked.form = optimizer, None
        return tracked

    @contextmanager
    def no_sync(self, optimizer: TrackedOptimizer) -> Iterator[None]:
        unowned = [each for each in optimizer.bystanders if each.optimizer is None]
        members = optimizer.members + unowned
        self._pauses += 1
        for each in members:
            each.pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            for each in members:
                each.pauses -= 1

    def expect_gradients(self) -> None:
        """Exchange at the end of the running backward pass, whatever it reaches on this rank."""
        if self._layout.tracked and not self._pauses:
            self._exchange_after_backward()

    def begin_step(self, optimizer: TrackedOptimizer) -> None:
        """Other ranks may run backward in this step, so this one must join even if it runs none."""
        self._without_exchange.add(optimizer)

    def prepare(self, optimizer: TrackedOptimizer) -> None:
        """Before an update, average what no backward pass has: hand-made or unsynchronised."""
        for each in optimizer.members:
            gradient = each.gradient()
            if gradient is None:
                each.is_local = False
            elif each.global_gradient is None or each.global_gradient() is not gradient:
                each.is_local = True
            if each.seal is not None:
                seal, each.seal = each.seal, None
                if gradient is not None and not seal.is_intact(gradient):
                    raise JobError(
                        f"the gradient of {each.name} was clipped or scaled before it was global "
                        "on every rank. Run the last backward before step() on every rank, "
                        "outside no_sync(), on a loss from dpar.global_mean."
                    )
        if optimizer in self._without_exchange or any(each.is_local for each in optimizer.members):
            self._reduce(optimizer.members)

    def forget(self, optimizer: TrackedOptimizer) -> None:
        """Whatever is in `.grad` at the next update may have been written there by hand."""
        for each in optimizer.members:
            each.is_local, each.global_gradient, each.seal = False, None, None

    @torch.compiler.disable
    def _on_gradient(self, tracked: Tracked, parameter: Tensor) -> None:
        tracked.is_local = True
        if tracked.pauses:
            gradient = parameter.grad
            tracked.seal = None if gradient is None else Seal(gradient)
            return
        if current_backward_id() not in self._backward_ids:
            self._exchange_after_backward()
        if self._overlap.is_worthwhile:
            self._overlap.on_gradient(tracked)

    def _exchange_after_backward(self) -> None:
        backward_id = current_backward_id()
        if backward_id not in self._backward_ids:
            self._backward_ids.add(backward_id)
            after_outermost_backward(self._on_backward_end)

    def _on_backward_end(self) -> None:
        if self._backward_ids:  # Nested passes each ask for an exchange, and one serves them all.
            self._backward_ids.clear()
            self._reduce(None)

    @torch.compiler.disable
    @torch.no_grad()
    def _reduce(self, stepping: Sequence[Tracked] | None) -> None:
        """`stepping` are the parameters of the optimizer that asks, or None at a pass's end."""
        with Communicating(self._group, "gradient exchange"):
            layout, is_late = self._layout, stepping is not None
            gradients = [each.gradient() for each in layout.tracked]
            repeated = None if is_late else self._survey_a_repeat(gradients)
            mine, addresses = repeated or self._survey(stepping or ())

            flags, is_unanimous, is_any_rank_late = layout.agree(mine, is_late=is_late)
            kinds, handles = set(flags), self._overlap.end_pass()
            if any(flag & MISFIT for flag in kinds):
                _abandon(handles)
                flags = layout.rebuild(flags)
                self._by_id = {id(each.parameter()): each for each in layout.tracked}
                addresses = [each.address(each.gradient()) for each in layout.tracked]

            try:  # Early buckets are unpacked while later ones still travel.
                for bucket in layout.buckets:
                    self._average(bucket, flags, addresses, handles.get(bucket))
            except Exception:
                _abandon(handles)
                raise

            ranks_were_alike = is_unanimous and not is_late
            if not (repeated and ranks_were_alike):
                self._average_sparse(flags)
                gradients = [each.gradient() for each in layout.tracked]
                self._last_pass = None
                if ranks_were_alike and kinds - {0} == {DENSE}:
                    present = cast(list[Tensor], list(compress(gradients, flags)))
                    self._last_pass = _LastPass(flags, same_forms(present))
            # A late rank has gone past any clipping, so the others must not clip either.
            self._note_global(gradients, flags, seal=is_any_rank_late and not is_late)
            self._overlap.plan_next(flags, ranks_were_alike=ranks_were_alike)
            self._without_exchange.clear()

    def _survey(self, stepping: Sequence[Tracked]) -> tuple[bytes, list[int]]:
        """This rank's flags and addresses. `step()` sends its parameters even inside no_sync()."""
        flags, addresses = bytearray(), []
        forced, has_started = set(stepping), self._overlap.started > 0
        for each in self._layout.tracked:
            gradient = each.gradient()
            address, flag = each.address(gradient), 0
            if gradient is not None and each.is_local and (not each.pauses or each in forced):
                if gradient.requires_grad:
                    raise JobError(
                        f"the gradient of {each.name} is itself differentiable, and dpar does not "
                        "support backward(create_graph=True). Use torch.autograd.grad for the "
                        "inner gradient, and a plain backward() for the final loss."
                    )
                flag = DENSE if address or gradient.layout is torch.strided else SPARSE
            if address < 0 and (flag or each.form is not None):
                flag |= MISFIT
            if has_started and self._overlap.must_resend(each, address):
                flag |= RESEND
            flags.append(flag)
            addresses.append(address)
        return bytes(flags), addresses

    def _survey_a_repeat(self, gradients: list[Tensor | None]) -> tuple[bytes, list[int]] | None:
        """What `_survey` would find, at a fraction of its cost, if all is as in the last pass."""
        last = self._last_pass
        if last is None or self._pauses or self._overlap.started:
            return None
        # Gradients that this pass did not reach must be absent, as they then need no checks.
        present = bytes([DENSE if gradient is not None else 0 for gradient in gradients])
        reached = bytes([DENSE if each.is_local else 0 for each in self._layout.tracked])
        if not (present == reached == last.flags):
            return None
        if not last.has_same_forms(*compress(gradients, present)):
            return None
        return present, [0 if gradient is None else gradient.data_ptr() for gradient in gradients]

    def _average(
        self, bucket: Bucket, flags: bytes, addresses: list[int], early: Handle | None
    ) -> None:
        """Leave the mean in each of the bucket's gradients that is dense on any rank."""
        sources = targets = [addresses[index] for index in bucket.indices]
        kinds = {flags[index] for index in bucket.indices}
        if kinds != {DENSE} or not all(sources):
            targets = [0] * len(sources)
            for place, index in enumerate(bucket.indices):
                if flags[index] & DENSE:
                    sources[place] = sources[place] or self._layout.tracked[index].make_dense()
                    targets[place] = sources[place]

        is_needed = any(flag & DENSE for flag in kinds)
        if early is not None:
            if is_needed and not any(flag & (RESEND | SPARSE) for flag in kinds):
                early.wait(targets)
                return
            early.wait()
        if is_needed:
            self._exchange.start(bucket, sources).wait(targets)

    def _average_sparse(self, flags: bytes) -> None:
        for each, flag in zip(self._layout.tracked, flags, strict=True):
            if flag & SPARSE and not flag & DENSE and (parameter := each.parameter()) is not None:
                mean_sparse(self._group, each.name, parameter)

    def _note_global(self, gradients: list[Tensor | None], flags: bytes, *, seal: bool) -> None:
        averaged = DENSE | SPARSE
        for each, gradient, flag in zip(self._layout.tracked, gradients, flags, strict=True):
            if flag & averaged and gradient is not None:
                each.is_local, each.global_gradient = False, weakref.ref(gradient)
                each.seal = Seal(gradient) if seal else None

    def _close(self) -> None:
        for each in self._layout.tracked:
            if each.hook is not None:
                each.hook.remove()
        self._overlap.end_pass()
        self._layout.buckets = []


def _abandon(handles: dict[Bucket, Handle]) -> None:
    """Let transfers end unread, so that their buckets can be packed again."""
    while handles:
        handles.popitem()[1].wait()
