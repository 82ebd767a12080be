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

import torch.distributed as dist

from lightning_lockstep.errors import RankFailedError
from lightning_lockstep.job import causes, deadlock_detector, stores
from lightning_lockstep.job.causes import Cause
from lightning_lockstep.job.heartbeat import Heartbeat, Message
from lightning_lockstep.job.processes import Child

log = logging.getLogger(__name__)

_POLL_S = 0.02
_ENDPOINT_KEY = "lockstep/endpoint"  # rank 0's port for heartbeats, and a token that identifies the job


@dataclass(frozen=True)
class Member:
    """One rank's process. Ranks with the same `machine` can share memory, and those with the same `kernel` cores."""

    rank: int
    size: int
    process: str
    kernel: str
    machine: str
    cores: list[int]

    @classmethod
    def this_process(cls, rank: int, size: int, node_rank: int) -> "Member":
        kernel, network = socket.gethostname(), 0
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
    store: dist.Store | None = None
    store_address: tuple[str, int] | None = None  # where this process serves the store
    early_messages: list[Message] = field(default_factory=list)


class Rendezvous:
    """All ranks call the same one of the two `through_` methods."""

    def __init__(self, me: Member, timeout: timedelta, children: Mapping[int, Child]) -> None:
        self._me = me
        self._timeout = timeout
        self._children = children
        self._began = time.monotonic()
        self._noticed = False

    def through_store(self, location: stores.StoreLocation, listener: socket.socket | None) -> Membership:
        if self._me.rank == 0:
            store, address = stores.host_store(location, listener, self._timeout)
            try:
                membership, token = self._accept_ranks(
                    location.one_machine, lambda text: store.set(_ENDPOINT_KEY, text)
                )
            finally:
                if location.path:
                    location.path.unlink(missing_ok=True)
            membership.store_address = address
        else:
            store, membership, token = self._find_rank_zero(location)
        # torchrun's store outlives a restart, so each world keeps its keys under a prefix of its own.
        membership.store = dist.PrefixStore(f"lockstep/{token}", store)
        return membership

    def through_group(self, address: str, one_machine: bool) -> Membership:
        """Meet by way of a default process group that exists already."""
        if self._me.rank == 0:
            return self._accept_ranks(one_machine, lambda text: dist.broadcast_object_list([text], src=0))[0]
        endpoint = [""]
        dist.broadcast_object_list(endpoint, src=0)
        if (membership := self._connect(address, endpoint[0])) is None:
            raise RankFailedError(f"Rank {self._me.rank} cannot reach rank 0 at {address}. Check MASTER_ADDR.")
        return membership

    def _accept_ranks(self, one_machine: bool, publish: Callable[[str], object]) -> tuple[Membership, str]:
        token = secrets.token_hex(16)
        members, heartbeats = {0: self._me}, dict[int, Heartbeat]()
        with (
            stores.listen(stores.LOOPBACK if one_machine else None) as listener,
            selectors.DefaultSelector() as selector,
        ):
            selector.register(listener, selectors.EVENT_READ)
            try:
                publish(json.dumps({"port": listener.getsockname()[1], "token": token, "loopback": one_machine}))
                while len(members) < self._me.size:
                    self._keep_waiting(lambda: causes.name_ranks(set(range(self._me.size)) - set(members)))
                    for key, _ in selector.select(_POLL_S):
                        if key.fileobj is listener:
                            heartbeat = Heartbeat(listener.accept()[0])
                            selector.register(heartbeat, selectors.EVENT_READ, heartbeat)
                        elif not self._register(key.data, token, members, heartbeats):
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
        machines, on_kernel = defaultdict(list), defaultdict(list)
        for rank in sorted(members):
            machines[members[rank].machine].append(rank)
            on_kernel[members[rank].kernel].append(asdict(members[rank]))
        for rank, heartbeat in heartbeats.items():
            heartbeat.send(members=[asdict(self._me), *on_kernel[members[rank].kernel]], machines=[*machines.values()])
        return Membership(members, [*machines.values()], heartbeats), token

    def _register(
        self, heartbeat: Heartbeat, token: str, members: dict[int, Member], heartbeats: dict[int, Heartbeat]
    ) -> bool:
        """Read from a connection. False means that it is no rank of this job."""
        try:
            messages = heartbeat.receive()
        except ValueError:
            return False
        for message in messages:
            if not isinstance(message, dict) or message.get("token") != token:
                return False
            member = Member(**message["member"])
            if member.size != self._me.size or member.rank in members:
                error = RankFailedError(
                    f"{member.process} came as rank {member.rank} of {member.size}, but rank 0 expects "
                    f"{self._me.size} ranks and has {causes.name_ranks(members)}. Give every node the same `devices` "
                    "and `num_nodes` and its own NODE_RANK, and every job its own port."
                )
                heartbeat.send(failed=asdict(causes.from_exception(0, error)))
                raise error
            members[member.rank], heartbeats[member.rank] = member, heartbeat
        if (
            heartbeat.ended
            and (rank := next((r for r, known in heartbeats.items() if known is heartbeat), None)) is not None
        ):
            time.sleep(0.2)  # a parent can then tell how its child ended
            self._check_children()
            raise causes.from_disconnect(rank, members[rank].process, heartbeat.error).error()
        return not heartbeat.ended

    def _find_rank_zero(self, location: stores.StoreLocation) -> tuple[dist.Store, Membership, str]:
        found = None
        while True:
            self._keep_waiting(lambda: f"rank 0 at {location.path or f'{location.address}:{location.port}'}")
            try:
                if (found := found or stores.find_store(location, self._timeout)) and found[0].check([_ENDPOINT_KEY]):
                    store, address = found
                    # An endpoint from before a restart leads nowhere, and rank 0 will soon replace it.
                    endpoint = store.get(_ENDPOINT_KEY).decode()
                    if membership := self._connect(address, endpoint):
                        return store, membership, json.loads(endpoint)["token"]
            except dist.DistError as error:
                if found is None and "timed out" in str(error).lower().replace("timeout", "timed out"):
                    raise RankFailedError(
                        f"Something listens on {location.address}:{location.port}, given by {location.setting}, "
                        "but it is not rank 0. Choose another port."
                    ) from None
                found = None  # the store of the previous world has just closed
            time.sleep(_POLL_S)

    def _connect(self, address: str, endpoint: str) -> Membership | None:
        details = json.loads(endpoint)
        try:
            target = (stores.LOOPBACK if details["loopback"] else address, details["port"])
            heartbeat = Heartbeat(socket.create_connection(target, timeout=5))
        except OSError:
            return None
        with ExitStack() as on_failure, selectors.DefaultSelector() as selector:
            on_failure.callback(heartbeat.close)
            selector.register(heartbeat, selectors.EVENT_READ)
            heartbeat.send(token=details["token"], member=asdict(self._me))
            while not heartbeat.ended:
                self._keep_waiting(lambda: "the other ranks")
                if selector.select(_POLL_S) and (messages := heartbeat.receive()):
                    if "failed" in messages[0]:
                        raise Cause(**messages[0]["failed"]).error()
                    if "members" not in messages[0]:
                        return None
                    on_failure.pop_all()
                    members = {member["rank"]: Member(**member) for member in messages[0]["members"]}
                    return Membership(members, messages[0]["machines"], {0: heartbeat}, early_messages=messages[1:])
        raise causes.from_disconnect(0, f"at {address}", heartbeat.error).error()

    def _keep_waiting(self, whom: Callable[[], str]) -> None:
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
