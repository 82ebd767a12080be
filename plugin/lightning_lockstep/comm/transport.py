"""Summing runs of tensors across ranks: what a transport offers, and torch.distributed's way of doing it.

Without shared memory, each rank checks its own terms for NaN before they are summed, which is what lets the error name
the rank.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby

import torch
import torch.distributed as dist

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.all_reduce import AllReduce
from lightning_lockstep.comm.flat import LARGE_ELEMENTS, FlatLayout, copy_all, share_of, span
from lightning_lockstep.comm.phases import Phase

Tensors = Sequence[torch.Tensor | None]


class Sum(ABC):
    """A reusable sum over the ranks of one layout's tensors. A round is `fill`, `launch`, `complete` and `deliver`.

    All ranks launch their sums in the same order. A *position* is a tensor's index in the layout, and a *term* is what
    one rank adds.

    Attributes:
        tail: Room after the tensors, in which a record can travel with them. It is summed without scaling. Write to it
            between `fill` and `launch`, and read it after `wait`.
        lendable: The positions whose sums `lend` can give without a copy, as DDP's `gradient_as_bucket_view` does.
        adopts: Whether `adopt` can take a term as soon as it exists, ahead of `fill`.
    """

    tail = torch.empty(0)
    lendable: Sequence[int] = ()
    adopts = False

    @abstractmethod
    def fill(self, tensors: Tensors, scale: Scalar) -> Sequence[torch.Tensor]:
        """Take `scale` times the tensors as this rank's terms, None counting as zeros.

        Returns the terms to check for finiteness before the launch, or none if `complete` checks the sum.
        """

    def launch(self) -> None:  # noqa: B027
        """Start communicating, if there is anything to do before `complete`."""

    def wait(self) -> None:  # noqa: B027
        """Wait for what `launch` started."""

    def complete(self, wanted: list[int], check: bool) -> bool:
        """Finish this rank's part. Returns False if it was asked to `check`, and the sum is not finite.

        The tensors at the `wanted` positions may be overwritten with their sums already, wherever those are finite.
        """
        self.wait()
        return True

    @abstractmethod
    def deliver(self, positions: list[int], targets: list[torch.Tensor]) -> None:
        """Write the sums at these positions of the layout into `targets`."""

    def lend(self, position: int) -> torch.Tensor:
        """The sum at a `lendable` position, as a view of the buffer."""
        raise NotImplementedError

    def adopt(self, position: int, tensor: torch.Tensor) -> torch.Tensor:
        """Copy `tensor` to the place where it will be summed, and return that copy."""
        raise NotImplementedError

    def release(self) -> None:  # noqa: B027
        """Free whatever was needed only for this round."""


class Transport(ABC):
    """Makes the sums for one way of communicating.

    Attributes:
        communicates_during_backward: Whether a sum makes progress while backward goes on.
        needs_barriers: The ranks must meet between `launch` and `complete`, and again before `deliver`.
        fill_overwrites_sums: They must also meet between `deliver` and the next `fill`.
        has_tails: Its sums can have a `tail`.
    """

    name: str
    communicates_during_backward = True
    needs_barriers = False
    fill_overwrites_sums = False
    has_tails = False

    @abstractmethod
    def new_sum(self, layout: FlatLayout, tail_size: int = 0) -> Sum:
        """All ranks call this with equal arguments."""

    def close(self) -> None:  # noqa: B027
        """End any thread."""


class DistributedTransport(Transport):
    """torch.distributed's own collectives for CPU ranks, on a group that carries nothing else.

    With `scatter`, a sum is a reduce-scatter: each rank receives only its `share_of` each tensor.
    """

    def __init__(self, agreement: Agreement, scatter: bool = False, lends: bool = True) -> None:
        self.name = agreement.world.backend
        self.has_tails = not scatter
        self._agreement = agreement
        self._scatter = scatter
        self._lends = lends

    def new_sum(self, layout: FlatLayout, tail_size: int = 0) -> Sum:
        if self._scatter:
            return ScatteredSum(self._agreement, layout)
        return DistributedSum(self._agreement, layout, tail_size, self._lends)


class DistributedSum(Sum):
    """An all-reduce of one lasting buffer.

    It lends its large tensors, so that they exist only once. Small ones are quicker to copy in one call than to lend.
    """

    def __init__(self, agreement: Agreement, layout: FlatLayout, tail_size: int, lends: bool) -> None:
        self._layout = layout
        self._tail_size = tail_size
        self._large = [position for position, count in enumerate(layout.counts) if count >= LARGE_ELEMENTS]
        self._small = [position for position, count in enumerate(layout.counts) if count < LARGE_ELEMENTS]
        self._allocate()
        self.lendable = self._large if lends else ()
        self._all_reduce = AllReduce(agreement, agreement.group("gradients"), "gradients")
        self._own_users = self._users()

    def fill(self, tensors: Tensors, scale: Scalar) -> Sequence[torch.Tensor]:
        # If the user has kept a lent gradient of the last round, it must not change, so this round takes a new buffer.
        if self.lendable and self._users() > self._own_users:
            self._allocate()
        views = self._views
        places = []
        sources = []
        for position in self._small:
            if (tensor := tensors[position]) is None:
                views[position].zero_()
            else:
                places.append(views[position])
                sources.append(tensor)
        copy_all(places, sources)
        for run in self._small_runs:
            run.mul_(scale)
        for position in self._large:
            if (tensor := tensors[position]) is None:
                views[position].zero_()
            else:
                torch.mul(tensor, scale, out=views[position])
        return [self._terms]

    def launch(self) -> None:
        self._all_reduce.start(self._flat)

    def wait(self) -> None:
        self._all_reduce.wait(Phase.BACKWARD)

    def lend(self, position: int) -> torch.Tensor:
        return self._views[position].data

    def deliver(self, positions: list[int], targets: list[torch.Tensor]) -> None:
        copy_all(targets, [self._views[position] for position in positions])

    def _allocate(self) -> None:
        layout = self._layout
        self._flat = torch.zeros(layout.count + self._tail_size, dtype=layout.dtype, device=layout.device)
        self._terms, self.tail = self._flat.split([layout.count, self._tail_size])
        self._views = layout.views(self._flat)
        runs = [(small, sum(counts)) for small, counts in groupby(layout.counts, lambda n: n < LARGE_ELEMENTS)]
        parts = self._terms.split([count for _, count in runs])
        self._small_runs = [part for part, (small, _) in zip(parts, runs, strict=True) if small]

    def _users(self) -> int:
        """How many tensors share the buffer's storage."""
        return torch._C._storage_Use_Count(self._flat.untyped_storage()._cdata)


