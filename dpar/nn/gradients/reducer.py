"""Averages gradients as each backward pass ends. naive.py gives the same result in a few lines.

A hook on each parameter asks autograd for a call at the end of the pass. There the ranks agree on
which gradients exist, and average the buckets that hold any.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from typing import NamedTuple, cast

import torch
from torch import Tensor

from dpar.comm.group import Group
from dpar.errors import JobError
from dpar.exchange import sizes
from dpar.exchange.bucket import Bucket
from dpar.exchange.exchange import Exchange, Handle
from dpar.exchange.shards import ScatterBucket
from dpar.nn.collectives import Communicating
from dpar.nn.gradients.layout import DENSE, MISFIT, RESEND, SPARSE, Layout
from dpar.nn.gradients.overlap import Overlap
from dpar.nn.gradients.sparse import mean_sparse
from dpar.nn.gradients.tracked import Seal, Tracked, TrackedOptimizer
from dpar.util.torch_private import (
    after_outermost_backward,
    compiled_graphs_split,
    current_backward_id,
    never_traced,
    same_forms,
)


class _LastPass(NamedTuple):
    """A pass with nothing but well-placed dense gradients, which the next is likely to repeat."""

    flags: bytes
    has_same_forms: Callable[..., bool]


class Reducer:
    """Get it with `group.shared`: one pass may reach different optimizers on different ranks."""

    def __init__(self, group: Group) -> None:
        self._group, self._exchange = group, group.shared(Exchange)
        self._layout = Layout(group)
        self._overlap = Overlap(group, self._layout)
        self._by_id: dict[int, Tracked] = {}
        self._backward_ids: set[int] = set()  # The passes that will end in an exchange.
        self._without_exchange: set[TrackedOptimizer] = set()  # Since their step began.
        self._pauses = 0
        self._last_pass: _LastPass | None = None
        group.on_close(self._close)
        if self._overlap.is_worthwhile:
            # A compiled graph's gradients all come at its end, when nothing is left to overlap.
            splitting = ExitStack()
            splitting.enter_context(compiled_graphs_split(sizes.GPU_BUCKET_BYTES))
            group.on_close(splitting.close)

    def track(self, parameter: Tensor, name: str, optimizer: TrackedOptimizer | None) -> Tracked:
        """Average the gradient of `parameter` from now on, for `optimizer` if one applies it."""
        self._last_pass = None
        tracked = self._by_id.get(id(parameter))
        if tracked is None or tracked.parameter() is not parameter:
            tracked = self._by_id[id(parameter)] = Tracked(parameter, name)
            self._layout.tracked.append(tracked)
            if parameter.is_floating_point() or parameter.is_complex():
                hook = partial(self._on_gradient, tracked)
                with _unfrozen(parameter):
                    tracked.hook = parameter.register_post_accumulate_grad_hook(hook)
        if optimizer is not None:
            tracked.unscatter(self._group.rank, self._group.size)
            tracked.has_several_optimizers |= tracked.optimizer is not None
            tracked.optimizer, tracked.form = optimizer, None
        return tracked

    def restore_order(self, optimizer: TrackedOptimizer, arrivals: Sequence[int]) -> None:
        """Lay the buckets out as a saved run did, since the layout decides how sums are rounded."""
        if self._overlap.is_worthwhile and len(arrivals) == len(optimizer.members):
            for each, arrival in zip(optimizer.members, arrivals, strict=True):
                if each.arrival != arrival:
                    each.arrival, each.form, self._last_pass = arrival, None, None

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

    def forget(self, optimizer: TrackedOptimizer, *, zeroing: bool = False) -> None:
        """Whatever is in `.grad` at the next update may have been written there by hand."""
        if zeroing and self._backward_ids:
            self._overlap.in_place.forget(optimizer.members)
        if zeroing and self._layout.scatters:
            for each in optimizer.members:
                each.scattered = None
        for each in optimizer.members:
            each.is_local, each.global_gradient, each.seal = False, None, None

    @torch.compiler.disable
    def _before_gradient(self, tracked: Tracked, term: Tensor) -> None:
        """Autograd is about to add to a gradient that an exchange may have overwritten."""
        self._overlap.in_place.wait_for(tracked)
        tracked.unscatter(self._group.rank, self._group.size)

    @never_traced
    def _on_gradient(self, tracked: Tracked, parameter: Tensor) -> None:
        tracked.is_local = True
        if tracked.pauses:
            _seal(tracked, parameter.grad)
            return
        if current_backward_id() not in self._backward_ids:
            self._exchange_after_backward()
        if self._overlap.is_worthwhile:
            self._overlap.on_gradient(tracked, parameter)

    @torch.compiler.disable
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
            has_new_gradients = self._overlap.in_place.finish(layout.tracked, flags)
            if has_misfits := any(flag & MISFIT for flag in kinds):
                _abandon(handles)
                flags = self._rebuild(flags)
            if has_new_gradients or has_misfits:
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

    def _rebuild(self, flags: bytes) -> bytes:
        layout = self._layout
        flags = layout.rebuild(flags, self._overlap.arrivals)
        self._by_id = {id(each.parameter()): each for each in layout.tracked}
        for bucket in layout.buckets:
            if bucket.is_streamed or isinstance(bucket, ScatterBucket):
                for each in layout.members(bucket):
                    if each.pre_hook is None and (parameter := each.parameter()) is not None:
                        with _unfrozen(parameter):
                            hook = partial(self._before_gradient, each)
                            each.pre_hook = parameter.register_hook(hook)
        return flags

    def _survey(self, stepping: Sequence[Tracked]) -> tuple[bytes, list[int]]:
        """This rank's flags and addresses. `step()` sends its parameters even inside no_sync()."""
        flags, addresses = bytearray(), []
        forced, overlap = set(stepping), self._overlap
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
            if overlap.is_worthwhile:
                flag |= overlap.flag(each, gradient, address)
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
        is_sent = early is not None and not any(flag & (RESEND | SPARSE) for flag in kinds)
        if early is not None and not bucket.is_streamed:
            early.wait(targets if is_needed and is_sent else None)
        if not is_needed:
            return
        averaged = []
        if self._layout.scatters:
            averaged = [self._layout.tracked[i] for i in bucket.indices if flags[i] & DENSE]
        if not is_sent:
            for each in averaged:
                each.unscatter(self._group.rank, self._group.size)
            self._exchange.start(bucket, sources).wait(targets)
        if isinstance(bucket, ScatterBucket):
            for each in averaged:
                each.scattered = weakref.ref(cast(Tensor, each.gradient()))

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
            for hook in filter(None, (each.hook, each.pre_hook)):
                hook.remove()
        self._overlap.end_pass()
        self._layout.buckets = []


@contextmanager
def _unfrozen(parameter: Tensor) -> Iterator[None]:
    """torch refuses a hook on a frozen parameter, but keeps one across freezing."""
    trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    yield
    parameter.requires_grad_(trainable)


@torch.compiler.disable
def _seal(tracked: Tracked, gradient: Tensor | None) -> None:
    tracked.seal = None if gradient is None else Seal(gradient)


def _abandon(handles: dict[Bucket, Handle]) -> None:
    """Let transfers end unread, so that their buckets can be packed again."""
    while handles:
        handles.popitem()[1].wait()
