"""Iterating over a sharded loader outside Lightning's loop, as a hook does, perhaps on one rank alone or in a thread.

Such a *walk* makes no collective. Each rank draws the order for itself, from random numbers that the ranks share.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple

from lightning_lockstep.data.order import Draws, Order
from lightning_lockstep.data.partition import Rule
from lightning_lockstep.job.notices import Notices


class Walks(NamedTuple):
    """`draws_for` begins a pass over a sampler. With `pads`, all ranks' batches in a step have one size."""

    draws_for: Callable[[Any], Draws] = Draws
    pads: bool = False
    notices: Notices | None = None

    def walk(self, batches: Any, rule: Rule, generators_differ: bool, stands_in: bool) -> Iterator[Any]:
        """This rank's batches of indices. If it `stands_in`, it has one in every step, as under ddp."""

        def draws_for(sampler: Any) -> Draws:
            if generators_differ and rule.kind != "own" and type(sampler).__module__.startswith("torch."):
                sampler = copy.copy(sampler)
                sampler.generator = None
            return self.draws_for(sampler)

        order = Order(batches, rule, draws_for)
        while not order.is_exhausted:
            for group in order.read(1):
                parts = rule.parts(group, rule.size)
                yield from self._filled(parts, rule) if stands_in and rule.kind != "own" else parts[rule.rank]

    def _filled(self, parts: list[list[Any]], rule: Rule) -> list[Any]:
        if not all(parts) and not self.pads and self.notices is not None:
            self.notices.once(
                "walk",
                "A loader's last batch has too few samples for all ranks. Outside the training loop, a rank without "
                "any gets rank 0's again, so that each has len(loader) batches. What you add up counts those twice.",
            )
        (batch,) = parts[rule.rank] or parts[0]
        if self.pads and isinstance(batch, list):
            return [list(islice(cycle(batch), max(len(part[0]) for part in parts if part)))]
        return [batch]
