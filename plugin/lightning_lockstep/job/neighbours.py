"""Large gloo groups, in which a rank is connected only to its neighbours: the ranks that are a power of two away.

By default gloo connects every pair, which at 512 ranks would take 511 sockets on each rank for each of our groups. Its
ring, its broadcast tree and its barrier use only neighbours.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from lightning_lockstep.job import environment

# Up to this size nearly all ranks are neighbours, and gloo's ring is short.
MOST_IN_SMALL_GROUP = 8
_LAZY = "TORCH_GLOO_LAZY_INIT"


def is_large(size: int) -> bool:
    return size > MOST_IN_SMALL_GROUP


def of(rank: int, size: int) -> set[int]:
    """The ranks that are a power of two away from `rank`, in either direction around the group."""
    return {(rank + sign * 2**power) % size for power in range((size - 1).bit_length()) for sign in (1, -1)}


def interface_count() -> int:
    """The number of interfaces that gloo uses. A group has connections on each, and its calls take them in turn."""
    return os.environ.get("GLOO_SOCKET_IFNAME", "").count(",") + 1


@contextmanager
def unconnected() -> Iterator[None]:
    """Gloo groups that are made in here connect two ranks only when one first sends to the other."""
    with environment.variables({_LAZY: "1"}):
        yield


def connect(group: dist.ProcessGroup) -> None:
    """Connect this rank to its neighbours, which are the ranks that gloo's barrier sends to and receives from.

    All members call this before they use the group, since nothing can break gloo's wait for a first connection.
    """
    for _ in range(interface_count()):
        group._get_backend(torch.device("cpu")).barrier(dist.BarrierOptions()).wait()  # type: ignore[attr-defined]


def add_up(group: dist.ProcessGroup, flat: torch.Tensor) -> None:
    """All-reduce in place by recursive doubling. All members call this.

    That takes about log2(N) swaps, where gloo's ring takes 2(N - 1) hops.

    Both sides of a swap add the same two terms, so all ranks end with the same bits. The ranks beyond the largest power
    of two hand their terms to a neighbour first, and get the sum from it.
    """
    rank = group.rank()
    size = group.size()
    theirs = torch.empty_like(flat)
    gloo: Any = group._get_backend(flat.device)
    swapping = 1 << (size.bit_length() - 1)  # the number of ranks that swap
    if rank >= swapping:
        gloo.send([flat], rank - swapping, 0).wait()
        gloo.recv([flat], rank - swapping, 0).wait()
        return
    has_extra_rank = rank + swapping < size
    if has_extra_rank:
        gloo.recv([theirs], rank + swapping, 0).wait()
        flat += theirs
    for power in range(size.bit_length() - 1):
        peer = rank ^ (1 << power)
        for work in (gloo.recv([theirs], peer, 0), gloo.send([flat], peer, 0)):
            work.wait()
        flat += theirs
    if has_extra_rank:
        gloo.send([flat], rank + swapping, 0).wait()
