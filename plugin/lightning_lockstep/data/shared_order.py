"""How the ranks come to the same steps from their samplers.

Under the Trainer rank 0 sends its order, since a sampler may be unseeded. Ranks with samplers of their own send the
sizes of their batches instead. Either goes in blocks, or for a lazy sampler step by step in the record that ends a
batch.

A Fabric loop cannot send anything, since it may be one rank's alone. There each rank reads the order for itself.
"""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import Field, Fields, Parts, object_field, object_in
from lightning_lockstep.data.order import Order

if TYPE_CHECKING:
    from lightning_lockstep.data.sampler_reader import SamplerReader


class OrderedStep(NamedTuple):
    """By the rule "own", `group` is this rank's alone, and `sizes` are those of all ranks' batches."""

    number: int
    group: list[Any]
    sizes: list[int] | None


class SharedOrder:
    """All ranks make the same calls. `drawn` is the number of steps so far.

    Every rank reads its sampler, also where only rank 0's order counts. That may make collectives, and it keeps the
    common random stream equal.
    """

    def __init__(self, reader: "SamplerReader", order: Order, drawn: int) -> None:
        self.drawn = drawn
        self.is_exhausted = False
        self._reader = reader
        self._order = order
        self._is_own = reader.rule.kind == "own"
        self._under_way: list[list[Any]] = []  # what was read for the record that is being exchanged
        self._field_size = 0

    def read(self, steps: int) -> list[OrderedStep]:
        """So many further steps, or those that are left."""
        reader = self._reader
        groups = self._order.read(steps)
        own_is_exhausted = self._order.is_exhausted
        if not self._is_own:
            if reader.sends_order:
                groups, own_is_exhausted = reader.agreement.broadcast_object(Phase.LOAD, (groups, own_is_exhausted))
            return self._numbered(groups, None, own_is_exhausted)
        if not reader.sends_order and (table := reader.shard.own_sizes(self.drawn, steps)) is not None:
            return self._numbered(groups, table, len(table) < steps)
        everyone = reader.agreement.exchange(Phase.LOAD, self._sizes(groups))
        length = max(map(len, everyone))
        table = np.stack([np.pad(sizes, (0, length - len(sizes))) for sizes in everyone], axis=1).tolist()
        return self._numbered(groups, table, length < steps)

    def outgoing(self, name: Hashable) -> Fields:
        """Read one step, as `read` would, for a record to carry. Pass the record to `incoming`."""
        groups = self._under_way = self._order.read(1)
        if self._is_own:
            return {Field(name, 1, per_rank=True): self._sizes(groups)} if groups else {}
        if self._reader.rule.rank or not groups:
            return {}
        field, numbers = object_field(name, groups, self._field_size, self._reader.agreement.world.signing_key)
        self._field_size = len(numbers)
        return {field: numbers}

    def incoming(self, name: Hashable, parts: Parts) -> list[OrderedStep]:
        if name not in parts:
            return self._numbered([], None, True)
        if not self._is_own:
            signing_key = self._reader.agreement.world.signing_key
            groups = object_in(parts[name][0], signing_key) if self._reader.rule.rank else self._under_way
            return self._numbered(groups, None, False)
        by_rank = {part.rank: int(part.value[0]) for part in parts[name]}
        sizes = [by_rank.get(rank, 0) for rank in range(self._reader.rule.size)]
        return self._numbered(self._under_way, [sizes], False)

    def _sizes(self, groups: list[list[Any]]) -> np.ndarray:
        return np.array([self._reader.size_of(group[0]) for group in groups], np.int32)

    def _numbered(self, groups: list[list[Any]], table: list[list[int]] | None, is_last: bool) -> list[OrderedStep]:
        """The next steps. By the rule "own", `table` has each step's sizes by rank, and may go on after `groups`."""
        steps = []
        for place in range(len(groups if table is None else table)):
            group = groups[place] if place < len(groups) else []
            steps.append(OrderedStep(self.drawn + place, group, None if table is None else table[place]))
        self.drawn += len(steps)
        self.is_exhausted = is_last
        return steps
