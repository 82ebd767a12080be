"""The rendezvous: each rank opens a heartbeat connection to rank 0, and learns who the others are.

Every wait here is a short poll, so that Ctrl-C and the death of a rank are noticed before a group exists.
"""

import json
import logging
import os
import secrets
import selectors
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from lightning_lockstep.errors import RankFailedError
from lightning_lockstep.job import causes, deadlines, deadlock_detector, interfaces, listeners, stores
from lightning_lockstep.job.causes import Cause
from lightning_lockstep.job.heartbeat import Heartbeat, Message
from lightning_lockstep.job.listeners import Invitation, Listener
from lightning_lockstep.job.processes import Child

log = logging.getLogger(__name__)

_POLL_S = 0.02
_INVITATION_KEY = "lockstep/invitation"
_INVITATION_BYTES = 256


@dataclass(frozen=True)
class Member:
    """One rank's process, which `process` names for the user.

    Ranks with the same `kernel` compete for the same cores, even from different containers. Those with the same
    `machine` also have one network namespace and one node rank, and can share memory.
    """

    rank: int
    size: int
    process: str
    kernel: str
    machine: str
    cores: list[int]

    @classmethod
    def this_process(cls, rank: int, size: int, node_rank: int) -> "Member":
        kernel = socket.gethostname()
        network = 0
        with suppress(OSError):
            kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            network = os.stat("/proc/self/ns/net").st_ino
        cores = sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
        process = f"process {os.getpid()} on {socket.gethostname()}"
        return cls(rank, size, process, kernel, f"{kernel} {network} {node_rank}", cores)


@dataclass
class Membership:
    """The result of a rendezvous. Rank 0 has a heartbeat to every other rank, and they have one to it.

    Only rank 0 knows all the `members`, which are by rank. Another rank knows rank 0 and those that share its cores.
    """

    members: dict[int, Member]
    machines: list[list[int]]
    heartbeats: dict[int, Heartbeat]
    signing_key: bytes
    store: dist.Store | None = None
    store_address: tuple[str, int] | None = None  # where this process serves the store
    early_messages: list[Message] = field(default_factory=list)  # those that arrived together with the welcome
    own_address: str | None = None  # where other machines reach this one


