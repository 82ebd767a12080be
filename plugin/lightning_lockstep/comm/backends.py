"""Choosing a torch.distributed backend, pointing it at a network interface, and breaking its waits."""

import ipaddress
import os
import re
import socket
import stat
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
import torch
import torch.distributed as dist

from lightning_lockstep.errors import ConfigurationError, LockstepError

_LOST_PEER = re.compile(
    r"Connection (closed|reset)|Broken pipe|Socket (unexpectedly )?closed|gloo.*(Read error|writev|pair closure)"
    r"|Failed to recv|NCCL.*(abort|remote process)|ncclRemoteError",
    re.IGNORECASE | re.DOTALL,
)
_TCP_INFO_BYTES_RECEIVED = struct.Struct("128xQ")


def choose_backend(backend: str | None, device: torch.device) -> str:
    if not dist.is_available():
        raise ConfigurationError("This torch was built without torch.distributed. Install a build that has it.")
    backend = (backend or dist.Backend.default_device_backend_map.get(device.type, "gloo")).lower()
    available = [
        n for n in dist.Backend.backend_list if n not in ("undefined", "fake") and dist.is_backend_available(n)
    ]
    for name in (part.rpartition(":")[2] for part in backend.split(",")):
        if name not in available:
            why = "is not in this build of torch"
            if name == "tcp":
                why = "was removed from torch (gloo runs over TCP, and init_method='tcp://host:port' still works)"
            raise ConfigurationError(f"The backend {name!r} {why}. Available backends: {', '.join(available)}.")
    if backend == "nccl" and device.type != "cuda":
        raise ConfigurationError(f"The backend 'nccl' needs CUDA devices, but the device is {device}. Use 'gloo'.")
    return backend


def interface_settings(one_machine: bool, own_address: str | None) -> dict[str, str]:
    """The variables to set so that the backends listen where they should. The user's own are left alone."""
    settings = {}
    if one_machine:
        loopback = _interface_of("127.0.0.1") or "lo"
        settings = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    elif own_address and not _host_name_is_reachable() and (interface := _interface_of(own_address)):
        # Gloo listens wherever the host name resolves, which on Debian and in containers is often loopback.
        settings = {"GLOO_SOCKET_IFNAME": interface}
    return {name: value for name, value in settings.items() if name not in os.environ}


def is_lost_peer(error: BaseException) -> bool:
    """Whether `error` is a backend's complaint that another rank hung up, which is never the first cause."""
    if not isinstance(error, RuntimeError) or isinstance(error, LockstepError):
        return False
    text = str(error)
    from_backend = isinstance(error, dist.DistError) or "gloo" in text.lower() or "NCCL" in text
    return from_backend and bool(_LOST_PEER.search(text))


class Connections:
    """The TCP connections that our groups, or their store, opened.

    Gloo cannot abort a collective, but shutting its sockets down makes one raise, here and on the peers.
    """

    def __init__(self) -> None:
        self._inodes: dict[int, int] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        before = set(_socket_inodes().values())
        yield
        self._inodes |= {fd: inode for fd, inode in _socket_inodes().items() if inode not in before}

    def bytes_received(self) -> int:
        """Grows while a large collective is under way, however slow the link."""
        total = 0
        if sys.platform == "linux":
            for connection in self._connected():
                with suppress(OSError, struct.error):
                    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_BYTES_RECEIVED.size)
                    total += _TCP_INFO_BYTES_RECEIVED.unpack(info)[0]
        return total

    def cut(self) -> None:
        for connection in self._connected():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._inodes = {}

    def _connected(self) -> Iterator[socket.socket]:
        for fd, inode in list(self._inodes.items()):
            with suppress(OSError):
                copy = os.dup(fd)
                if os.fstat(copy).st_ino != inode:  # the number now belongs to someone else
                    os.close(copy)
                    continue
                with socket.socket(fileno=copy) as connection:
                    if connection.family != socket.AF_UNIX and connection.getpeername():
                        yield connection


def _socket_inodes() -> dict[int, int]:
    found = {}
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            if stat.S_ISSOCK((info := os.fstat(int(name))).st_mode):
                found[int(name)] = info.st_ino
    return found


def _interface_of(address: str) -> str | None:
    address = address.removeprefix("::ffff:")
    return next((name for name, own in psutil.net_if_addrs().items() if address in (a.address for a in own)), None)


def _host_name_is_reachable() -> bool:
    try:
        address = socket.gethostbyname(socket.gethostname())
    except OSError:
        return False
    return not ipaddress.ip_address(address).is_loopback and _interface_of(address) is not None
