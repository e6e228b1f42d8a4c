"""The plain path's first half: the ranks find out which gradients they have between them."""

from collections.abc import Collection, Set

from dpar.errors import JobError
from dpar.sync.layout import Layout
from dpar.sync.parameters import DENSE, DROPPED, MISFIT, SPARSE, Holds, ParameterState
from dpar.sync.plan import BucketState, Plan

# More flags for each gradient, beside those of `ParameterState.survey`.
_PRESENT, _GONE, _UNPACKED, _DISCARDED = 8, 16, 32, 64


def survey_all_ranks(
    layout: Layout,
    plan: Plan,
    arrivals: Collection[ParameterState],
    paused: Set[ParameterState],
    news: int,
) -> tuple[bytes, int]:
    """Abandon `plan`. Returns the OR of the ranks' flags for each gradient, and of their `news`."""
    fates, stand_ins = plan.abandon(), set(plan.stand_ins).difference(arrivals)
    mine = bytearray()
    for each in layout.states:
        found = 0 if each in stand_ins else each.survey()
        flag = _PRESENT if found else 0
        if each in fates:
            flag |= _DISCARDED if fates[each] is BucketState.DISCARDED else _UNPACKED
        if each.parameter is DROPPED:
            flag |= _GONE | (MISFIT if each in arrivals else 0)
        elif each not in paused and (each in arrivals or each.holds is Holds.LOCAL):
            flag |= found
        elif each.spec is not None:  # It is sent if another rank has a new gradient there.
            flag |= found & MISFIT
        if not found:
            each.holds = Holds.UNKNOWN
        mine.append(flag)

    *flags, news = layout.combine(bytes([*mine, news]))
    for index, (each, flag) in enumerate(zip(layout.states, flags, strict=True)):
        if flag & _GONE:
            flags[index] |= MISFIT if flag & (DENSE | SPARSE) else 0
        elif flag & _UNPACKED and flag & _DISCARDED:
            raise JobError(
                f"the gradient of {each.name} was zeroed or changed on some ranks while its mean "
                "was on the way, so part of the mean is lost. Change gradients after backward. "
                "After a failed backward, call optimizer.zero_grad() and then comm.barrier() on "
                "every rank.",
                on_every_rank=True,
            )
        if each in stand_ins and not flag & _PRESENT:
            each.parameter.grad = None
    return bytes(flags), news