class ScatteredSum(Sum):
    """A reduce-scatter. Its buffer holds rank 0's share of every tensor, then rank 1's, and so on."""

    def __init__(self, agreement: Agreement, layout: FlatLayout) -> None:
        size = agreement.size
        self._world = agreement.world
        self._layout = layout
        self._group = agreement.group("gradients")
        self._work: dist.Work | None = None
        self._shares = [[share_of(count, size, rank) for count in layout.counts] for rank in range(size)]
        widths = [stop for _, stop in self._shares[0]]
        self._rows = torch.zeros(size, sum(widths), dtype=layout.dtype, device=layout.device)
        self._mine = torch.zeros_like(self._rows[0])

        def places(row: torch.Tensor, rank: int) -> list[torch.Tensor]:
            pairs = zip(row.split(widths), self._shares[rank], strict=True)
            return [place[: stop - start] for place, (start, stop) in pairs]

        self._inputs = [place for rank, row in enumerate(self._rows) for place in places(row, rank)]
        self._outputs = places(self._mine, agreement.rank)

    def fill(self, tensors: Tensors, scale: Scalar) -> Sequence[torch.Tensor]:
        dense = [self._layout.conform(index, tensor) for index, tensor in enumerate(tensors)]
        copy_all(self._inputs, [span(t, *share) for row in self._shares for t, share in zip(dense, row, strict=True)])
        return [self._rows.mul_(scale)]

    def launch(self) -> None:
        self._work = dist.reduce_scatter(self._mine, list(self._rows), group=self._group, async_op=True)

    def wait(self) -> None:
        work = self._work
        self._work = None
        if work is not None:
            with self._world.waiting("gradients", Phase.BACKWARD):
                work.wait()

    def deliver(self, positions: list[int], targets: list[torch.Tensor]) -> None:
        shares = self._shares[self._world.rank]
        places = [span(target, *shares[position]) for position, target in zip(positions, targets, strict=True)]
        copy_all(places, [self._outputs[position] for position in positions])


class LoneTransport(Transport):
    """For a single rank, whose gradients are their own sum and need no buffer."""

    communicates_during_backward = False

    def __init__(self, agreement: Agreement) -> None:
        self.name = agreement.world.backend

    def new_sum(self, layout: FlatLayout, tail_size: int = 0) -> Sum:
        return _LoneSum()


class _LoneSum(Sum):
    def fill(self, tensors: Tensors, scale: Scalar) -> Sequence[torch.Tensor]:
        self._tensors = tensors
        self._scale = scale
        return [tensor for tensor in tensors if tensor is not None]

    def deliver(self, positions: list[int], targets: list[torch.Tensor]) -> None:
        tensors = self._tensors
        self._tensors = ()
        for position, target in zip(positions, targets, strict=True):
            if (tensor := tensors[position]) is None:
                target.zero_()
            elif tensor is not target:
                target.copy_(tensor)
        if targets and (isinstance(self._scale, torch.Tensor) or self._scale != 1):
            torch._foreach_mul_(targets, self._scale)
