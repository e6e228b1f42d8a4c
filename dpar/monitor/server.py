"""Accepts connections, and reads them all on one thread."""

import secrets
import selectors
import socket
import time
from collections.abc import Iterator

from dpar.monitor.channel import (
    CONNECT_S,
    Channel,
    Invitation,
    Message,
    is_this_users,
    notice_silence,
)

_LONGEST_GREETING = 1024


class ControlServer:
    """A TCP connection is heard once it has sent the secret, as ["hello", purpose, attempt, host]."""

    def __init__(self) -> None:
        # epoll lists sockets in the order in which they became ready, so the first death is first.
        self._selector = selectors.EpollSelector()
        self._strangers: dict[Channel, tuple[Invitation, float]] = {}  # With when each came.

    def listen(self, listener: socket.socket, invitation: Invitation | None = None) -> None:
        """Without an `invitation`, it is a Unix socket for this user's processes."""
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ, invitation)

    def add(self, channel: Channel) -> None:
        self._selector.register(channel.socket, selectors.EVENT_READ, channel)

    def forget(self, connection: socket.socket) -> None:
        """Stop reading it, and leave it open."""
        self._selector.unregister(connection)

    def receive(self, timeout_s: float) -> Iterator[tuple[Channel, Message]]:
        """What arrives within `timeout_s`. A channel is forgotten at its last message."""
        for key, _ in self._selector.select(timeout_s):
            if not isinstance(channel := key.data, Channel):
                self._accept(key.fileobj, key.data)  # type: ignore[arg-type]
                continue
            messages = channel.read()
            for message in self._admit(channel, messages):
                if message[0] in ("closed", "lost"):
                    self.forget(channel.socket)
                yield channel, message
        for channel, (_, since) in list(self._strangers.items()):
            if time.monotonic() - since > CONNECT_S:
                self._turn_away(channel)

    def _accept(self, listener: socket.socket, invitation: Invitation | None) -> None:
        try:
            connection = listener.accept()[0]
        except OSError:  # The caller has given up, or there is no descriptor to spare just now.
            time.sleep(0.01)
            return
        connection.setblocking(True)
        self.add(channel := Channel(connection))
        if invitation is not None:
            notice_silence(connection, invitation.host_timeout_s)
            self._strangers[channel] = invitation, time.monotonic()
        elif not is_this_users(connection):
            self._turn_away(channel)

    def _admit(self, channel: Channel, messages: list[Message]) -> list[Message]:
        if channel not in self._strangers:
            return messages
        secret = self._strangers[channel][0].secret
        match messages:
            case [[str(given), *greeting], *rest] if secrets.compare_digest(
                ascii(given), ascii(secret)
            ):
                del self._strangers[channel]
                return [["hello", *greeting], *rest]
        if messages or len(channel.partial_line) > _LONGEST_GREETING:
            self._turn_away(channel)
        return []

    def _turn_away(self, channel: Channel) -> None:
        self._strangers.pop(channel, None)
        self.forget(channel.socket)
        channel.socket.close()
