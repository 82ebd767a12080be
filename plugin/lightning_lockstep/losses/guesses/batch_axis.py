"""Which axis of a tensor goes by samples, where only its size can tell."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.losses.calls import leaves_in
from lightning_lockstep.losses.tags import Order, Piece, Rows


class BatchSizes:
    """The sizes of one step's batch on this rank.

    Attributes:
        own_parts: For each loader's batch size, the part of that batch that is not padding.
        kept: The same for the whole step.
        lengths: Those of the batch's other axes that go by samples, such as a graph's nodes.
        counts: The whole numbers that came with the batch, and the lengths of selections from it.
        has_loose_data: Some of the batch is not in tagged tensors, so a tensor without a tag may be made of it.
    """

    def __init__(self) -> None:
        self.own_parts: dict[int, float] = {}
        self.kept = 1.0
        self.lengths: set[int] = set()
        self.counts: set[float] = set()
        self.has_loose_data = False
        self._own_rows = 0
        self._all_rows = 0

    def add(self, plan: BatchPlan) -> None:
        for each in plan.parts or (plan,):
            size = max(each.rows, each.count, 1) if each.is_padded or not each.count else each.count
            own = each.count if plan.count else size  # Nothing of a stand-in's counts, so none need be left out.
            self.own_parts[size] = own / size
            self._own_rows += own
            self._all_rows += size
        self.kept = self._own_rows / self._all_rows

    @property
    def has_one_sample(self) -> bool:
        return self.own_parts.keys() == {1}

    @property
    def unknown_part(self) -> float | None:
        """`Rows.own` for an axis along which padding could be anywhere."""
        return 1.0 if self.kept == 1 else None

    def adopt(self, first_input: Tensor) -> None:
        """In a loop that has no loader of ours, the batch is what the model is first called on."""
        self.own_parts[max(len(first_input), 1)] = 1.0
        self.has_loose_data = True

    def tags_in(self, batch: Any) -> list[tuple[Tensor, Rows | Piece]]:
        """A list with an entry for each sample holds pieces. Any other tensor has rows."""
        found: list[tuple[Tensor, Rows | Piece]] = []
        columns: list[Tensor] = []
        pending = [batch]
        while pending:
            value = pending.pop()
            if isinstance(value, Tensor) and not value.is_nested:
                if value.dim():
                    columns.append(value)
                elif value.is_cpu:
                    self.counts.add(value.item())
            elif isinstance(value, list | tuple) and len(value) in self.own_parts and self._are_samples(value):
                for key, sample in enumerate(value):
                    found += [(leaf, Piece(frozenset([key]))) for leaf in leaves_in(sample) if isinstance(leaf, Tensor)]
            elif isinstance(value, list | tuple | Mapping):
                pending += value.values() if isinstance(value, Mapping) else value
            elif type(value) is int:
                self.counts.add(value)
            elif (leaves := leaves_in(value)) and leaves[0] is not value:
                pending += [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            elif value is not None and not isinstance(value, float | bool | np.number):
                self.has_loose_data = True

        others = [column for column in columns if self.own_parts.keys().isdisjoint(column.shape[:2])]
        if len(others) == 1 < len(columns) and others[0].dim() == 1 and others[0].is_floating_point():
            # A vector whose length nothing else has is taken for a constant, such as class weights.
            columns = [column for column in columns if column is not others[0]]
            others = []
        self.lengths.update(column.shape[0] for column in others)
        # A batch of graphs says for each node which sample it belongs to.
        has_graphs = bool(others) and any(each.dim() == 1 and each.dtype == torch.int64 for each in others)
        return found + [(column, self._rows_in_batch(column, has_graphs)) for column in columns]

    def rows_by_size(self, tensor: Tensor, comes_from_model: bool = False) -> Rows | None:
        """For a tensor that was made out of sight. A model may have put time first, or flattened it into the rows."""
        shape = tensor.shape
        for axis, length in enumerate(shape[: 1 + comes_from_model]):
            if length in self.own_parts:
                return Rows((axis,), 1, Order.ANY, self.own_parts[length])
        if not shape:
            return None
        is_flattened = comes_from_model and any(shape[0] % size == 0 for size in self.own_parts)
        return Rows(order=Order.ANY, own=self.unknown_part) if shape[0] in self.lengths or is_flattened else None

    def _rows_in_batch(self, column: Tensor, has_graphs: bool) -> Rows:
        shape = column.shape
        are_edges = len(shape) == shape[0] == 2 and column.dtype == torch.int64
        if are_edges and has_graphs:
            self.lengths.add(shape[1])
            return Rows((1,), own=self.unknown_part)
        if shape[0] in self.own_parts:
            return Rows((0,), 1, Order.OWN, self.own_parts[shape[0]])
        if shape[0] in self.lengths and (has_graphs or self.own_parts.keys().isdisjoint(shape[1:2])):
            return Rows(own=self.unknown_part)
        return Rows((1,), 1, Order.OWN, self.own_parts[shape[1]])

    def _are_samples(self, items: Sequence[Any]) -> bool:
        """Whether the items are samples, and not the columns of a batch that has as many samples as columns."""
        first = items[0]
        is_column = isinstance(first, list | tuple) and len(first) == len(items)
        if is_column or not isinstance(first, Tensor | Mapping | list | tuple):
            return False
        kinds = {(type(item), getattr(item, "dtype", None), getattr(item, "ndim", None)) for item in items}
        tensors = (leaf for leaf in leaves_in(items) if isinstance(leaf, Tensor))
        return len(kinds) == 1 and any(self.own_parts.keys().isdisjoint(each.shape[:2]) for each in tensors)
