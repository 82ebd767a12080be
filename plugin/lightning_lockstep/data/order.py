"""Reading a sampler's order for one pass, on one rank and with no communication of our own."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_lockstep.data.order_notes import OrderNotes
from lightning_lockstep.data.partition import Rule

# Their order follows from their random state, and from nothing that happens while they are read.
_TORCH_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler, SubsetRandomSampler, WeightedRandomSampler)
_LIST_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))


class Draws(NamedTuple):
    """The sampler to read for one pass, and the context that gives it random numbers which all ranks share."""

    sampler: Any
    reading: Callable[[], AbstractContextManager[None]] = nullcontext


def seeded(sampler: RandomSampler, seed: int) -> RandomSampler:
    """A copy that shuffles as the sampler would if it had drawn this seed, and leaves the global generators alone."""
    sampler = copy.copy(sampler)
    sampler.generator = torch.Generator().manual_seed(seed)
    return sampler


class Order:
    """Hands out a sampler's groups, and reads no further than it is asked to.

    The sampler `is_lazy` if it works out its indices as it goes, so that they may depend on when it is read.
    """

    def __init__(
        self,
        batches: Any,
        rule: Rule,
        draws_for: Callable[[Any], Draws],
        notes: OrderNotes | None = None,
        *,
        is_batched: bool = True,
        samples_done: int | None = None,
    ) -> None:
        """With `samples_done`, the pass goes on after so many samples that were taken in other batches."""
        self.is_exhausted = False
        self._rule = rule
        self._regular = batches if type(batches) is BatchSampler else None
        self._notes = notes
        sampler, self._reading = draws_for(batches if self._regular is None else self._regular.sampler)
        with self._reading():
            # The units are single indices where the batches can be made later, and otherwise batches.
            self._units: Iterator[Any] = iter(sampler)
            is_torch_sampler = type(sampler) in _TORCH_SAMPLERS
            self.is_lazy = not (is_torch_sampler or isinstance(self._units, _LIST_ITERATORS))
            if self._regular is None:  # A batch sampler may fill one list again.
                self._units = (batch.copy() if isinstance(batch, list) else batch for batch in self._units)
            if notes is None:
                return
            notes.describe(is_torch_sampler, gives_indices=self._regular is not None, is_batched=is_batched)
            if samples_done is None:
                self._units = notes.begin(self._units, self.is_lazy)
            else:
                self._units = notes.begin_after(self._units, samples_done)

    def skip(self, steps: int) -> None:
        """As `read`, without the work of making groups."""
        self._take(steps)

    def steps_left(self, samples_left: int | None) -> int:
        """Call this only for a sampler that ends. Unless it gives single indices of a known number, it is read out."""
        regular = self._regular
        count = samples_left
        if regular is None or count is None:
            with self._reading():
                units = list(self._units)
            self._units = iter(units)
            count = len(units)
        if regular is not None:
            count = len(BatchSampler(range(count), regular.batch_size, regular.drop_last))
        return self._rule.steps(count)

    def read(self, steps: int) -> list[list[Any]]:
        """The groups of so many steps, or of those that are left."""
        regular = self._regular
        units = self._take(steps)
        batches = units if regular is None else BatchSampler(units, regular.batch_size, regular.drop_last)
        return list(self._rule.groups(batches))

    def _take(self, steps: int) -> list[Any]:
        wanted = steps * self._rule.batches_per_step * (1 if self._regular is None else self._regular.batch_size)
        with self._reading():
            units = list(islice(self._units, wanted))
        self.is_exhausted = len(units) < wanted
        if self._notes is not None:
            self._notes.add(units)
        return units
