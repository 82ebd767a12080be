"""Listening for the job's own processes, and calling such a listener.

A caller begins with the listener's token, and until that is right nothing else of it is read or kept. The token travels
by way of torch's store, which anyone who can reach it can read. So within one Linux machine the socket is a Unix one,
and each side also has the kernel confirm that the other belongs to the same user.
"""

import hmac
import os
import secrets
import selectors
import socket
import struct
import sys
import time
import weakref
from contextlib import ExitStack
from typing import NamedTuple, Self

from lightning_lockstep.job.interfaces import LOOPBACK

# A Unix socket whose name starts with a zero is in no file system, and so cannot be left behind.
_NAME_PREFIX = "\0lockstep-"
_TOKEN_CHARS = 32
_BACKLOG = 4096
_MOST_STRANGERS = 256  # A stranger is a caller that has yet to show the token.
_CREDENTIALS = struct.Struct("iII")  # a process, a user and a group

_kept_from_forks: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Invitation(NamedTuple):
    """What a process needs to call a listener. It is a list in JSON.

    `address` is a Unix socket's name if `port` is None, and empty if the listener is on every interface.
    """

    address: str
    port: int | None
    token: str


class Listener:
    """Listens at `address`, where "" means every interface, or within this machine for None."""

    def __init__(self, address: str | None) -> None:
        token = secrets.token_hex(_TOKEN_CHARS // 2)
        if address is None and sys.platform == "linux":
            name = _NAME_PREFIX + secrets.token_hex(8)
            self._socket = keep_from_forks(socket.create_server(name, family=socket.AF_UNIX, backlog=_BACKLOG))
            self.invitation = Invitation(name, None, token)
        else:
            address = LOOPBACK if address is None else address
            self._socket = open_port(address)
            self.invitation = Invitation(address, self._socket.getsockname()[1], token)
        self._socket.setblocking(False)
        self._strangers: dict[socket.socket, bytes] = {}  # each with the part of a token that it has sent
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)

    def accept(self, timeout_s: float) -> socket.socket | None:
        """The next caller that has shown the token, or None if none does in time. A silent caller delays no other."""
        deadline = time.monotonic() + timeout_s
        while True:
            ready = [key.fileobj for key, _ in self._selector.select(max(0, deadline - time.monotonic()))]
            for caller in [stranger for stranger in self._strangers if stranger in ready]:
                if self._has_shown_token(caller):
                    self._forget(caller)
                    caller.setblocking(True)
                    return caller
            if self._socket in ready:
                self._take_call()
            if time.monotonic() >= deadline:
                return None

    def fileno(self) -> int:
        """Readable when `accept` has something to do."""
        return self._selector.fileno()  # type: ignore[attr-defined]

    def close(self) -> None:
        self._selector.close()
        for connection in (self._socket, *self._strangers):
            connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take_call(self) -> None:
        try:
            caller = keep_from_forks(self._socket.accept()[0])
        except (BlockingIOError, ConnectionError):  # It has hung up already.
            return
        if _is_another_users(caller):
            caller.close()
            return
        if len(self._strangers) == _MOST_STRANGERS:
            self._turn_away(next(iter(self._strangers)))
        caller.setblocking(False)
        self._strangers[caller] = b""
        self._selector.register(caller, selectors.EVENT_READ)

    def _has_shown_token(self, caller: socket.socket) -> bool:
        """Read more of the caller's token, and turn the caller away if it is wrong."""
        try:
            received = caller.recv(_TOKEN_CHARS - len(self._strangers[caller]))
        except OSError:
            received = b""
        self._strangers[caller] += received
        shown = self._strangers[caller]
        if hmac.compare_digest(shown, self.invitation.token.encode()):
            return True
        if not received or len(shown) == _TOKEN_CHARS:
            self._turn_away(caller)
        return False

    def _turn_away(self, caller: socket.socket) -> None:
        self._forget(caller)
        caller.close()

    def _forget(self, caller: socket.socket) -> None:
        self._selector.unregister(caller)
        del self._strangers[caller]


def call(invitation: Invitation, host: str | None, timeout_s: float) -> socket.socket:
    """Connect to a `Listener` and show its token, or raise OSError. It need not be accepting yet.

    `host` is the listener's machine as this process knows it. With None the call stays within this machine, wherever
    the invitation points.
    """
    with ExitStack() as on_failure:
        if host is None and sys.platform == "linux":
            if not invitation.address.startswith(_NAME_PREFIX):
                raise PermissionError("The invitation is not to a listener of Lockstep's on this machine.")
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(timeout_s)
            connection.connect(invitation.address)
        else:
            address = LOOPBACK if host is None else invitation.address or host
            connection = on_failure.enter_context(socket.create_connection((address, invitation.port or 0), timeout_s))
        if _is_another_users(connection):
            raise PermissionError("The listener belongs to another user.")
        connection.sendall(invitation.token.encode())
        on_failure.pop_all()
    return keep_from_forks(connection)


def open_port(address: str, port: int = 0) -> socket.socket:
    """A listening TCP socket that checks nothing, such as torch's store needs. "" means every interface."""
    is_dual = not address and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in address else socket.AF_INET
    server = socket.create_server((address, port), family=family, backlog=_BACKLOG, dualstack_ipv6=is_dual)
    return keep_from_forks(server)


def keep_from_forks(connection: socket.socket) -> socket.socket:
    """Close `connection` in forked children, since a DataLoader worker's copy would hide its rank's death."""
    _kept_from_forks.add(connection)
    return connection


def _is_another_users(connection: socket.socket) -> bool:
    if connection.family != socket.AF_UNIX:
        return False
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(credentials)[1] != os.geteuid()


def _close_inherited() -> None:
    for connection in list(_kept_from_forks):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited)
