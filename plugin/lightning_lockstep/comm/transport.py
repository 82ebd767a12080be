"""Summing runs of tensors across ranks: what a transport offers, and torch.distributed's way of doing it."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.distributed as dist

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.flat import LARGE_ELEMENTS, FlatLayout, all_finite, copy_all, share_of, span

Tensors = Sequence[torch.Tensor | None]


class Sum(Protocol):
    """A reusable sum of one layout's tensors. All ranks start their sums in the same order.

    A round is `start`, an exchange, `complete`, an exchange, `deliver`. The exchanges are the caller's, who has other
    things to agree on at both points, and shared memory relies on them as its barriers.
    """

    def start(self, tensors: Tensors, scale: Scalar) -> None:
        """Begin to sum `scale` times the tensors, None counting as zeros."""

    def complete(self, wanted: list[int], check: bool) -> bool:
        """Finish this rank's part, and if `check` asks, say whether it is finite.

        The tensors at the `wanted` positions may be overwritten with their sums already, wherever those are finite.
        """

    def deliver(self, positions: list[int], targets: list[torch.Tensor]) -> None:
        """Write the sums at these positions of the layout into `targets`."""


class Transport(Protocol):
    name: str
    communicates_during_backward: bool

    def new_sum(self, layout: FlatLayout) -> Sum:
        """All ranks call this with equal layouts."""

    def close(self) -> None: ...


class DistributedTransport:
    """torch.distributed's own collectives, on a group that carries nothing else.

    With `scatter`, a sum is a reduce-scatter: each rank receives only its `share_of` each tensor.
    """

    communicates_during_backward = True

    def __init__(self, agreement: Agreement, scatter: bool = False) -> None:
        self.name = agreement.world.backend
        self._agreement, self._scatter = agreement, scatter

    def new_sum(self, layout: FlatLayout) -> Sum:
        return (ScatteredSum if self._scatter else DistributedSum)(self._agreement, layout)

    def close(self) -> None:
        pass


class _AsyncSum:
    def __init__(self, agreement: Agreement, layout: FlatLayout) -> None:
        self._world, self._layout = agreement.world, layout
        self._group = agreement.group("gradients")
        self._work: dist.Work | None = None

    def _new_buffer(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=self._layout.dtype, device=self._layout.device)

    def _wait(self) -> None:
        work, self._work = self._work, None
        if work is not None:
            with self._world.waiting("gradients", "backward"):
                work.wait()  # for NCCL this orders streams, and the host goes on


class DistributedSum(_AsyncSum):
    def __init__(self, agreement: Agreement, layout: FlatLayout) -> None:
        super().__init__(agreement, layout)
        self.flat = self._new_buffer(layout.count)
        self.views = layout.views(self.flat)

    def fill(self, tensors: Tensors, scale: Scalar) -> None:
        small_views, small = [], []
        for view, tensor, count in zip(self.views, tensors, self._layout.counts, strict=True):
            if tensor is None:
                view.zero_()
            elif count >= LARGE_ELEMENTS:
                torch.mul(tensor, scale, out=view)
            else:
                small_views.append(view)
                small.append(tensor)
        if small:
            copy_all(small_views, small)
            torch._foreach_mul_(small_views, scale)

    def start(self, tensors: Tensors, scale: Scalar) -> None:
        self.fill(tensors, scale)
        self._work = dist.all_reduce(self.flat, group=self._group, async_op=True)

    def complete(self, wanted: list[int], check: bool) -> bool:
        self._wait()
        return all_finite(self.flat) if wanted and check else True

    def deliver(self, positions: list[int], targets: list[torch.Tensor]) -> None:
        copy_all(targets, [self.views[position] for position in positions])


class ScatteredSum(_AsyncSum):
    """The buffer holds rank 0's share of every tensor, then rank 1's, and so on."""

    def __init__(self, agreement: Agreement, layout: FlatLayout) -> None:
        super().__init__(agreement, layout)
        size = agreement.size
        self._rank = agreement.rank
        self._shares = [[share_of(count, size, rank) for count in layout.counts] for rank in range(size)]
        widths = [stop for _, stop in self._shares[0]]
        self._flat, self._mine = self._new_buffer(size * sum(widths)), self._new_buffer(sum(widths))

        def places(row: torch.Tensor, rank: int) -> list[torch.Tensor]:
            pairs = zip(row.split(widths), self._shares[rank], strict=True)
            return [place[: stop - start] for place, (start, stop) in pairs]

        self._inputs = [place for rank, row in enumerate(self._flat.view(size, -1)) for place in places(row, rank)]
        self._outputs = places(self._mine, self._rank)

    def start(self, tensors: Tensors, scale: Scalar) -> None:
        dense = [self._layout.conform(index, tensor) for index, tensor in enumerate(tensors)]
        copy_all(self._inputs, [span(t, *share) for row in self._shares for t, share in zip(dense, row, strict=True)])
        self._flat.mul_(scale)
        rows = list(self._flat.view(len(self._shares), -1))
        self._work = dist.reduce_scatter(self._mine, rows, group=self._group, async_op=True)

    def complete(self, wanted: list[int], check: bool) -> bool:
        self._wait()
        return all_finite(self._mine) if wanted and check else True

    def deliver(self, positions: list[int], targets: list[torch.Tensor]) -> None:
        shares = self._shares[self._rank]
        places = [span(target, *shares[position]) for position, target in zip(positions, targets, strict=True)]
        copy_all(places, [self._outputs[position] for position in positions])
