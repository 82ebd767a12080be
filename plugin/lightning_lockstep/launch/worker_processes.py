"""The processes that serve a Trainer call: how they come to exist, and how they end."""

import os
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
import torch.distributed as dist

from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.job import backstop, deadlines, interfaces, listeners, processes
from lightning_lockstep.job.lifetime import close_world, current_world
from lightning_lockstep.launch import fresh, script, situation
from lightning_lockstep.launch.forked import ForkedRank

START_METHODS = ("auto", "popen", "spawn", "fork", "forkserver")

Origin = Literal["external", "script", "fresh", "fork"]


@dataclass(frozen=True)
class Topology:
    """Where this machine's ranks stand in the job. A `port` of 0 asks for a free one."""

    local_size: int
    nodes: int
    node_rank: int
    address: str
    port: int

    def rank(self, local_rank: int) -> int:
        return self.node_rank * self.local_size + local_rank

    def variables(self, local_rank: int, port: int) -> dict[str, str]:
        numbers = {"LOCAL_RANK": local_rank, "NODE_RANK": self.node_rank, "WORLD_SIZE": self.nodes * self.local_size}
        rendezvous = {"MASTER_ADDR": self.address, "MASTER_PORT": str(port)} if port else {}
        return {name: str(number) for name, number in numbers.items()} | rendezvous


@dataclass
class WorkerProcesses:
    """What one rank knows of the ranks' processes.

    `children` are the ranks that it started, and `variables` the environment variables that it sets while they work.
    `listener` is the socket that it has reserved for the store, and `leader_pid` is the rank that started it.
    """

    origin: Origin
    local_size: int = 0
    children: dict[int, processes.Child] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    listener: socket.socket | None = None
    leader_pid: int | None = None
    _replaced: dict[str, str | None] = field(default_factory=dict)

    @property
    def lasts_for_job(self) -> bool:
        return self.origin in ("external", "script")

    def set_variables(self) -> None:
        for name, value in self.variables.items():
            self._replaced.setdefault(name, os.environ.get(name))
            os.environ[name] = value

    def restore_variables(self) -> None:
        while self._replaced:
            name, before = self._replaced.popitem()
            if before is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = before

    def take_listener(self) -> socket.socket | None:
        listener, self.listener = self.listener, None
        return listener

    def shut_down(self, *, joined: bool, failed: bool) -> None:
        """End the children. Call it once the world has closed. `joined` says whether the ranks ever met.

        A script's copies that did meet are not ended, since they have the rest of their script to run.
        """
        global _script_ranks
        if self is _script_ranks:
            _script_ranks = None
            _earlier_children.extend(self.children.values())
        self.restore_variables()
        if listener := self.take_listener():
            listener.close()
        if not joined:
            _end(self.children.values(), 0)
        elif not self.lasts_for_job:
            _end(self.children.values(), deadlines.EXIT_S if failed else deadlines.CLEAN_EXIT_S)
        if self.origin == "fresh" and self.children:
            fresh.replenish()


# A script's copies outlive a Trainer call, and serve the next one too.
_script_ranks: WorkerProcesses | None = None
# Copies from a world that has been shut down. They are killed before new ranks start.
_earlier_children: list[processes.Child] = []
_is_first_call = True


def check_start_method(start_method: str) -> None:
    if start_method not in START_METHODS:
        choices = ", ".join(map(repr, START_METHODS))
        raise ConfigurationError(f"start_method={start_method!r} is unknown. Choose one of {choices}.")


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def existing_ranks(local_size: int, started_externally: Callable[[], bool]) -> WorkerProcesses | None:
    """The ranks that are there already, or None if this process has to start them."""
    global _script_ranks, _is_first_call
    if (world := current_world()) and world.failed:
        if not world.delivered:
            world.check()
        close_world()
        if _script_ranks:
            _script_ranks.shut_down(joined=True, failed=True)
    if script.leader_pid and _script_ranks is None:
        if not _is_first_call:
            # This copy's script has gone on after a failure. The leader will start new ranks, so this one must go.
            raise SystemExit(1)
        _script_ranks = WorkerProcesses("script", local_size, leader_pid=script.leader_pid)
        _is_first_call = False
    if (ranks := _script_ranks) and ranks.local_size != local_size:
        if ranks.local_size > 1:
            raise ConfigurationError(
                f"This script already runs as {ranks.local_size} ranks, so a later Trainer cannot have "
                f"devices={local_size}. Keep the count, or give every Trainer LockstepStrategy(start_method='spawn'), "
                "which starts ranks anew for each call."
            )
        close_world()
        ranks.shut_down(joined=True, failed=False)
    if _script_ranks:
        return _script_ranks
    if started_externally() or has_group():
        return WorkerProcesses("external")
    return None


def start_local_ranks(
    start_method: str, topology: Topology, work: Callable[[Origin], object], roots: dict[str, object]
) -> WorkerProcesses:
    """Start this machine's other ranks. Unless they are copies of the script, each calls `work` and exits."""
    global _script_ranks, _is_first_call
    origin = choose_origin(start_method)
    _is_first_call = False
    _end(_earlier_children, 0)
    _earlier_children.clear()

    ranks = WorkerProcesses(origin, topology.local_size)
    port = topology.port
    if not port and topology.nodes == 1:
        # The socket stays open from here to the store, so no other job can be given the same port.
        ranks.listener = listeners.open_port(interfaces.on_loopback(topology.address))
        port = ranks.listener.getsockname()[1]
    ranks.variables = topology.variables(0, port)
    others = {topology.rank(local): topology.variables(local, port) for local in range(1, topology.local_size)}
    try:
        if origin == "fresh":
            started = fresh.start_ranks(
                partial(work, origin),
                [variables | {"RANK": str(rank)} for rank, variables in others.items()],
                threads=torch.get_num_threads(),
                roots=roots,
                log_dir=situation.hydra_output_folder(),
            )
            ranks.children.update(zip(others, started, strict=True))
        elif others:
            backstop.start()
            for rank, variables in others.items():
                if origin == "fork":
                    ranks.children[rank] = ForkedRank(partial(work, origin), variables)
                else:
                    ranks.children[rank] = script.start_copy(variables, rank)
                backstop.watch(ranks.children[rank].pid)
    except BaseException:
        ranks.shut_down(joined=False, failed=True)
        raise
    if origin == "script":
        _script_ranks = ranks
    return ranks


def release_ranks() -> None:
    """Close the world. A script's ranks stay, and a later Trainer call joins them again."""
    close_world()
    if _script_ranks:
        _script_ranks.restore_variables()


def choose_origin(start_method: str) -> Origin:
    if start_method == "fork":
        return "fork"
    # A copy started for a later call would run the script from its top, and take an earlier call for that one.
    rerunnable = _is_first_call and situation.is_plain_script()
    if start_method == "popen" and not rerunnable:
        raise ConfigurationError(
            "start_method='popen' runs the script again, which works only from the first Trainer call of a plain "
            "script: not in a notebook, a test, a Hydra sweep or `python -c`. Use start_method='auto'."
        )
    return "script" if rerunnable and start_method in ("auto", "popen") else "fresh"


def _end(children: Iterable[processes.Child], grace_s: float) -> None:
    try:
        processes.end_children(children, grace_s)
    finally:
        backstop.dismiss()
