"""Grouping parameters into buckets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from lightning_lockstep.comm.agreement import Scalar
from lightning_lockstep.comm.flat import FlatLayout
from lightning_lockstep.comm.transport import Sum

# As in DistributedDataParallel: a small first bucket starts communication early.
DEFAULT_CAPS_BYTES = (1 << 20, 25 << 20)


@dataclass(eq=False)
class Bucket:
    """Parameters whose gradients are summed together, and how far this round has brought them.

    A parameter has an *index* in `Arrivals`, and a *position* in its bucket. A `Sum` can *lend* a large gradient, which
    makes `.grad` a view of the buffer that is sent. The bucket takes such a `.grad` away until `deliver`, so that a
    gradient which arrives late is not added to memory that is being sent.

    Attributes:
        members: The parameters' indices, by position.
        awaited: How many more gradients must arrive before the bucket is ready to launch.
        changed_since_launch: A gradient has arrived too late on this rank, so the bucket must be summed again.
        wanted: The positions that have a new gradient on any rank. Only those get a sum in `.grad`.
        set_aside: By position, each `.grad` that was taken away. It is None unless the same tensor must come back.
    """

    members: list[int]
    layout: FlatLayout
    sum: Sum
    awaited: int = 0
    launched: bool = False
    changed_since_launch: bool = False
    wanted: list[int] = field(default_factory=list)
    set_aside: dict[int, torch.Tensor | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._position_of = {index: position for position, index in enumerate(self.members)}

    def positions(self, flags: bytes) -> list[int]:
        """Where in the bucket the parameters with these flags are."""
        return [position for position, index in enumerate(self.members) if flags[index]]

    def adopt(self, index: int) -> None:
        """Move a new gradient into the sum's buffer at once, so that its own memory is free for the next."""
        position = self._position_of[index]
        parameter = self.layout.tensors[position]
        if parameter.grad is not None and _is_replaceable(parameter.grad):
            parameter.grad = self.sum.adopt(position, parameter.grad)

    def terms(self, contributes: bool, total_scale: Scalar) -> list[torch.Tensor | None]:
        """What this rank adds to the sum, which is its gradients.

        When the bucket is summed again, a gradient that `take` has removed survives only in the first sum. Each rank
        then adds an equal part of that sum, for which `total_scale` is the round's scale times the number of ranks.
        """
        gradients = [parameter.grad if contributes else None for parameter in self.layout.tensors]
        terms = [
            gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient for gradient in gradients
        ]
        for position in self.sum.lendable if self.launched else ():
            earlier, late = self.sum.lend(position) / total_scale, terms[position]
            terms[position] = earlier if late is None else earlier + late
        return terms

    def take(self, is_new: bytearray) -> None:
        """Take `.grad` away from the parameters whose sums can be lent. `is_new` flags the unreduced gradients."""
        for position in self.sum.lendable:
            parameter = self.layout.tensors[position]
            gradient = parameter.grad
            parameter.grad = None
            if position not in self.set_aside:
                is_freed = gradient is None or (is_new[self.members[position]] and _is_replaceable(gradient))
                self.set_aside[position] = None if is_freed else gradient

    def deliver(self) -> None:
        """Leave the `wanted` sums in `.grad`."""
        parameters, strides = self.layout.tensors, self.layout.strides
        while self.set_aside:
            position, gradient = self.set_aside.popitem()
            parameters[position].grad = gradient
        positions, targets = [], []
        for position in self.wanted:
            parameter = parameters[position]
            gradient = parameter.grad
            if gradient is None and position in self.sum.lendable:
                parameter.grad = self.sum.lend(position)
                continue
            if gradient is None or gradient.is_sparse or gradient.stride() != strides[position]:
                gradient = parameter.grad = torch.zeros_like(parameter)
            positions.append(position)
            targets.append(gradient)
        if self.launched:
            self.sum.deliver(positions, targets)
        self.sum.release()


def _is_replaceable(gradient: torch.Tensor) -> bool:
    """Whether a copy can take its place. It cannot if the gradient has a graph, or is a view of a larger buffer."""
    if gradient.is_sparse or gradient.requires_grad:
        return False
    return gradient.untyped_storage().nbytes() == gradient.nbytes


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
