import threading
from functools import partial

import pytest

from dpar.monitor.waiter import Waiter
from dpar.sync.worker import Worker


def new_worker():
    return Worker(lambda wait: None, Waiter("", [0], 10))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_handle_waits_for_its_own_transfer_and_no_later_one(threads):
    may_end, ended = [threading.Event() for _ in range(5)], set()

    def transfer(number, backend):
        may_end[number].wait(10)
        ended.add(number)

    workers = [new_worker() for _ in range(threads)]
    waits = [workers[number % threads].submit(partial(transfer, number)) for number in range(5)]
    for number, wait in enumerate(waits):
        threading.Timer(0.01, may_end[number].set).start()
        wait()
        assert ended == set(range(number + 1))
    for each in workers:
        each.close()


def test_after_a_failure_no_later_transfer_passes_for_done():
    worker = new_worker()
    for wait in [worker.submit(lambda backend, n=number: 1 / n) for number in (0, 1)]:
        with pytest.raises(ZeroDivisionError):
            wait()
    worker.close()
