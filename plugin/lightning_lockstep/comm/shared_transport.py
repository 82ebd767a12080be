"""Summing across ranks in shared memory, and from there across machines."""

import os
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist

from lightning_lockstep.comm.agreement import Agreement, Scalar
from lightning_lockstep.comm.flat import LARGE_ELEMENTS, FlatLayout, all_finite, copy_all, share_of, span
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.segments import SharedMemoryError, aligned, share_memory, tensor_at
from lightning_lockstep.comm.semaphores import SharedBarrier
from lightning_lockstep.comm.transport import DistributedSum, Sum, Tensors, Transport

# A tile is summed and checked while it is still in the core's cache.
_TILE_BYTES = 1 << 19


class SharedMemoryTransport(Transport):
    """Each rank writes its tensors to a slot of its own, and computes one slice of the sum, adding in rank order.

    In a world of just two ranks, each writes its terms of the other's slice straight into the sum, and the other then
    adds its own. That saves a pass over memory that is not in cache.

    With several machines, the first rank of each then all-reduces its machine's sum with the other first ranks, so the
    traffic between machines does not depend on the number of ranks in each.

    Slots are always filled during backward. The adding happens during backward too, on a `background` thread, if a core
    is free for it or there is network latency to hide. On busy cores a thread would only take turns with backward.
    """

    def __init__(self, agreement: Agreement, background: bool | None = None) -> None:
        world, machine = agreement.world, agreement.machine
        self.agreement = agreement
        self.across_machines = len(world.machines) > 1
        if background is None:
            spare = len(os.sched_getaffinity(0)) >= len(machine) * (torch.get_num_threads() + 1)
            background = self.across_machines or all(agreement.exchange("choosing a transport", spare))
        self.name = f"shared memory, then {world.backend}" if self.across_machines else "shared memory"
        self.communicates_during_backward = background
        self.has_tails = self.across_machines
        self.needs_barriers = not self.across_machines
        self.fill_overwrites_sums = agreement.size == 2 and not self.across_machines
        self.barrier = SharedBarrier(world, agreement.exchange, machine, "gradients") if background else None
        self.thread = ThreadPoolExecutor(1, "lockstep-reduce") if background else None
        leaders = [ranks[0] for ranks in world.machines]
        self.leaders_group = agreement.group("machines", leaders) if self.across_machines else None

    def new_sum(self, layout: FlatLayout, tail_size: int = 0) -> Sum:
        if self.agreement.shared_memory_works:
            try:
                return SharedSum(self, layout, tail_size)
            except SharedMemoryError as error:
                self.agreement.give_up_shared_memory(error)
                self.name = self.agreement.world.backend
        return DistributedSum(self.agreement, layout, tail_size, lends=False)

    def wait_for_threads(self) -> None:
        """All ranks of the machine call this. It returns once their threads have added all that was launched."""
        assert self.thread is not None and self.barrier is not None
        self.thread.submit(self.barrier.wait, Phase.BACKWARD).result()

    def close(self) -> None:
        if self.thread is not None:
            self.thread.shutdown(cancel_futures=True)


class _Tile(NamedTuple):
    """A part of this rank's slice of the sum, small enough to stay in cache. `total` is to be the sum of `terms`.

    If `position` is set, this rank's own term is not copied to its slot. It is read straight from the tensor at that
    position of the layout, between `start` and `stop`.
    """

    total: torch.Tensor
    terms: list[torch.Tensor]
    position: int | None
    start: int
    stop: int


