"""How the parameter server comes to exist, and how one Trainer call with it begins and ends."""

import atexit
import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.errors import RankFailedError
from lightning_lockstep.job import deadlines, interfaces, listeners, processes, stores
from lightning_lockstep.job.world import World
from lightning_lockstep.launch import fresh, situation
from lightning_lockstep.parameter_server import wire
from lightning_lockstep.parameter_server.control_connection import ControlConnection
from lightning_lockstep.parameter_server.server import serve

# Rank 0's connection to a server that the job's launcher started. It lasts as long as the job.
_lasting_connection: ControlConnection | None = None
_has_posted_invitation = False


@dataclass(frozen=True)
class Site:
    """Where the server is. `point` is the trainers' store, through which a launcher's server finds rank 0.

    `extra_rank` says that the launcher started one process more than there are trainers, to be the server. Otherwise
    rank 0 starts a server for each Trainer call.
    """

    point: stores.StoreLocation
    extra_rank: bool
    one_machine: bool


class Session:
    """RPC among the trainers and the server, for one Trainer call. All trainers make it and close it."""

    def __init__(self, agreement: Agreement, site: Site) -> None:
        self._agreement = agreement
        self._world = agreement.world
        self._connection: ControlConnection | None = None
        self._store: dist.Store | None = None
        wire.require_rpc()
        # Another rank's failure can be raised here at any line. `uninterrupted` holds it back, so the inner clean-up
        # runs whole. The outer clean-up is for a failure that is raised as `uninterrupted` ends.
        with self._closed_on_error(), self._world.uninterrupted(), self._closed_on_error():
            opened = self._open(site) if self._world.rank == 0 else None
            rpc_group = agreement.exchange("starting the parameter server", opened)[0]
            assert rpc_group is not None
            self.server = rpc_group.server
            wire.join(rpc_group, self._world.rank, self._world.check)

    def salvageable(self) -> bool:
        """After a failure, tell whether this trainer can still ask the server for its weights."""
        return self._connection is not None and self._connection.answers()

    def close(self, *, together: bool) -> None:
        """With `together`, all trainers call this, and RPC shuts down in order. Without, the server is told to exit."""
        with self._world.uninterrupted(), ExitStack() as stack:
            connection, self._connection = self._connection, None
            if connection is not None:
                if connection.child is not None:
                    stack.callback(processes.end_children, [connection.child], deadlines.EXIT_S)
                if connection.child is not None or not together:
                    stack.callback(connection.close)
                connection.end(together=together)
            stack.callback(setattr, self, "_store", None)
            wire.leave(together=together)
            if together:  # the others need rank 0's store to the very end
                self._agreement.exchange("leaving the parameter server")
                if connection is not None:
                    connection.wait_until_left()

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close(together=False)
            raise

    def _open(self, site: Site) -> wire.RpcGroup:
        global _lasting_connection
        if site.extra_rank:
            connection = _lasting_connection = _lasting_connection or _call_extra_rank(site, self._world)
        else:
            connection = _start_server(self._world)
        self._connection = connection
        if site.one_machine:
            address = interfaces.LOOPBACK
        else:
            address = _own_address(site) or connection.own_address or site.point.address
        listener = listeners.open_port(address)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        rpc_group = wire.RpcGroup(address, port, self._world.size, site.one_machine, self._world.timeout_s)
        connection.begin(rpc_group, self._world)
        return rpc_group


def prepare(site: Site) -> None:
    """Get ready for a server. Rank 0 calls this before it starts the other trainers."""
    if site.extra_rank:
        atexit.unregister(_release_unused_server)
        atexit.register(_release_unused_server, site)
    else:
        fresh.warm_up()  # the server's imports then overlap with the trainers'


def serve_as_extra_rank(site: Site, timeout: timedelta) -> None:
    """Serve every Trainer call of this job. Returns when the trainers have ended."""
    deadline = time.monotonic() + timeout.total_seconds()
    while (found := stores.find_store(site.point, timeout)) is None or not _wait_for_invitation(found[0], deadline):
        if time.monotonic() > deadline:
            raise RankFailedError(f"This rank is the parameter server, and rank 0 has not called it within {timeout}.")
        time.sleep(0.05)
    invitation = json.loads(found[0].get(_invitation_key()))
    del found
    if invitation is not None:
        serve(listeners.Invitation(*invitation), None if site.one_machine else site.point.address)


def _wait_for_invitation(store: dist.Store, deadline: float) -> bool:
    while not store.check([_invitation_key()]):  # the store's own wait cannot be interrupted
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _start_server(world: World) -> ControlConnection:
    with listeners.Listener(None) as listener:
        (child,) = fresh.start_ranks(
            partial(serve, listener.invitation, None),
            [{"RANK": str(world.size), "LOCAL_RANK": str(world.size)}],
            threads=torch.get_num_threads(),  # it mostly works while the trainers wait
            roots={},
            log_dir=situation.hydra_output_folder(),
        )
        try:
            return ControlConnection(listener, world, child)
        except BaseException:
            processes.end_children([child], 0)
            raise


def _call_extra_rank(site: Site, world: World) -> ControlConnection:
    with listeners.Listener(None if site.one_machine else _own_address(site)) as listener:
        _post_invitation(site, listener.invitation)
        return ControlConnection(listener, world, None)


def _own_address(site: Site) -> str:
    """Where rank 0 listens for other machines. It is "", for every interface, if nothing tells which one they use."""
    if interface := wire.chosen_interface():
        return interfaces.address_of(interface)
    if interfaces.is_loopback(site.point.address):
        return site.point.address
    return interfaces.public_address(site.point.address) or ""


def _post_invitation(site: Site, invitation: listeners.Invitation | None) -> None:
    """Tell the extra rank where to call rank 0, or with None that it is not needed."""
    global _has_posted_invitation
    _has_posted_invitation = True
    if (found := stores.find_store(site.point, timedelta(seconds=deadlines.SERVER_INVITATION_S))) is not None:
        found[0].set(_invitation_key(), json.dumps(invitation))


def _release_unused_server(site: Site) -> None:
    """A job that ends without ever needing its server must not leave it waiting."""
    if not _has_posted_invitation:
        with suppress(RuntimeError):
            _post_invitation(site, None)


def _invitation_key() -> str:
    return f"lockstep/parameter server/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
