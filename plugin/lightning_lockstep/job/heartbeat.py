"""A connection between rank 0 and another rank, whose end means that the other side is gone."""

import errno
import json
import socket
from contextlib import suppress
from typing import Any

from lightning_lockstep.job.listeners import keep_from_forks

Message = dict[str, Any]

# The kernel answers keepalives, so a rank that is busy or stopped in a debugger still counts as alive.
_TCP_OPTIONS = {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 4, "TCP_KEEPCNT": 5, "TCP_USER_TIMEOUT": 25_000}
_SEND_TIMEOUT_S = 2
_MOST_MESSAGE_BYTES = 16 << 20


class Heartbeat:
    """Carries JSON messages, one on each line. A line of more than `_MOST_MESSAGE_BYTES` ends the heartbeat."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_SEND_TIMEOUT_S)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            if connection.family != socket.AF_UNIX and hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self.connection = keep_from_forks(connection)
        self.ended = False
        self.error: OSError | None = None
        self._unread = b""

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, **message: Any) -> None:
        """It never raises. A broken connection shows in `receive`, once the other side's last messages are read."""
        try:
            self.connection.sendall(json.dumps(message).encode() + b"\n")
        except OSError as error:
            self.error = self.error or error

    def receive(self) -> list[Message]:
        """Read what has arrived. Call it when the socket is readable, then look at `ended`."""
        try:
            data = self.connection.recv(1 << 16)
        except OSError as error:
            data = b""
            self.error = self.error or error
        *lines, self._unread = (self._unread + data).split(b"\n")
        if len(self._unread) > _MOST_MESSAGE_BYTES:
            data = b""
            self._unread = b""
            self.error = OSError(errno.EMSGSIZE, "it sent a message that is too long")
        self.ended = not data
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        # Closing with unread data resets the connection, which drops whatever we have yet to send.
        with suppress(OSError):
            self.connection.setblocking(False)
            self.connection.recv(1 << 20)
        self.connection.close()
