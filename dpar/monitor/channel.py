"""The connections between ranks, monitors and the coordinator. A message is a line of JSON.

To its monitor, a rank sends "join", "process", and "lead" or "follow", which link the monitors.
To the coordinator go "status", "failed", "paused" and "stopping" from a rank, and "activity" and
"exit" from its monitor, which adds the rank's key to each.
The orders are "poll", "end" and "abort", and dpar.run's "signal", "pause", "hang up" and "release".
"""

import hashlib
import json
import math
import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dpar.util.launch_detection import peer_of

ADDRESS_VARIABLE = "DPAR_RUN_ADDRESS"  # The user's: where other hosts reach the coordinator.
LOOPBACK = "127.0.0.1"
CONNECT_S = 10
_MOST_DESCRIPTORS = 8
_TCP_USER_TIMEOUT = 18  # From linux/tcp.h. conda's Python may lack the name.

Message = list[Any]  # A word, and its arguments.


class Channel:
    """One end of a connection. Its last message is "closed", or "lost" if the host fell silent."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.settimeout(None)
        self.descriptors: list[int] = []  # That have come with the messages.
        self.partial = bytearray()  # The start of the next message.
        self._unread: deque[Message] = deque()
        self._sending = threading.RLock()

    def send(self, *message: object, descriptors: Sequence[int] = ()) -> None:
        """Does nothing if the other side has gone."""
        data = json.dumps(message, default=float).encode() + b"\n"
        with self._sending, suppress(OSError):
            sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
            if sent < len(data):
                self.socket.sendall(data[sent:], socket.MSG_NOSIGNAL)

    def read(self) -> list[Message]:
        """Wait for some bytes, and return the messages that they complete."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, _MOST_DESCRIPTORS)
            self.descriptors += descriptors
            self.partial += data
            if b"\n" not in data:
                return [] if data else [["closed"]]
            *lines, self.partial = self.partial.split(b"\n")
            return [json.loads(line) for line in lines]
        except (ConnectionError, RecursionError, ValueError):
            return [["closed"]]
        except OSError:
            return [["lost"]]

    def next(self) -> Message:
        """Wait for one message."""
        while not self._unread:
            self._unread += self.read()
        return self._unread.popleft()


class Invitation(NamedTuple):
    """How another host reaches the coordinator."""

    addresses: list[str]  # To be tried in turn.
    port: int
    secret: str
    host_timeout_s: float
    attempt: int = 0

    @property
    def run(self) -> str:
        """A name for the job that all its attempts share, and that anyone may see."""
        return hashlib.sha256(self.secret.encode()).hexdigest()[:16]

    def connect(self, purpose: str) -> Channel:
        """Or OSError."""
        address, *others = self.addresses
        address = LOOPBACK if address == socket.gethostname() else address
        try:
            connection = socket.create_connection((address, self.port), CONNECT_S)
        except OSError:
            if not others:
                raise
            return self._replace(addresses=others).connect(purpose)
        notice_silence(connection, self.host_timeout_s)
        channel = Channel(connection)
        channel.send(self.secret, purpose, self.attempt, socket.gethostname())
        return channel

    def failure(self, error: OSError, consequence: str) -> str:
        """The message for an error from `connect`."""
        return (
            f"{socket.gethostname()} cannot reach dpar on {self.addresses[0]}, port "
            f"{self.port} ({error}). {consequence} Open the firewall, or set {ADDRESS_VARIABLE}."
        )


def listen(host_timeout_s: float, *, is_one_host: bool) -> tuple[socket.socket, Invitation]:
    """A new port for the coordinator, which is on loopback if that is enough."""
    is_dual = not is_one_host and socket.has_dualstack_ipv6()
    listener = socket.create_server(
        (LOOPBACK if is_one_host else "", 0),
        family=socket.AF_INET6 if is_dual else socket.AF_INET,
        backlog=socket.SOMAXCONN,
        dualstack_ipv6=is_dual,
    )
    addresses = [LOOPBACK] if is_one_host else _own_addresses()
    port = listener.getsockname()[1]
    return listener, Invitation(addresses, port, secrets.token_hex(16), host_timeout_s)


def _own_addresses() -> list[str]:
    if chosen := os.environ.get(ADDRESS_VARIABLE):
        return [chosen]
    addresses = [socket.gethostname()]
    with suppress(OSError):  # A pod knows its own name, but other pods may not.
        addresses += [str(each[4][0]) for each in socket.getaddrinfo(addresses[0], None)]
    return [each for each in dict.fromkeys(addresses) if not each.startswith(("127.", "::1"))]


def notice_silence(connection: socket.socket, timeout_s: float) -> None:
    """The two kernels exchange the heartbeats, so a busy or suspended process misses none."""
    interval_s = math.ceil(min(timeout_s / 10, 3600))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, interval_s),
        (socket.TCP_KEEPINTVL, interval_s),
        (_TCP_USER_TIMEOUT, math.ceil(min(1000 * timeout_s, 2**31 - 1))),
        (socket.TCP_NODELAY, 1),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def connect_on_this_host(
    name: str, start: Callable[[socket.socket], object] | None, timeout_s: float = CONNECT_S
) -> Channel | None:
    """Reach the process called `name`. If there is none, `start` it with its listening socket."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as listener:
            if start is not None and try_to_listen(listener, name):
                start(listener)
                start, deadline = None, time.monotonic() + 1
        channel = Channel(socket.socket(socket.AF_UNIX))
        if not channel.socket.connect_ex(f"\0dpar-{name}"):
            if is_this_users(channel.socket):
                return channel
            name = secrets.token_hex(16)  # Anyone on the host can take a name.
        channel.socket.close()
        time.sleep(0.01)
    return None


def try_to_listen(listener: socket.socket, name: str) -> bool:
    """False if another process has the name. It leaves no file, and is free once that ends."""
    try:
        listener.bind(f"\0dpar-{name}")
    except OSError:
        return False
    listener.listen(socket.SOMAXCONN)
    return True


def is_this_users(connection: socket.socket) -> bool:
    """Whether the process at the other end of a Unix socket is."""
    return peer_of(connection)[1] == os.geteuid()
