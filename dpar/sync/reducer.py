"""Averages gradients as each backward pass ends. naive.py gives the same result in a few lines.

A hook on each parameter asks autograd for a call at the end of the pass. There the ranks agree on
which gradients exist, and average the buckets that hold any.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

import torch
from torch import Tensor

from dpar.comm.group import Group
from dpar.errors import JobError
from dpar.sync import sizes
from dpar.sync.bucket import Bucket
from dpar.sync.communicating import Communicating
from dpar.sync.exchange import Exchange, Handle
from dpar.sync.layout import DENSE, MISFIT, RESEND, SPARSE, Layout
from dpar.sync.ledger import Ledger
from dpar.sync.overlap import Overlap
from dpar.sync.replay import Replay
from dpar.sync.shards import ScatterBucket
from dpar.sync.sparse import mean_sparse
from dpar.sync.tracked import Tracked, TrackedOptimizer, gradients_of
from dpar.util.torch_private import (
    after_outermost_backward,
    compiled_graphs_split,
    current_backward_id,
    is_about_to_accumulate,
    never_traced,
)


class Reducer:
    """Get it with `group.shared`: one pass may reach different optimizers on different ranks."""

    def __init__(self, group: Group) -> None:
        self._group, self._exchange = group, group.shared(Exchange)
        self._layout = Layout(group)
        self._ledger = Ledger(group.rank, group.size)
        self._local = self._ledger.local
        self._overlap = Overlap(group, self._layout, self._ledger)
        self._by_id: dict[int, Tracked] = {}
        self._backward_ids: set[int] = set()  # The passes that will end in an exchange.
        self._without_exchange: set[TrackedOptimizer] = set()  # Since their step began.
        self._misplaced: set[Tracked] = set()  # Their place in the order has changed.
        self._pauses = 0
        self._replay: Replay | None = None
        # What to call after the exchange of each backward pass that every rank has run.
        self.after_backward: dict[TrackedOptimizer, Callable[[], None]] = {}
        group.on_close(self._close)
        if self._overlap.is_worthwhile:
            # A compiled graph's gradients all come at its end, when nothing is left to overlap.
            splitting = ExitStack()
            splitting.enter_context(compiled_graphs_split(sizes.GPU_BUCKET_BYTES))
            group.on_close(splitting.close)

    def track(self, parameter: Tensor, name: str, optimizer: TrackedOptimizer | None) -> Tracked:
        """Average the gradient of `parameter` from now on, for `optimizer` if one applies it."""
        self._replay = None
        tracked = self._by_id.get(id(parameter))
        if tracked is None or tracked.parameter() is not parameter:
            tracked = self._by_id[id(parameter)] = Tracked(parameter, name)
            self._layout.tracked.append(tracked)
            if parameter.is_floating_point() or parameter.is_complex():
                hook = self._hook_for(tracked)
                with _unfrozen(parameter):
                    tracked.hook = parameter.register_post_accumulate_grad_hook(hook)
        if optimizer is not None:
            self._ledger.unscatter(tracked)
            tracked.has_several_optimizers |= tracked.optimizer is not None
            tracked.optimizer, tracked.form = optimizer, None
        return tracked

    def restore_order(self, optimizer: TrackedOptimizer, arrivals: Sequence[int]) -> None:
        """Lay the buckets out as a saved run did, since the layout decides how sums are rounded."""
        if self._overlap.is_worthwhile and len(arrivals) == len(optimizer.members):
            for each, arrival in zip(optimizer.members, arrivals, strict=True):
                if each.arrival != arrival:
                    each.arrival, self._replay = arrival, None
                    self._misplaced.add(each)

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
        if self._ledger.has_local(optimizer.members) or optimizer in self._without_exchange:
            self._reduce(optimizer.members)

    def average_again(self, optimizer: TrackedOptimizer) -> None:
        """For means that each rank has changed in its own way."""
        self._local.update(optimizer.members)
        self._reduce(optimizer.members)

    def forget(self, optimizer: TrackedOptimizer, *, zeroing: bool = False) -> None:
        """Whatever is in `.grad` at the next update may have been written there by hand."""
        if zeroing and self._backward_ids:
            self._overlap.in_place.forget(optimizer.members)
        if self._layout.scatters:
            self._ledger.end_scattering(optimizer.members, zeroing=zeroing)
        self._ledger.forget(optimizer.members)

    @never_traced
    def _before_gradient(self, tracked: Tracked, term: Tensor | None) -> Tensor | None:
        """Autograd is about to add to a gradient that an exchange may have overwritten."""
        self._overlap.before_gradient(tracked)
        if tracked.scattered is not None and is_about_to_accumulate():
            self._ledger.unscatter(tracked)
        # A view keeps its base alive, which would look like another user of the memory.
        return None if term is None or term.requires_grad else term.detach()

    def _hook_for(self, tracked: Tracked) -> Callable[[Tensor], None]:
        """A closure, because it is the cheapest thing that autograd can call for every tensor."""
        note_local, backward_ids = self._local.add, self._backward_ids
        overlap = self._overlap if self._overlap.is_worthwhile else None

        def on_gradient(parameter: Tensor) -> None:
            note_local(tracked)
            if tracked.pauses:
                self._ledger.seal(tracked)
                return
            if current_backward_id() not in backward_ids:
                self._exchange_after_backward()
            if overlap is not None:
                overlap.on_gradient(tracked, parameter)

        return never_traced(on_gradient)

    @torch.compiler.disable
    def _exchange_after_backward(self) -> None:
        backward_id = current_backward_id()
        if backward_id not in self._backward_ids:
            self._backward_ids.add(backward_id)
            after_outermost_backward(self._on_backward_end)

    def _on_backward_end(self) -> None:
        if self._backward_ids:  # Nested passes each ask for an exchange, and one serves them all.
            self._backward_ids.clear()
            if self._reduce(None):
                for callback in self.after_backward.values():
                    callback()

    @torch.compiler.disable
    @torch.no_grad()
    def _reduce(self, stepping: Sequence[Tracked] | None) -> bool:
        """`stepping` are the parameters of the optimizer that asks, or None at a pass's end.

        Returns whether every rank is at a pass's end.
        """
        with Communicating(self._group, "gradient exchange"):
            layout, is_late = self._layout, stepping is not None
            replay, repeated = self._replay, None
            if replay is not None and not (is_late or self._pauses or self._overlap.started):
                repeated = replay.gradients(self._local)
            if replay is not None and repeated is not None:
                mine, addresses = replay.flags, replay.addresses(repeated)
            else:
                mine, addresses = self._survey(stepping or ())

            flags, is_unanimous, is_any_rank_late = layout.agree(mine, is_late=is_late)
            if layout.streams and not is_unanimous:
                # A rank that was behind has only now started its buckets, which changes its flags.
                mine, addresses = self._survey(stepping or ())
                flags, repeated = layout.agree(mine, is_late=is_late).flags, None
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
            if layout.scatters:
                self._clear_foreign_parts()

            ranks_were_alike = is_unanimous and not is_late
            if replay is not None and repeated is not None and ranks_were_alike:
                self._ledger.note_means(replay.members, repeated)
            else:
                self._average_sparse(flags)
                # A late rank has gone past any clipping, so the others must not clip either.
                self._note_means(flags, seal=is_any_rank_late and not is_late)
                is_regular = ranks_were_alike and kinds - {0} == {DENSE}
                self._replay = Replay(layout.tracked, flags) if is_regular else None
            self._overlap.plan_next(flags, ranks_were_alike=ranks_were_alike)
            self._without_exchange.clear()
            return not is_any_rank_late

    def _rebuild(self, flags: bytes) -> bytes:
        layout = self._layout
        flags = layout.rebuild(flags, self._overlap.arrivals)
        self._misplaced.clear()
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
        forced, overlap, local = set(stepping), self._overlap, self._local
        for each in self._layout.tracked:
            gradient = each.gradient()
            address, flag = each.address(gradient), 0
            if gradient is not None and each in local and (not each.pauses or each in forced):
                if gradient.requires_grad:
                    raise JobError(
                        f"the gradient of {each.name} is itself differentiable, and dpar does not "
                        "support backward(create_graph=True). Use torch.autograd.grad for the "
                        "inner gradient, and a plain backward() for the final loss."
                    )
                flag = DENSE if address or gradient.layout is torch.strided else SPARSE
            if (address < 0 and (flag or each.form is not None)) or each in self._misplaced:
                flag |= MISFIT
            if overlap.is_worthwhile:
                flag |= overlap.flag(each, gradient, address)
            flags.append(flag)
            addresses.append(address)
        return bytes(flags), addresses

    def _average(
        self, bucket: Bucket, flags: bytes, addresses: list[int], early: Handle | None
    ) -> None:
        """Leave the mean in each of the bucket's gradients that is dense on any rank."""
        sources = targets = [addresses[index] for index in bucket.indices]
        kinds = set(map(flags.__getitem__, bucket.indices))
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
                self._ledger.unscatter(each)
            self._exchange.start(bucket, sources).wait(targets)
        if isinstance(bucket, ScatterBucket):
            for each in averaged:
                each.scattered = weakref.ref(cast(Tensor, each.gradient()))

    def _clear_foreign_parts(self) -> None:
        """Nothing needs them, and as zeros they show a drift check what is added to them."""
        for each in self._layout.tracked:
            if each.optimizer is not None and each.optimizer.is_being_checked:
                for part in each.foreign_parts(self._group.rank):
                    part.data.zero_()  # Or the ledger would take it for a write of the user's.

    def _average_sparse(self, flags: bytes) -> None:
        for each, flag in zip(self._layout.tracked, flags, strict=True):
            if flag & SPARSE and not flag & DENSE and (parameter := each.parameter()) is not None:
                mean_sparse(self._group, each.name, parameter)

    def _note_means(self, flags: bytes, *, seal: bool) -> None:
        averaged = [
            each
            for each, flag in zip(self._layout.tracked, flags, strict=True)
            if flag & (DENSE | SPARSE) and each.gradient() is not None
        ]
        self._ledger.note_means(averaged, cast(list[Tensor], gradients_of(averaged)))
        for each in averaged if seal else ():
            self._ledger.seal(each)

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


def _abandon(handles: dict[Bucket, Handle]) -> None:
    """Let transfers end unread, so that their buckets can be packed again."""
    while handles:
        handles.popitem()[1].wait()
