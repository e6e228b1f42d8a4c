import threading
from types import SimpleNamespace

import pytest

from dpar.exchange.worker import Worker
from dpar.faults.waiter import Waiter


def worker_of(allreduce):
    return Worker(lambda wait: SimpleNamespace(allreduce=allreduce), Waiter(0, [0], 10))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_handle_waits_for_its_own_transfer_and_no_later_one(threads):
    may_end, ended = [threading.Event() for _ in range(5)], set()

    def allreduce(number, op):
        may_end[number].wait(10)
        ended.add(number)

    workers = [worker_of(allreduce) for _ in range(threads)]
    waits = [workers[number % threads].submit(number, owner=None) for number in range(5)]
    for number, wait in enumerate(waits):
        threading.Timer(0.01, may_end[number].set).start()
        wait()
        assert ended == set(range(number + 1))
    for each in workers:
        each.close()


def test_after_a_failure_no_later_transfer_passes_for_done():
    worker = worker_of(lambda number, op: 1 / number)
    for wait in [worker.submit(number, owner=None) for number in (0, 1)]:
        with pytest.raises(ZeroDivisionError):
            wait()
    worker.close()
