"""Starting and ending torch.distributed.rpc, many times in one process."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import psutil
import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.remote import bulk

_SHUTDOWN_S = 8
_JOIN_S = 60
_INTERFACE = "TP_SOCKET_IFNAME"

_joined: tuple[dist.Store, int] | None = None


class Meeting(NamedTuple):
    """Where the trainers and the server find each other for one Trainer call. Rank 0 hosts the store."""

    address: str
    port: int
    trainers: int
    one_machine: bool
    timeout_s: float

    def name(self, rank: int) -> str:
        return "server" if rank == self.trainers else f"trainer{rank}"

    @property
    def server(self) -> str:
        return self.name(self.trainers)


def require_rpc() -> None:
    if not rpc.is_available() or not hasattr(rpc.BackendType, "TENSORPIPE"):
        raise ConfigurationError("This torch was built without RPC and TensorPipe. Use a build for Linux.")
    if rpc.api._is_current_rpc_agent_set():
        raise ConfigurationError(
            "torch.distributed.rpc is already running in this process, which can have only one RPC group. "
            "Call rpc.shutdown() before the Trainer, which starts its own."
        )


def join(meeting: Meeting, rank: int) -> None:
    """All trainers call it, and the server as the rank after them."""
    global _joined
    # A client does one thing at a time, and RPC needs its own to greet a newcomer while we wait at a barrier.
    store, rpc_store = (
        dist.TCPStore(meeting.address, meeting.port, is_master=False, timeout=timedelta(seconds=_JOIN_S))
        for _ in range(2)
    )
    options = rpc.TensorPipeRpcBackendOptions(
        # Each trainer can have a few requests waiting for an update, and the one that makes it needs a thread too.
        num_worker_threads=4 * meeting.trainers + 4 if rank == meeting.trainers else 4,
        rpc_timeout=meeting.timeout_s,
        # The defaults add 16 listening sockets, and a shared-memory transport that spins on a core while it is idle.
        _transports=["uv"],
        _channels=["cma", "basic"],
    )
    # Neither `init_rpc` nor a group of fixed size will do. Their barriers are numbered by how many the process has been
    # through, and a kernel has been through more than its new server.
    with _listening_on(meeting):
        dist_autograd._init(rank)
        rpc._init_rpc_backend(store=rpc_store, name=meeting.name(rank), rank=rank, rpc_backend_options=options)
    _joined = store, meeting.trainers + 1
    _barrier("joined")
    store.set_timeout(timedelta(seconds=_SHUTDOWN_S))


def leave(*, together: bool) -> None:
    """With `together`, all who joined call it, and no connection is closed until every request has been answered."""
    global _joined
    try:
        if together:
            _barrier("finished")
            rpc.api._get_current_rpc_agent().join(shutdown=True)
            _barrier("idle")
    finally:
        _joined = None
        if rpc.api._is_current_rpc_agent_set():
            rpc.shutdown(graceful=False)
        bulk.withdraw_offers()


def _barrier(name: str) -> None:
    assert _joined is not None
    store, size = _joined
    if store.add(name, 1) == size:
        store.set(f"all {name}", "")
    store.wait([f"all {name}"])


@contextmanager
def _listening_on(meeting: Meeting) -> Iterator[None]:
    """TensorPipe would listen wherever the host name resolves. On one machine that must be loopback."""
    loopback, before = _interface_towards("127.0.0.1"), os.environ.get(_INTERFACE)
    named = [os.environ.get(name, "").partition(",")[0] for name in (_INTERFACE, "GLOO_SOCKET_IFNAME")]
    chosen = next((interface for interface in named if interface not in ("", loopback)), None)
    os.environ[_INTERFACE] = loopback if meeting.one_machine else chosen or _interface_towards(meeting.address)
    try:
        yield
    finally:
        if before is None:
            del os.environ[_INTERFACE]
        else:
            os.environ[_INTERFACE] = before


def _interface_towards(address: str) -> str:
    family, *_, target = socket.getaddrinfo(address, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # this picks a route and sends nothing
        own = probe.getsockname()[0]
    return next(name for name, held in psutil.net_if_addrs().items() if own in (entry.address for entry in held))


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
