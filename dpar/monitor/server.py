"""Accepts connections, and reads them all on one thread."""

import secrets
import selectors
import socket
import time
from collections.abc import Iterator
from typing import Any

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
    """Hears a TCP connection only once it has sent the secret."""

    def __init__(self) -> None:
        self.attempt = 0  # The monitors of any other are told to end their ranks.
        self.monitors: dict[Channel, str] = {}  # Those that report here, with their hosts.
        # epoll lists sockets in the order in which they became ready, so the first death is first.
        self._selector = selectors.EpollSelector()
        self._unauthenticated: dict[
            Channel, tuple[str, float]
        ] = {}  # The secret owed, and since when.

    def listen(self, listener: socket.socket, invitation: Invitation | None = None) -> None:
        """Without an `invitation`, it is a Unix socket for this user's processes."""
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ, invitation)

    def add(self, channel: Channel) -> None:
        self._selector.register(channel.socket, selectors.EVENT_READ, channel)

    def order(self, *message: object) -> None:
        for monitor in self.monitors:
            monitor.send(*message)

    def receive(self, timeout_s: float) -> Iterator[tuple[Channel | None, Message]]:
        """What arrives within `timeout_s`, with its channel, or None for a monitor's report."""
        for key, _ in self._selector.select(timeout_s):
            if isinstance(key.data, Channel):
                yield from self._read(key.data)
            else:
                self._accept(key.fileobj, key.data)
        for channel, (_, since) in list(self._unauthenticated.items()):
            if time.monotonic() - since > CONNECT_S or len(channel.partial) > _LONGEST_GREETING:
                self._turn_away(channel)

    def _accept(self, listener: Any, invitation: Invitation | None) -> None:
        try:
            connection = listener.accept()[0]
        except OSError:  # The caller has given up, or there is no descriptor to spare just now.
            time.sleep(0.01)
            return
        self.add(channel := Channel(connection))
        if invitation is not None:
            notice_silence(connection, invitation.host_timeout_s)
            self._unauthenticated[channel] = invitation.secret, time.monotonic()
        elif not is_this_users(connection):
            self._turn_away(channel)

    def _read(self, channel: Channel) -> Iterator[tuple[Channel | None, Message]]:
        messages = channel.read()
        if messages and channel in self._unauthenticated:
            (secret, _), greeting = self._unauthenticated.pop(channel), messages.pop(0)
            match greeting:
                case [given, *rest] if secrets.compare_digest(ascii(given), ascii(secret)):
                    messages.insert(0, rest)
                case _:
                    self._turn_away(channel)
                    return
        for message in messages:
            if message[0] in ("closed", "lost"):
                self._selector.unregister(channel.socket)
            match message:
                case ["monitor", self.attempt, host]:
                    self.monitors[channel] = host
                case ["monitor", *_]:
                    channel.send("end", 1, None)
                case ["done"]:
                    self.monitors.pop(channel, None)
                case ["closed" | "lost" as how] if channel in self.monitors:
                    yield None, [how, f"the host {self.monitors.pop(channel)}"]
                case _:
                    yield None if channel in self.monitors else channel, message

    def _turn_away(self, channel: Channel) -> None:
        self._unauthenticated.pop(channel, None)
        self._selector.unregister(channel.socket)
        channel.socket.close()
