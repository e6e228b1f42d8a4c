"""cupy.cuda.nccl between the processes of one machine, with NCCL's rules enforced.

A call is queued like a kernel. When it runs, it sends its input to every other rank, and ends once
it has all of theirs. Hearing from a rank that is waiting makes a hostile stream run that far.
"""

import atexit
import os
import secrets
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from functools import partial, reduce
from multiprocessing.connection import Client, Listener

import numpy as np

from dpar.kernels.table import BFLOAT16
from tests.simulated_gpu import counts, device, driver, memory, streams, violations

CONSTANTS = {
    **{"NCCL_SUM": 0, "NCCL_PROD": 1, "NCCL_MAX": 2, "NCCL_MIN": 3},
    **{"NCCL_INT8": 0, "NCCL_UINT8": 1, "NCCL_INT32": 2, "NCCL_UINT32": 3, "NCCL_INT64": 4},
    **{"NCCL_UINT64": 5, "NCCL_FLOAT16": 6, "NCCL_FLOAT32": 7, "NCCL_FLOAT64": 8},
    "NCCL_BFLOAT16": 9,
}
_DTYPES = [*map(np.dtype, ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]), BFLOAT16]
# Like NCCL's max and min, fmax and fmin drop NaN.
_OPERATIONS = [np.add, np.multiply, np.fmax, np.fmin]

_EXIT_WAIT_S = 10
_inside_nccl = threading.Lock()
_latest_on_gpu = {}
_open_groups = []  # The sends and receives since each groupStart.


class NcclError(RuntimeError):
    pass


def get_version():
    return 22809


def get_unique_id():
    return secrets.token_bytes(128)


def groupStart():
    _open_groups.append([])


def groupEnd():
    if transfers := _open_groups.pop():
        transfers[0][0]._issue_group(transfers)


@contextmanager
def _one_thread_at_a_time():
    if not _inside_nccl.acquire(blocking=False):
        violations.report("two threads are in NCCL at once")
    try:
        time.sleep(0)  # The real calls release the GIL too.
        yield
    finally:
        _inside_nccl.release()


def _connect(unique_id, size, rank):
    """A connection to each other rank. Half of the id names the sockets, and half is their key."""
    name, key, links = f"\0dpar-nccl-{unique_id[:16].hex()}-", unique_id[64:], {}
    with Listener(f"{name}{rank}", backlog=size, authkey=key) as listener:
        for peer in range(rank):
            while peer not in links:
                try:
                    links[peer] = Client(f"{name}{peer}", authkey=key)
                except ConnectionRefusedError:
                    time.sleep(0.005)
            links[peer].send(rank)
        for _ in range(rank + 1, size):
            link = listener.accept()
            links[link.recv()] = link
    return links


