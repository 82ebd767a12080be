"""Who gets past a listener of ours."""

import os
import socket
import sys

import pytest

from lightning_lockstep.job import heartbeat, listeners
from lightning_lockstep.job.heartbeat import Heartbeat
from lightning_lockstep.job.listeners import LOOPBACK, Listener


@pytest.mark.parametrize("host", [None, LOOPBACK])
def test_only_the_caller_with_the_token_is_accepted(host):
    with Listener(host) as listener:
        invitation = listener.invitation
        with (
            listeners.call(invitation._replace(token=""), host, 5),
            listeners.call(invitation._replace(token="0" * len(invitation.token)), host, 5) as wrong,
            listeners.call(invitation, host, 5) as right,
        ):
            right.sendall(b"hello")
            with listener.accept(5) as accepted:
                assert accepted.recv(100) == b"hello"
            assert listener.accept(0.05) is None
            assert wrong.recv(1) == b""


def test_silent_callers_are_kept_within_a_limit(monkeypatch):
    monkeypatch.setattr(listeners, "_MOST_STRANGERS", 1)
    with Listener(LOOPBACK) as listener:
        silent = listener.invitation._replace(token="")
        with listeners.call(silent, LOOPBACK, 5) as first, listeners.call(silent, LOOPBACK, 5):
            assert listener.accept(0.2) is None
            assert first.recv(1) == b""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names the user at a socket's other end")
def test_another_user_is_refused_on_either_side_even_with_the_token(monkeypatch):
    another_user = os.geteuid() + 1
    with Listener(None) as listener, listeners.call(listener.invitation, None, 5):
        monkeypatch.setattr(os, "geteuid", lambda: another_user)
        assert listener.accept(0.1) is None
        with pytest.raises(PermissionError):
            listeners.call(listener.invitation, None, 5)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the call goes to loopback")
def test_an_invitation_cannot_lead_to_another_programs_socket(tmp_path):
    path = str(tmp_path / "s")
    with socket.create_server(path, family=socket.AF_UNIX), pytest.raises(PermissionError):
        listeners.call(listeners.Invitation(path, None, "token"), None, 5)


def test_an_endless_message_ends_the_heartbeat(monkeypatch):
    monkeypatch.setattr(heartbeat, "_MOST_MESSAGE_BYTES", 100)
    near, far = socket.socketpair()
    with near, far:
        receiver = Heartbeat(near)
        far.sendall(b'{"whole": 1}\n' + b"x" * 101)
        assert receiver.receive() == [{"whole": 1}]
        assert receiver.ended
