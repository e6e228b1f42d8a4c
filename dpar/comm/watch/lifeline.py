"""Ties each rank to its host's sentinel with a socket that closes when the rank dies."""

import os
import secrets
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from mpi4py import MPI

from dpar.comm.watch.journal import RECORD, Journal


class Lifeline:
    def __init__(self, host: MPI.Intracomm, journal: Journal) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._sentinel: subprocess.Popen[bytes] | None = None
        # A data-loader worker that kept the socket open would hide its parent's death.
        os.register_at_fork(after_in_child=self._socket.close)

        address = host.bcast(f"\0dpar-{secrets.token_hex(16)}")
        with socket.socket(socket.AF_UNIX) as listener:
            if host.rank == 0:
                listener.bind(address)
                listener.listen(2 * host.size)
            host.Barrier()
            # A rank in another network namespace cannot connect. The launcher's report remains.
            with suppress(OSError):
                self._socket.settimeout(5)
                self._socket.connect(address)
                socket.send_fds(self._socket, [b"j"], [journal.descriptor])
            host.Barrier()
            if host.rank == 0:
                self._start_sentinel(listener)

    def _start_sentinel(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        descriptors: list[int] = []
        with ExitStack() as stack:
            with suppress(BlockingIOError):
                while True:
                    connection = stack.enter_context(listener.accept()[0])
                    if _peer_user(connection) == os.geteuid():
                        _, (journal,), _, _ = socket.recv_fds(connection, 1, 1)
                        stack.callback(os.close, journal)
                        descriptors += [connection.fileno(), journal]
            script = Path(__file__).with_name("sentinel.py")
            self._sentinel = subprocess.Popen(
                [sys.executable, "-I", "-S", script, RECORD.format, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        if self._sentinel is not None:
            with suppress(subprocess.TimeoutExpired):
                self._sentinel.wait(5)


def _peer_user(connection: socket.socket) -> int:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return struct.unpack("iII", credentials)[1]
