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
_TORCHS = (SequentialSampler, RandomSampler, DistributedSampler, SubsetRandomSampler, WeightedRandomSampler)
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
        self, batches: Any, rule: Rule, draws_for: Callable[[Any], Draws], notes: OrderNotes | None = None
    ) -> None:
        self.is_exhausted = False
        self._rule = rule
        self._regular = batches if type(batches) is BatchSampler else None
        self._notes = notes
        sampler, self._reading = draws_for(batches if self._regular is None else self._regular.sampler)
        with self._reading():
            # The units are single indices where the batches can be made later, and otherwise batches.
            self._units: Iterator[Any] = iter(sampler)
            is_torchs = type(sampler) in _TORCHS
            self.is_lazy = not (is_torchs or isinstance(self._units, _LIST_ITERATORS))
            if self._regular is None:  # A batch sampler may fill one list again.
                self._units = (batch.copy() if isinstance(batch, list) else batch for batch in self._units)
            if notes is not None:
                self._units = notes.begin(self._units, is_torchs, self.is_lazy)

    def read(self, steps: int) -> list[list[Any]]:
        """The groups of so many steps, or of those that are left."""
        regular = self._regular
        wanted = steps * self._rule.batches_per_step * (1 if regular is None else regular.batch_size)
        with self._reading():
            units = list(islice(self._units, wanted))
        self.is_exhausted = len(units) < wanted
        if self._notes is not None:
            self._notes.add(units)
        batches = units if regular is None else BatchSampler(units, regular.batch_size, regular.drop_last)
        return list(self._rule.groups(batches))
