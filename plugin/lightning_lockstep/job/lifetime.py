"""Opening and closing the one world that a process can have, also at its exit and in its forks."""

import atexit
import gc
import os
import socket
from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_lockstep import devices
from lightning_lockstep.errors import ConfigurationError, LockstepError
from lightning_lockstep.job import backends, backstop, processes, stores
from lightning_lockstep.job.ending import Ending
from lightning_lockstep.job.groups import groups_alive, init_default_group
from lightning_lockstep.job.rendezvous import Member, Rendezvous
from lightning_lockstep.job.world import World

_world: World | None = None
_latest: World | None = None  # the world that is open, or else the last one that was
# In a fork, these must never be freed, since a group's destructor joins threads that only the parent has.
_inherited: list[object] = []


def open_world(
    *,
    rank: int,
    size: int,
    device: torch.device,
    backend: str | None,
    init_method: str | None,
    timeout: timedelta,
    address: str,
    port: int,
    one_machine: bool,
    node_rank: int = 0,
    listener: socket.socket | None = None,
    children: Mapping[int, processes.Child] | None = None,
    leader_pid: int | None = None,
    lasts_for_job: bool = True,
) -> World:
    """Join the other ranks, which all call this. While a world is open, it is returned again.

    A default process group that exists already is used, and never destroyed.

    Args:
        listener: a socket that rank 0 has reserved for `port`.
        children: the ranks that this process started.
        leader_pid: the rank that started this process.
        lasts_for_job: whether the process ends with the job. Only then may a failure force it to exit.
    """
    global _world, _latest
    if _world is not None and not _world.failed and not dist.is_initialized():
        close_world()  # the user has destroyed the group
    if _world is not None:
        _world.check()
        _require_place("The ranks already running have", _world.rank, _world.size, rank, size)
        return _world

    if _latest is not None and _latest.device_is_stuck:
        raise LockstepError("The device's collectives could not be ended after a failure. Restart this process.")

    children = children or {}
    rendezvous = Rendezvous(Member.this_process(rank, size, node_rank), timeout, children, one_machine)
    devices.make_current(device)
    adopted = dist.is_available() and dist.is_initialized()
    backend = str(dist.get_backend()) if adopted else backends.choose_backend(backend, device)
    if backend == "mpi" and not adopted:
        init_default_group("mpi", timeout)
    if dist.is_initialized():
        _require_place("The existing process group has", dist.get_rank(), dist.get_world_size(), rank, size)
        takes_cpu_tensors = torch.device("cpu") in dist.distributed_c10d._get_default_group()._device_types
        membership = rendezvous.through_group(address, torch.device("cpu") if takes_cpu_tensors else device)
    else:
        membership = rendezvous.through_store(
            stores.parse_init_method(init_method, address, port, one_machine), listener
        )

    world = World(rank, membership, device, backend, timeout, children, lasts_for_job)
    if _latest and _latest.ending:
        _latest.ending.uninstall()
    _world = _latest = world
    if lasts_for_job:
        world.ending = Ending(world, leader_pid)
    try:
        world.start(membership, one_machine, owns_default_group=not adopted)
    except BaseException as error:
        world.fail(error)
        close_world()
        raise
    return world


def current_world() -> World | None:
    return _world


def close_world(timeout_s: float = float("inf")) -> None:
    """Leave the world, if one is open. Rank 0 returns once the others have left, or the world has failed."""
    if _world is not None:
        _leave_world(timeout_s)
        if groups_alive:
            gc.collect()  # a group's threads and sockets go with its last reference, which is often in a cycle


def _leave_world(timeout_s: float) -> None:
    global _world
    if (world := _world) is None:
        return
    try:
        world.leave(timeout_s)
    finally:
        _world = None
        if world.ending and not world.failed and not world.children:
            world.ending.uninstall()


def _require_place(subject: str, actual_rank: int, actual_size: int, rank: int, size: int) -> None:
    if (actual_rank, actual_size) != (rank, size):
        raise ConfigurationError(
            f"{subject} this process as rank {actual_rank} of {actual_size}, but this Trainer needs it as rank {rank} "
            f"of {size}. Make `devices` times `num_nodes` equal {actual_size}, and set LOCAL_RANK on every rank."
        )


@atexit.register
def _at_exit() -> None:
    _leave_world(float("inf"))
    if _latest and _latest.ending:
        _latest.ending.at_exit()
    backstop.dismiss()


def _after_fork() -> None:
    """The child has no watchdog and no heartbeats, so the world is not its to use or to close."""
    global _world, _latest
    if _world is not None:
        _world.disown()
    if _latest and _latest.ending:
        _latest.ending.uninstall()
    _inherited.extend((_latest, *groups_alive))
    _world = _latest = None


os.register_at_fork(after_in_child=_after_fork)
