"""Sharing a machine's cores among its ranks."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from lightning_lockstep.job.rendezvous import Member
from lightning_lockstep.job.world import World


def share_cores(world: World) -> None:
    """Lower torch's thread count to this rank's share until the world closes. OMP_NUM_THREADS overrides it."""
    if "OMP_NUM_THREADS" in os.environ or world.size == 1:
        return
    before = torch.get_num_threads()
    share = thread_share(world.members, world.rank, _usable_cores())
    if share < before:
        torch.set_num_threads(share)
        world.on_close(lambda: torch.set_num_threads(before))


def thread_share(members: Mapping[int, Member], rank: int, usable_cores: int) -> int:
    """Count the threads for `rank`. Cores that a scheduler has pinned to it alone are not divided again."""
    me = members[rank]
    neighbours = [member for member in members.values() if member.kernel == me.kernel]
    sharing = sum(not set(member.cores).isdisjoint(me.cores) for member in neighbours)
    return max(1, min(len(me.cores) // sharing, usable_cores // len(neighbours)))


def _usable_cores() -> int:
    """The physical cores, or a container's quota if that is less."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota // period)
    return cores
