"""Messages between watchdogs. Nothing here blocks, since the other side may be gone."""

from contextlib import suppress
from typing import Any

from mpi4py import MPI


class Mailbox:
    """Sends and receives small tuples over `comm`, and ignores MPI's errors."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._sending: list[MPI.Request] = []
        self._receiving: list[tuple[int, MPI.Request]] = []

    def send(self, rank: int, *message: Any) -> None:
        with suppress(MPI.Exception):
            self._sending.append(self._comm.isend(message, rank))

    def receive(self) -> list[tuple[int, tuple[Any, ...]]]:
        """The sender and content of each message that has arrived."""
        status = MPI.Status()
        with suppress(MPI.Exception):
            # MPI may need one probe to take a message in and another to show it.
            for _ in range(2):
                while message := self._comm.improbe(status=status):
                    self._receiving.append((status.source, message.irecv()))
        self._sending = [request for request in self._sending if not _test(request)[0]]
        results = [(rank, request, *_test(request)) for rank, request in self._receiving]
        self._receiving = [(rank, request) for rank, request, done, _ in results if not done]
        return [(rank, content) for rank, _, _, content in results if content is not None]


def _test(request: MPI.Request) -> tuple[bool, Any]:
    try:
        return request.test()
    except MPI.Exception:
        return True, None