class Rendezvous:
    """All ranks call the same one of the two `through_` methods."""

    def __init__(self, me: Member, timeout: timedelta, children: Mapping[int, Child], one_machine: bool) -> None:
        self._me = me
        self._timeout = timeout
        self._children = children
        self._one_machine = one_machine
        self._began = time.monotonic()
        self._noticed = False

    def through_store(self, location: stores.StoreLocation, reserved: socket.socket | None) -> Membership:
        """`reserved` is a socket that rank 0 holds for the store."""
        if self._me.rank == 0:
            store, store_address = stores.host_store(location, reserved, self._timeout)
            try:
                with self._listener(location.address) as listener:
                    invitation = listener.invitation
                    store.set(_INVITATION_KEY, json.dumps(invitation))
                    membership = self._welcome_ranks(listener)
            finally:
                if location.path:
                    location.path.unlink(missing_ok=True)
            membership.store_address = store_address
        else:
            store, membership, invitation = self._find_rank_zero(location)
        # torchrun's store outlives a restart, so each world keeps its keys under a prefix of its own.
        membership.store = dist.PrefixStore(f"lockstep/{invitation.token}", store)
        return membership

    def through_group(self, address: str, device: torch.device) -> Membership:
        """Meet by way of a default process group that exists already, and carries tensors on `device`."""
        if self._me.rank == 0:
            with self._listener(address) as listener:
                _broadcast_text(json.dumps(listener.invitation), device)
                return self._welcome_ranks(listener)
        invitation = Invitation(*json.loads(_broadcast_text("", device)))
        if (membership := self._join(address, invitation)) is None:
            raise RankFailedError(f"Rank {self._me.rank} cannot reach rank 0 at {address}. Check MASTER_ADDR.")
        return membership

    def _listener(self, host: str) -> Listener:
        return Listener(None if self._one_machine else interfaces.listening_address(host))

    def _welcome_ranks(self, listener: Listener) -> Membership:
        """Rank 0's side: wait until all ranks have called, and tell each who the others are."""
        members = {0: self._me}
        heartbeats = dict[int, Heartbeat]()
        with selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            try:
                while len(members) < self._me.size:
                    self._check_wait(lambda: causes.name_ranks(set(range(self._me.size)) - set(members)))
                    for key, _ in selector.select(_POLL_S):
                        if key.fileobj is listener:
                            if caller := listener.accept(0):
                                heartbeat = Heartbeat(caller)
                                selector.register(heartbeat, selectors.EVENT_READ, heartbeat)
                        elif not self._register(key.data, members, heartbeats):
                            selector.unregister(key.data)
                            key.data.close()
            except BaseException as error:
                for heartbeat in heartbeats.values():
                    heartbeat.send(failed=asdict(causes.from_exception(0, error)))
                heartbeats = {}
                raise
            finally:
                accepted = {key.data for key in selector.get_map().values() if key.data}
                for unregistered in accepted.difference(heartbeats.values()):
                    unregistered.close()
        by_machine = defaultdict(list)
        on_kernel = defaultdict(list)
        for rank in sorted(members):
            by_machine[members[rank].machine].append(rank)
            on_kernel[members[rank].kernel].append(asdict(members[rank]))
        machines = list(by_machine.values())
        signing_key = secrets.token_bytes()
        for rank, heartbeat in heartbeats.items():
            known = [asdict(self._me), *on_kernel[members[rank].kernel]]
            heartbeat.send(members=known, machines=machines, signing_key=signing_key.hex())
        # The last rank is on another machine, if any is.
        own_address = self._own_address(heartbeats[max(heartbeats)]) if heartbeats else None
        return Membership(members, machines, heartbeats, signing_key, own_address=own_address)

    def _register(self, heartbeat: Heartbeat, members: dict[int, Member], heartbeats: dict[int, Heartbeat]) -> bool:
        """Read from a caller. False means that it has hung up without saying which rank it is."""
        for message in heartbeat.receive():
            member = Member(**message["member"])
            if member.size != self._me.size or member.rank in members:
                error = RankFailedError(
                    f"{member.process} came as rank {member.rank} of {member.size}, but rank 0 expects "
                    f"{self._me.size} ranks and has {causes.name_ranks(members)}. Give every node the same `devices` "
                    "and `num_nodes` and its own NODE_RANK, and every job its own port."
                )
                heartbeat.send(failed=asdict(causes.from_exception(0, error)))
                raise error
            members[member.rank] = member
            heartbeats[member.rank] = heartbeat
        if not heartbeat.ended:
            return True
        rank = next((rank for rank, known in heartbeats.items() if known is heartbeat), None)
        if rank is None:
            return False
        time.sleep(deadlines.EXIT_CODE_S)  # If the rank is our child, its exit code says more.
        self._check_children()
        raise causes.from_disconnect(rank, members[rank].process, heartbeat.error).error()

    def _find_rank_zero(self, location: stores.StoreLocation) -> tuple[dist.Store, Membership, Invitation]:
        found = None
        while True:
            self._check_wait(lambda: f"rank 0 at {location.path or f'{location.address}:{location.port}'}")
            try:
                found = found or stores.find_store(location, self._timeout)
                if found and found[0].check([_INVITATION_KEY]):
                    store, address = found
                    # An invitation from before a restart leads nowhere, and rank 0 will soon replace it.
                    invitation = Invitation(*json.loads(store.get(_INVITATION_KEY)))
                    if membership := self._join(address, invitation):
                        return store, membership, invitation
            except dist.DistError as error:
                if found is None and "timed out" in str(error).lower().replace("timeout", "timed out"):
                    raise RankFailedError(
                        f"Something listens on {location.address}:{location.port}, given by {location.setting}, "
                        "but it is not rank 0. Choose another port."
                    ) from None
                found = None  # the store of the previous world has just closed
            time.sleep(_POLL_S)

    def _join(self, address: str, invitation: Invitation) -> Membership | None:
        """Another rank's side: call rank 0, and wait for its welcome. None means that it could not be reached."""
        # A rank 0 that takes itself for the only machine is called too, so that it can say that the sizes differ.
        host = None if self._one_machine or invitation.port is None else address
        try:
            heartbeat = Heartbeat(listeners.call(invitation, host, timeout_s=5))
        except OSError:
            return None
        with ExitStack() as on_failure, selectors.DefaultSelector() as selector:
            on_failure.callback(heartbeat.close)
            selector.register(heartbeat, selectors.EVENT_READ)
            heartbeat.send(member=asdict(self._me))
            while not heartbeat.ended:
                self._check_wait(lambda: "the other ranks")
                if selector.select(_POLL_S) and (messages := heartbeat.receive()):
                    welcome, *later = messages
                    if "failed" in welcome:
                        raise Cause(**welcome["failed"]).error()
                    on_failure.pop_all()
                    return Membership(
                        members={member["rank"]: Member(**member) for member in welcome["members"]},
                        machines=welcome["machines"],
                        heartbeats={0: heartbeat},
                        signing_key=bytes.fromhex(welcome["signing_key"]),
                        early_messages=later,
                        own_address=self._own_address(heartbeat),
                    )
        raise causes.from_disconnect(0, f"at {address}", heartbeat.error).error()

    def _own_address(self, heartbeat: Heartbeat) -> str | None:
        return None if self._one_machine else heartbeat.connection.getsockname()[0]

    def _check_wait(self, whom: Callable[[], str]) -> None:
        """Raise if a child has died or the time is up, and warn once of a long wait. `whom` names the missing ranks."""
        self._check_children()
        waited_s = time.monotonic() - self._began
        # Start-up takes seconds however short a timeout the collectives were given.
        if waited_s > max(self._timeout.total_seconds(), 30 if self._children else 0):
            raise RankFailedError(
                f"Rank {self._me.rank} waited {waited_s:.0f} s for {whom()} to join. Check that all {self._me.size} "
                "ranks were started, with the same MASTER_ADDR and MASTER_PORT, or pass a longer `timeout`."
            )
        if waited_s > deadlock_detector.NOTICE_AFTER_S and not self._noticed:
            self._noticed = True
            log.warning("Rank %d is still waiting for %s to join, after %.0f s.", self._me.rank, whom(), waited_s)

    def _check_children(self) -> None:
        for rank, child in self._children.items():
            if (code := child.poll()) is not None:
                raise causes.from_exit(rank, code, joined=False).error()


def _broadcast_text(text: str, device: torch.device) -> str:
    """Give rank 0's text to all ranks. `broadcast_object_list` will not do, since it unpickles whatever arrives."""
    padded = torch.tensor(list(text.encode().ljust(_INVITATION_BYTES)), dtype=torch.uint8, device=device)
    dist.broadcast(padded, src=0)
    return bytes(padded.tolist()).decode()
