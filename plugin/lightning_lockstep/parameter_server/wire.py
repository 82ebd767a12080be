"""Starting and ending torch.distributed.rpc, many times in one process.

Its listener is TensorPipe's, in native code. It runs any caller's request, and offers no place to check a token or a
user. All that can be chosen is its interface.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
import torch.distributed.autograd as dist_autograd
from torch.distributed import rpc

from lightning_lockstep.errors import ConfigurationError, RankFailedError
from lightning_lockstep.job import deadlines, environment, interfaces
from lightning_lockstep.parameter_server import bulk

_JOIN_S = 60
_POLL_S = 0.005
_INTERFACE = "TP_SOCKET_IFNAME"

_joined: tuple[dist.Store, int] | None = None  # the store and the size of the RPC group that this process is in


class RpcGroup(NamedTuple):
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


def chosen_interface() -> str | None:
    """The interface that the user has chosen for a job of several machines, if any.

    Loopback does not count, since Lockstep itself sets that when all the trainers are on one machine.
    """
    named = (os.environ.get(_INTERFACE), interfaces.chosen())
    return next((name for name in named if name and name != interfaces.loopback()), None)


def join(rpc_group: RpcGroup, rank: int, check: Callable[[], None] = lambda: None) -> None:
    """All trainers call it, and the server as the rank after them. If it raises, RPC is not running.

    `check` is called during every wait, and raises if the others will not come.
    """
    global _joined
    store = dist.TCPStore(rpc_group.address, rpc_group.port, is_master=False, timeout=timedelta(seconds=_JOIN_S))
    size = rpc_group.trainers + 1
    # The agents start in rank order, and learn of each other before any message is sent. Torch's two ways do not work:
    # - `init_rpc` and any group of fixed size number their barriers by how many the process has been through. A
    #   notebook's kernel has been through more than its new server has.
    # - In a group of open size, a new member greets the others, which changes their tables without a lock while
    #   messages use them. A greeting that fails also keeps the group's token for good.
    try:
        if rank > 0:
            _await_start(store, rpc_group, rank - 1, check)
        agent = _start_agent(store, rpc_group, rank)
        store.set(f"started {rank}", "")
        for later in range(rank + 1, size):  # it has read the earlier ones from the store
            _await_start(store, rpc_group, later, check)
            agent._update_group_membership(rpc.WorkerInfo(rpc_group.name(later), later), [], {}, True)
        _await(store, _arrive(store, "joined", size), "Not every process has joined RPC", check)
    except BaseException:
        leave(together=False)
        raise
    _joined = store, size
    store.set_timeout(timedelta(seconds=deadlines.RPC_SHUTDOWN_S))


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
        bulk.withdraw_offers()
        try:
            if rpc.api._is_current_rpc_agent_set():
                rpc.shutdown(graceful=False)
        finally:
            if rpc.api._is_current_rpc_agent_set():  # torch skips this if the agent's shutdown raises
                rpc.api._reset_current_rpc_agent()


def _start_agent(store: dist.Store, rpc_group: RpcGroup, rank: int) -> Any:
    options = rpc.TensorPipeRpcBackendOptions(
        # Each trainer can have a few requests waiting for an update, and the one that makes it needs a thread too.
        num_worker_threads=4 * rpc_group.trainers + 4 if rank == rpc_group.trainers else 4,
        rpc_timeout=rpc_group.timeout_s,
        # The defaults add 16 listening sockets, a shared-memory transport that spins on a core while it is idle, and
        # a channel that takes one more round trip for each tensor.
        _transports=["uv"],
        _channels=["basic"],
    )
    with _listening_on(rpc_group):
        dist_autograd._init(rank)
        agent = rpc.TensorPipeAgent(store, rpc_group.name(rank), rank, None, options, {}, [])
        rpc.api._init_rpc_states(agent)
    return agent


def _await_start(store: dist.Store, rpc_group: RpcGroup, rank: int, check: Callable[[], None]) -> None:
    _await(store, f"started {rank}", f"'{rpc_group.name(rank)}' has not joined RPC", check)


def _await(store: dist.Store, key: str, complaint: str, check: Callable[[], None]) -> None:
    deadline = time.monotonic() + _JOIN_S
    while not store.check([key]):  # the store's own wait cannot be interrupted
        check()
        if time.monotonic() > deadline:
            raise RankFailedError(f"{complaint} within {_JOIN_S} s. Look for an error in the other processes' output.")
        time.sleep(_POLL_S)


def _arrive(store: dist.Store, name: str, size: int) -> str:
    """Returns the key that is set once all have arrived."""
    if store.add(name, 1) == size:
        store.set(f"all {name}", "")
    return f"all {name}"


def _barrier(name: str) -> None:
    assert _joined is not None
    store, size = _joined
    store.wait([_arrive(store, name, size)])


@contextmanager
def _listening_on(rpc_group: RpcGroup) -> Iterator[None]:
    """TensorPipe would listen wherever the host name resolves. On one machine that must be loopback."""
    interface = None if rpc_group.one_machine else chosen_interface() or interfaces.towards(rpc_group.address)
    interface = interface or interfaces.loopback()
    interfaces.address_of(interface)  # This raises if it has none, where TensorPipe would fall back on loopback.
    with environment.variables({_INTERFACE: interface}):
        yield
