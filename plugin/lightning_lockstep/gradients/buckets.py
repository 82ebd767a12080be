"""Grouping parameters into buckets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from lightning_lockstep.comm.transport import Sum

# As in DistributedDataParallel: a small first bucket starts communication early.
DEFAULT_CAPS_BYTES = (1 << 20, 25 << 20)


@dataclass(eq=False)
class Bucket:
    """Parameters, by index, whose gradients are summed together, and how far this backward has brought them."""

    members: list[int]
    sum: Sum
    awaited: int = 0
    launched: bool = False
    changed_since_launch: bool = False

    def positions(self, flags: bytes) -> list[int]:
        """Where in the bucket the parameters with these flags are."""
        return [position for position, index in enumerate(self.members) if flags[index]]


def assign(parameters: Sequence[torch.Tensor], order: Iterable[int], caps_bytes: Sequence[int]) -> list[list[int]]:
    """Cut `order`, the order in which gradients arrive, into buckets of one dtype and device.

    Bucket i closes on reaching `caps_bytes[i]`, and the last cap serves all further ones. Buckets are returned in the
    order in which they become complete.
    """
    open_buckets: dict[tuple[torch.dtype, torch.device], tuple[list[int], int]] = {}
    closed: list[list[int]] = []
    arrival: dict[int, int] = {}
    for index in order:
        arrival[index] = len(arrival)
        parameter = parameters[index]
        kind = (parameter.dtype, parameter.device)
        members, size_bytes = open_buckets.pop(kind, ([], 0))
        members.append(index)
        size_bytes += parameter.numel() * parameter.element_size()
        if size_bytes >= caps_bytes[min(len(closed), len(caps_bytes) - 1)]:
            closed.append(members)
        else:
            open_buckets[kind] = (members, size_bytes)
    buckets = closed + [members for members, _ in open_buckets.values()]
    return sorted(buckets, key=lambda members: arrival[members[-1]])
