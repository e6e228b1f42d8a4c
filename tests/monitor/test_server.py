"""The coordinator's port, on loopback."""

import errno
import socket
from unittest import mock

import pytest

from dpar.monitor import channel, server


@pytest.fixture
def served():
    listener, invitation = channel.listen(10, is_one_host=True)
    with listener:
        control = server.ControlServer()
        control.listen(listener, invitation)
        yield control, invitation


def heard(control):
    return [message for _ in range(5) for _, message in control.receive(0.02)]


def test_a_failed_accept_does_not_stop_the_server(served):
    control, invitation = served
    monitor = invitation.connect("monitor")
    monitor.send("news")
    with mock.patch.object(socket.socket, "accept", side_effect=OSError(errno.EMFILE, "")):
        assert heard(control) == []
    monitor.socket.close()
    assert heard(control) == [["news"], ["closed", f"the host {socket.gethostname()}"]]


@pytest.mark.parametrize(
    "data", [b'["guess", "monitor", 0, "a"]\n', b"GET /\n", b"7\n", b"x" * 2000]
)
def test_a_connection_without_the_secret_is_dropped(served, data):
    control, invitation = served
    with socket.create_connection(("127.0.0.1", invitation.port), 10) as stranger:
        stranger.sendall(data)
        assert heard(control) == [] and not control.monitors and stranger.recv(1) == b""


def test_a_monitor_of_an_earlier_attempt_is_told_to_end(served):
    control, invitation = served
    control.attempt = 1
    monitor = invitation.connect("monitor")
    assert heard(control) == [] and not control.monitors and monitor.next() == ["end", 1, None]
