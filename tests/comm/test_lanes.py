import threading
from types import SimpleNamespace

import pytest

from dpar.comm.lanes import AlternatingLane, ThreadLane
from dpar.comm.watch.group import Group


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_partial_drain_waits_for_the_early_transfers_alone(threads):
    may_end, ended = [threading.Event() for _ in range(5)], set()

    def allreduce(number, op):
        may_end[number].wait(10)
        ended.add(number)

    backend, group = SimpleNamespace(allreduce=allreduce), Group(0, [0], 10)
    lanes = [ThreadLane(lambda wait: backend, group) for _ in range(threads)]
    lane = AlternatingLane(lanes)
    for number in range(5):
        lane.submit(number, owner=None)
    for number in range(5):
        threading.Timer(0.01, may_end[number].set).start()
        lane.drain(but_last=4 - number)
        assert ended == set(range(number + 1))
    for each in lanes:
        each.close()