class NcclCommunicator:
    def __init__(self, ndev, commId, rank, config=None):
        self._size, self._rank, self._gpu = ndev, rank, device.use_current()
        with _one_thread_at_a_time():
            self._links = _connect(commId, ndev, rank)
        place = os.environ.get("NCCL_HOSTID"), driver.visible()[self._gpu]
        for link in self._links.values():
            link.send(place)
        if len({place, *(link.recv() for link in self._links.values())}) < ndev:
            raise NcclError("NCCL_ERROR_INVALID_USAGE: two ranks are on one GPU")

        self._inboxes = {peer: deque() for peer in self._links}
        self._unfinished = deque()  # Where in its stream each call is.
        self._latest = None
        self._error = None
        self._kinds_run = set()
        self._graphs = []  # Those that have captured a call.
        self._replayed = []  # Likewise, in the order of their first replays.
        streams.start_background_thread()
        atexit.register(self._finish)
        for peer in self._links:
            threading.Thread(target=self._receive, args=[peer], daemon=True).start()

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        call = ("allReduce", count, _DTYPES[datatype].name, _OPERATIONS[op].__name__)
        buffers = (sendbuf, count), (recvbuf, count), 0
        self._issue(call, *buffers, stream, lambda rows: reduce(_OPERATIONS[op], rows))

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        call = ("broadcast", count, _DTYPES[datatype].name, f"from rank {root}")
        buffers = (sendbuff, count * (root == self._rank)), (recvbuff, count), 0
        self._issue(call, *buffers, stream, lambda rows: rows[root])

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        call = ("allGather", count, _DTYPES[datatype].name)
        buffers = (sendbuf, count), (recvbuf, count * self._size), count * self._rank
        self._issue(call, *buffers, stream, np.concatenate)

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        call = ("reduceScatter", recvcount, _DTYPES[datatype].name, _OPERATIONS[op].__name__)
        first = recvcount * self._rank
        buffers = (sendbuf, recvcount * self._size), (recvbuf, recvcount), -first
        self._issue(
            call, *buffers, stream, lambda rows: reduce(_OPERATIONS[op], rows)[first:][:recvcount]
        )

    def send(self, sendbuf, count, datatype, peer, stream):
        self._add_to_group("send", sendbuf, count, datatype, peer, stream)

    def recv(self, recvbuf, count, datatype, peer, stream):
        self._add_to_group("recv", recvbuf, count, datatype, peer, stream)

    def check_async_error(self):
        if self._error:
            raise NcclError(self._error)

    @streams.locked
    def destroy(self):
        self._require_no_graphs()
        last = self._latest
        if last and last.stream.finished < last.position:
            violations.report("an NCCL communicator was destroyed while one of its calls ran")
        atexit.unregister(self._finish)

    def _break_down(self, error="NCCL_ERROR_REMOTE_ERROR"):
        """For tests. From now on no call ends. With an empty `error`, nothing says why."""
        self._error = error

    @streams.locked
    def _finish(self):
        """Calls that nothing waited for must match the other ranks' too."""
        self._require_no_graphs()  # Garbage collection destroys it.
        last, deadline = self._latest, time.monotonic() + _EXIT_WAIT_S
        while last and self._error is None and not streams.shared.crash:
            if last.stream.want(last.position):
                return
            if time.monotonic() > deadline:
                violations.report("another rank never joined this process's last NCCL call")
            streams.lock.wait(0.05)

    def _require_no_graphs(self):
        if not all(each.is_destroyed for each in self._graphs):
            violations.report("destroying an NCCL communicator waits for ever for a live graph")

    def _issue(self, call, source, target, in_place_offset, stream, combine):
        """`source` and `target` are addresses and counts. In place, source = target + offset."""
        if any(type(value) is not int for value in (*source, *target, stream)):
            raise TypeError("NCCL takes addresses, counts and streams as Python integers")
        dtype = np.dtype(call[2])
        read, written = ((at, at + count * dtype.itemsize) for at, count in (source, target))
        overlap = max(read[0], written[0]) < min(read[1], written[1])
        if overlap and read[0] != written[0] + in_place_offset * dtype.itemsize:
            violations.report(f"the buffers of NCCL's {call} overlap, but not as in-place ones do")
        work = partial(self._work, call, (*source, dtype), (*target, dtype), combine)
        with _one_thread_at_a_time():
            self._launch(call[0], streams.find(self._gpu, stream), [read], [written], work)

    def _add_to_group(self, kind, address, count, datatype, peer, stream):
        if not _open_groups:
            violations.report(f"an NCCL {kind} outside a group can deadlock")
        span = (address, address + count * _DTYPES[datatype].itemsize)
        _open_groups[-1].append((self, stream, kind, peer, span))

    def _issue_group(self, transfers):
        """A group may have one send and one receive for each peer, all on one stream."""
        ((_, stream),) = {transfer[:2] for transfer in transfers}
        sends, receives = (
            {peer: span for *_, kind, peer, span in transfers if kind == wanted}
            for wanted in ("send", "recv")
        )
        peers = (sends.keys() | receives.keys()) - {self._rank}

        def contents(span):
            return memory.contents(span[0], span[1] - span[0])

        def work(posted):
            for peer in sends.keys() | receives.keys():
                if peer not in posted:
                    posted[peer] = contents(sends[peer]).tobytes() if peer in sends else b""
                    if peer in peers:
                        with suppress(OSError):
                            self._links[peer].send(("group", posted[peer]))
            if self._error is not None or not all(self._inboxes[peer] for peer in peers):
                return False
            if any(self._inboxes[peer][0] is None for peer in peers):
                self._break_down()
                return False
            for peer in posted:
                call, data = (
                    self._inboxes[peer].popleft() if peer in peers else ("group", posted[peer])
                )
                room = contents(receives[peer]) if peer in receives else np.empty(0, np.uint8)
                if call != "group" or len(data) != len(room):
                    violations.report(f"an NCCL recv does not match rank {peer}'s {call}")
                room[:] = np.frombuffer(data, np.uint8)

        with _one_thread_at_a_time():
            spans = list(sends.values()), list(receives.values())
            queue = streams.find(self._gpu, stream)
            self._launch("send and recv", queue, *spans, lambda origin: partial(work, {}))

    @streams.locked
    def _launch(self, name, stream, reads, writes, make_work):
        if (graph := stream.capture) is None:
            self._kinds_run.add(name)
            return self._launch_now(name, stream, reads, writes, make_work("eagerly"))
        if self._links and name not in self._kinds_run:
            violations.report(f"NCCL's first {name} connects the ranks, so it cannot be captured")

        def issue(on):
            if graph not in self._replayed:
                self._replayed.append(graph)
            work = make_work(f"from graph {self._replayed.index(graph)}")
            self._launch_now(name, on, reads, writes, work)

        self._graphs += [graph] * (graph not in self._graphs)
        graph.add_launch(stream, [*reads, *writes], issue)

    def _launch_now(self, name, stream, reads, writes, work):
        if self._latest is not None:
            stream.wait_for(self._latest)
        stream.follow_implicit_order()
        latest = _latest_on_gpu.get(self._gpu)
        if self._links and latest and not stream.comes_after(*latest):
            violations.report(f"{name} can deadlock with a call on another NCCL communicator")
        summed = name in ("allReduce", "reduceScatter")
        device.launch(f"NCCL's {name}", stream, reads, writes, work, is_reduction=summed)
        largest = max(sum(end - start for start, end in spans) for spans in (reads, writes))
        rounds = 2 if name == "allReduce" else 1
        counts.current.bytes_sent += rounds * largest * (self._size - 1) // self._size
        self._latest = stream.point()
        self._unfinished.append(self._latest)
        if self._links:
            _latest_on_gpu[self._gpu] = self._latest[:2]
        self._serve_waiting_ranks()

    def _work(self, call, source, target, combine, origin):
        """All ranks must run the call eagerly, or else replay the same capture of it."""
        call, sent = (*call, origin), []

        def work():
            if not sent:
                sent.append(memory.contents(*source).tobytes())
                for link in self._links.values():
                    with suppress(OSError):  # The rank has died, which `_receive` notices.
                        link.send((call, sent[0]))
            if self._error is not None or not all(self._inboxes.values()):
                return False
            if any(inbox[0] is None for inbox in self._inboxes.values()):
                self._break_down()
                return False
            messages = {peer: inbox.popleft() for peer, inbox in self._inboxes.items()}
            messages[self._rank] = call, sent.pop()
            calls, payloads = zip(*(messages[rank] for rank in range(self._size)), strict=True)
            if len(set(calls)) > 1:
                violations.report(f"the ranks' NCCL calls differ: {calls}")
            with np.errstate(all="ignore"):
                rows = [np.frombuffer(payload, source[2]) for payload in payloads]
                memory.contents(*target)[:] = combine(rows)

        return work

    def _receive(self, peer):
        message = True
        while message is not None:
            try:
                message = self._links[peer].recv()
            except (EOFError, OSError):
                message = None
            self._inboxes[peer].append(message)
            streams.run_in_background(self._serve_waiting_ranks)

    def _serve_waiting_ranks(self):
        calls = self._unfinished
        while calls and calls[0].stream.finished >= calls[0].position:
            calls.popleft()
        if calls and any(inbox and inbox[0] for inbox in self._inboxes.values()):
            calls[0].stream.want(calls[0].position)