class SharedSum(Sum):
    """Its shared memory holds the sum, and then one slot for each rank of the machine."""

    def __init__(self, transport: SharedMemoryTransport, layout: FlatLayout, tail_size: int) -> None:
        agreement = transport.agreement
        machine = agreement.machine
        self._transport = transport
        self._layout = layout
        self._me = machine.index(agreement.rank)
        count = layout.count + tail_size
        slot_bytes = aligned(count * layout.dtype.itemsize)
        memory = share_memory(agreement.exchange, agreement.rank, machine, (len(machine) + 1) * slot_bytes)
        self._total, *slots = (
            tensor_at(memory, index * slot_bytes, count, layout.dtype) for index in range(len(machine) + 1)
        )
        self._totals = layout.views(self._total)
        self._tails = [slot[layout.count :] for slot in slots]
        self.tail = self._tails[self._me]
        self._tiles: list[_Tile] = []
        # By position, for the tensors that this rank adds in place: where their runs outside its slice are copied to.
        self._for_others: dict[int, list[tuple[torch.Tensor, int, int]]] = {}
        self._views = layout.views(slots[self._me])
        low, high = share_of(layout.count, len(machine), self._me, multiple=16)
        # `_own_term` is where this rank's term comes in the `terms` of a tile.
        if transport.fill_overwrites_sums:
            self._own_term = 1
            self._plan([self._total, slots[self._me]], self._total, low, high)
        else:
            self._own_term = self._me
            self._plan(slots, slots[self._me], low, high)
        self._in_place: dict[int, torch.Tensor] = {}  # those tensors themselves, during a round
        self._scale = 1.0
        self._future: Future[bool] | None = None

    def _plan(self, slots: list[torch.Tensor], outbox: torch.Tensor, low: int, high: int) -> None:
        """Cut this rank's slice of `slots`, from `low` to `high`, into tiles. Its other terms will go to `outbox`.

        A tensor that is large, or lies only partly in the slice, is added in place. A small one is cheaper to copy.
        """
        step = _TILE_BYTES // self._layout.dtype.itemsize
        outgoing = self._layout.views(outbox)

        def add_tiles(start: int, stop: int, position: int | None = None, offset: int = 0) -> None:
            for first in range(start, stop, step):
                last = min(first + step, stop)
                terms = [slot[first:last] for slot in slots]
                self._tiles.append(_Tile(self._total[first:last], terms, position, first - offset, last - offset))

        planned = low
        for index, (offset, count) in enumerate(zip(self._layout.offsets, self._layout.counts, strict=True)):
            start, stop = max(low, offset), min(high, offset + count)
            if start >= stop:
                self._views[index] = outgoing[index]
            elif stop - start >= LARGE_ELEMENTS or stop - start < count:
                add_tiles(planned, start)
                add_tiles(start, stop, index, offset)
                planned = stop
                self._for_others[index] = [
                    (outbox[first:last], first - offset, last - offset)
                    for first, last in ((offset, start), (stop, offset + count))
                    if first < last
                ]
        add_tiles(planned, high)

    def fill(self, tensors: Tensors, scale: Scalar) -> Sequence[torch.Tensor]:
        if self._future is not None and self._transport.fill_overwrites_sums:
            # The last round was abandoned after its launch, so the other rank's thread may have yet to write the sum.
            self._transport.wait_for_threads()
        places, sources = [], []
        for index, (view, tensor) in enumerate(zip(self._views, tensors, strict=True)):
            if index in self._for_others:
                dense = self._in_place[index] = self._layout.conform(index, tensor)
                for place, start, stop in self._for_others[index]:
                    places.append(place)
                    sources.append(span(dense, start, stop))
            elif tensor is None:
                view.zero_()
            else:
                places.append(view)
                sources.append(tensor)
        copy_all(places, sources)
        self._scale = float(scale)
        return []

    def launch(self) -> None:
        if self._transport.thread is not None:
            self._future = self._transport.thread.submit(self._sum_in_background)

    def wait(self) -> None:
        if self._future is not None:
            started = time.perf_counter()
            self._future.result()
            self._transport.agreement.waited_s += time.perf_counter() - started

    def complete(self, wanted: list[int], check: bool) -> bool:
        self.wait()
        future = self._future
        self._future = None
        # This rank's slice goes back into its tensors while it is in cache, and `deliver` fetches only the rest.
        returned = set() if future else self._in_place.keys() & wanted
        finite = future.result() if future else not wanted or self._add_slice(check, returned)
        self._in_place = {index: self._in_place[index] for index in returned if finite}
        return finite or not (wanted and check)

    def deliver(self, positions: list[int], targets: list[torch.Tensor]) -> None:
        places, sources = [], []
        for position, target in zip(positions, targets, strict=True):
            if self._in_place.pop(position, None) is target:
                for _, start, stop in self._for_others[position]:
                    places.append(span(target, start, stop))
                    sources.append(span(self._totals[position], start, stop))
            else:
                places.append(target)
                sources.append(self._totals[position])
        copy_all(places, sources)

    def _add_slice(self, check: bool, returned: Collection[int] = ()) -> bool:
        """Add up this rank's slice, and copy it back into the tensors at the `returned` positions.

        With `check`, the result says whether the slice is finite.
        """
        finite = True
        scale = self._scale
        for total, terms, position, start, stop in self._tiles:
            if position is not None:
                terms = terms.copy()
                terms[self._own_term] = span(self._in_place[position], start, stop)
            torch.mul(terms[0], scale, out=total)
            for term in terms[1:]:
                total.add_(term, alpha=scale)
            finite = finite and (not check or all_finite(total))
            if finite and position in returned:
                terms[self._own_term].copy_(total)
        return finite

    @torch.no_grad()
    def _sum_in_background(self) -> bool:
        transport = self._transport
        assert transport.barrier is not None
        transport.barrier.wait(Phase.BACKWARD)
        finite = self._add_slice(check=not transport.across_machines)
        if not transport.across_machines:
            return finite
        terms, tail = self._total.split([self._layout.count, len(self.tail)])
        if self._me == 0:
            torch.sum(torch.stack(self._tails), 0, out=tail)
        transport.barrier.wait(Phase.BACKWARD)
        if self._me == 0:
            assert transport.leaders_group is not None
            with transport.agreement.world.waiting("machines", Phase.BACKWARD):
                dist.all_reduce(self._total, group=transport.leaders_group)
        transport.barrier.wait(Phase.BACKWARD)
        self.tail.copy_(tail)
        return all_finite(terms)
