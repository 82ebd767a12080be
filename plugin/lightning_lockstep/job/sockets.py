"""What a world needs from sockets that torch holds: signs of traffic, and a way out of a wait in the store."""

import os
import socket
import stat
import struct
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

_TCP_INFO_BYTES_RECEIVED = struct.Struct("128xQ")
# NCCL's monitor sends a few bytes a second whatever the ranks do. A collective on any working link sends far more.
_PROGRESS_BYTES = 16 << 10


class Traffic:
    """Reads the kernel's byte counts for the connections that were opened while our groups were made.

    One that the user opened in the same moment is counted too, which can only delay the report of a deadlock.
    """

    def __init__(self) -> None:
        self._inodes: dict[int, int] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        before = set(_socket_inodes().values())
        yield
        self._inodes = self._inodes | {fd: inode for fd, inode in _socket_inodes().items() if inode not in before}

    def progress(self) -> int:
        """A number that grows while a large collective is under way, and hardly ever from keep-alives alone."""
        total = 0
        for connection in _connections(self._inodes) if sys.platform == "linux" else ():
            with suppress(OSError, struct.error):
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_BYTES_RECEIVED.size)
                total += _TCP_INFO_BYTES_RECEIVED.unpack(info)[0]
        return total // _PROGRESS_BYTES


def disconnect_clients(host: str, port: int) -> None:
    """Shut down the connections that a listener of ours has accepted. No other socket can have its address."""
    for connection in _connections(_socket_inodes()):
        with suppress(OSError):
            own_host, own_port = connection.getsockname()[:2]
            if own_port == port and host in (own_host, "0.0.0.0", "::"):
                connection.shutdown(socket.SHUT_RDWR)


def _socket_inodes() -> dict[int, int]:
    """This process's sockets, by descriptor."""
    found = {}
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            if stat.S_ISSOCK((info := os.fstat(int(name))).st_mode):
                found[int(name)] = info.st_ino
    return found


def _connections(inodes: Mapping[int, int]) -> Iterator[socket.socket]:
    """Yield a short-lived duplicate of each of these sockets that is still open, and is connected over IP."""
    # Told that a socket does not block, Python leaves its mode alone whatever `socket.setdefaulttimeout` says.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    for fd, inode in inodes.items():
        with suppress(OSError):
            if os.fstat(fd).st_ino == inode:  # or else the descriptor has been closed and used again
                with socket.socket(type=kind, fileno=os.dup(fd)) as connection:
                    if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.getpeername():
                        yield connection
