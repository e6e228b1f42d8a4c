"""Gradients that their mean overwrites while backward still runs, as in a large model on a GPU.

That saves a second copy of them all. It is safe because a mean is linear: if every rank holds the
mean of what was sent, plus whatever came later, a second exchange gives the mean of everything.
So autograd waits for the transfer before it adds to such a gradient, and a rank that has no
gradient yet receives the mean in a stand-in.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from dpar.comm.group import Group
from dpar.errors import JobError
from dpar.sync.bucket import Bucket
from dpar.sync.exchange import Exchange, Handle
from dpar.sync.layout import KEPT, LOST, RESEND
from dpar.sync.shards import ScatterBucket
from dpar.sync.tracked import Seal, Tracked


@dataclass
class _Sent:
    """One gradient of a bucket that has left."""

    tensor: Tensor | None  # Where the mean goes. Holding it keeps its memory from being reused.
    seal: Seal | None  # Until the transfer has been waited for. A stand-in has none.
    flag: int  # KEPT, LOST, both if it was written too early, or 0 for a stand-in.
    is_scattered: bool
    handle: Handle | None = None


class InPlace:
    """The streamed buckets of one backward pass."""

    def __init__(self, group: Group) -> None:
        self._group, self._exchange = group, group.shared(Exchange)
        self._sent: dict[Tracked, _Sent] = {}
        self._forgotten: set[Tracked] = set()

    def start(self, bucket: Bucket, expected: dict[Tracked, int], members: list[Tracked]) -> Handle:
        """Send the `expected` members, given with their addresses. All ranks expect the same."""
        sent, addresses = {}, dict.fromkeys(members, 0)
        is_scattered = isinstance(bucket, ScatterBucket)
        for each, address in expected.items():
            gradient = each.gradient()
            if address < 0 or each.form is None or each in self._forgotten:
                sent[each] = _Sent(None, None, LOST, is_scattered)
            elif gradient is None or gradient.is_sparse:
                stand_in = each.form.new_gradient().zero_()
                sent[each] = _Sent(stand_in, None, 0, is_scattered)
                addresses[each] = stand_in.data_ptr()
            else:
                sent[each] = _Sent(gradient, Seal(gradient), KEPT, is_scattered)
                addresses[each] = address
        handle = self._exchange.start(bucket, list(addresses.values()), background=True)
        for record in sent.values():
            record.handle = handle
        self._sent |= sent
        return handle

    def wait_for(self, tracked: Tracked) -> None:
        """Let later work on the current stream read and write this gradient."""
        if (sent := self._sent.get(tracked)) is not None and sent.handle is not None:
            sent.handle.wait()
            self._check(tracked, sent)

    def forget(self, members: Iterable[Tracked]) -> None:
        """These gradients are about to be zeroed, in a pass that failed and never ended."""
        for each in members:
            self.wait_for(each)
            self._forgotten.add(each)
            if each in self._sent:
                self._sent[each].flag = LOST

    def flag(self, tracked: Tracked) -> int:
        if (sent := self._sent.get(tracked)) is None:
            return 0
        self._check(tracked, sent)
        return sent.flag | RESEND if sent.flag & LOST else sent.flag

    def finish(self, tracked: list[Tracked], flags: bytes) -> bool:
        """Put the stand-ins to use, given all the ranks' flags. Return whether there were any."""
        everything, self._sent, self._forgotten = self._sent, {}, set()
        for handle in dict.fromkeys(sent.handle for sent in everything.values()):
            assert handle is not None
            handle.wait()
        has_stand_ins = False
        for each, flag in zip(tracked, flags, strict=True) if everything else ():
            if flag & KEPT and flag & LOST:
                raise JobError(
                    f"the gradient of {each.name} was zeroed or changed while its mean was "
                    "overwriting it, so part of the mean is lost. Change gradients after backward, "
                    "or in their own hooks. After a failed backward, call optimizer.zero_grad() "
                    "on every rank.",
                    on_every_rank=True,
                )
            if flag & KEPT and not everything[each].flag:
                self._add_stand_in(each, everything[each])
                has_stand_ins = True
        return has_stand_ins

    def _check(self, tracked: Tracked, sent: _Sent) -> None:
        seal, sent.seal, gradient = sent.seal, None, tracked.gradient()
        if seal is None:
            return
        if gradient is None:
            sent.flag = LOST
        elif not seal.is_intact(gradient):
            sent.flag = KEPT | LOST
        elif sent.is_scattered:
            tracked.scattered = weakref.ref(gradient)

    def _add_stand_in(self, tracked: Tracked, sent: _Sent) -> None:
        parameter, mean = tracked.parameter(), sent.tensor
        assert parameter is not None and mean is not None
        if parameter.grad is not None:
            if sent.is_scattered:
                tracked.keep_own_piece(mean, self._group.rank, self._group.size)
            mean.add_(parameter.grad)
        elif sent.is_scattered:
            tracked.scattered = weakref.ref(mean)
        parameter.grad = mean
