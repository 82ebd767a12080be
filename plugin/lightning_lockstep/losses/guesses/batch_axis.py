"""Guessing which axis of a tensor holds the samples, where only its size can tell."""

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
        real_fractions: Maps each loader's batch size to the fraction of that batch that is not padding. So `length in
            real_fractions` asks whether a length is a batch size.
        real_fraction: The fraction of all the step's samples that is not padding.
        lengths: The lengths of the batch's other axes that belong to samples, such as a graph's number of nodes.
        gathered_lengths: The numbers of rows that the step has gathered from all ranks.
        counts: The integers that came with the batch, and the lengths of selections from it.
        has_loose_data: Some of the batch is not in tagged tensors, so a tensor without a tag may be made of it.
    """

    def __init__(self) -> None:
        self.real_fractions: dict[int, float] = {}
        self.real_fraction = 1.0
        self.lengths: set[int] = set()
        self.gathered_lengths: set[int] = set()
        self.counts: set[float] = set()
        self.has_loose_data = False
        self._own_rows = 0
        self._all_rows = 0

    def add(self, plan: BatchPlan) -> None:
        for each in plan.parts or (plan,):
            size = max(each.rows, each.count, 1) if each.is_padded or not each.count else each.count
            # Nothing of a stand-in counts anyway, so none of its rows is treated as padding.
            own = each.count if plan.count else size
            self.real_fractions[size] = own / size
            self._own_rows += own
            self._all_rows += size
        self.real_fraction = self._own_rows / self._all_rows

    @property
    def has_one_sample(self) -> bool:
        return self.real_fractions.keys() == {1}

    @property
    def unknown_fraction(self) -> float | None:
        """The `Rows.real_fraction` of an axis along which any padding could be anywhere."""
        return 1.0 if self.real_fraction == 1 else None

    def adopt(self, first_input: Tensor) -> None:
        """In a loop that has no loader of ours, the batch is what the model is first called on."""
        self.real_fractions[max(len(first_input), 1)] = 1.0
        self.has_loose_data = True

    def tags_in(self, batch: Any) -> list[tuple[Tensor, Rows | Piece]]:
        """The batch's tensors with their tags.

        Those in a list that has an entry for each sample are each a `Piece`. Any other has `Rows`.
        """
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
            elif isinstance(value, list | tuple) and len(value) in self.real_fractions and self._are_samples(value):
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

        others = [column for column in columns if self.real_fractions.keys().isdisjoint(column.shape[:2])]
        if len(others) == 1 and len(columns) > 1 and others[0].dim() == 1 and others[0].is_floating_point():
            # A vector whose length nothing else has is taken for a constant, such as class weights.
            columns = [column for column in columns if column is not others[0]]
            others = []
        self.lengths.update(column.shape[0] for column in others)
        # A batch of graphs has a vector of integers that says for each node which sample it belongs to.
        has_graphs = any(each.dim() == 1 and each.dtype == torch.int64 for each in others)
        return found + [(column, self._rows_in_batch(column, has_graphs)) for column in columns]

    def rows_by_size(self, tensor: Tensor, comes_from_model: bool = False) -> Rows | None:
        """Guess the rows of a tensor whose making was not recorded. None if it seems to have none.

        If it `comes_from_model`, the batch may also be its second axis, or be flattened together with time.
        """
        shape = tensor.shape
        for axis, length in enumerate(shape[: 2 if comes_from_model else 1]):
            if length in self.real_fractions:
                return Rows((axis,), 1, Order.ANY, self.real_fractions[length])
        if not shape:
            return None
        is_flattened = comes_from_model and any(shape[0] % size == 0 for size in self.real_fractions)
        return (
            Rows(order=Order.ANY, real_fraction=self.unknown_fraction)
            if shape[0] in self.lengths or is_flattened
            else None
        )

    def may_be_gathered(self, tensor: Tensor) -> bool:
        """Whether a tensor is as long as all ranks' rows, where this rank's own are fewer."""
        return any(length in self.gathered_lengths and length not in self.real_fractions for length in tensor.shape[:1])

    def _rows_in_batch(self, column: Tensor, has_graphs: bool) -> Rows:
        shape = column.shape
        are_edges = len(shape) == shape[0] == 2 and column.dtype == torch.int64  # a graph's `edge_index`
        if are_edges and has_graphs:
            self.lengths.add(shape[1])
            return Rows((1,), real_fraction=self.unknown_fraction)
        if shape[0] in self.real_fractions:
            return Rows((0,), 1, Order.OWN, self.real_fractions[shape[0]])
        if shape[0] in self.lengths and (has_graphs or self.real_fractions.keys().isdisjoint(shape[1:2])):
            return Rows(real_fraction=self.unknown_fraction)
        return Rows((1,), 1, Order.OWN, self.real_fractions[shape[1]])

    def _are_samples(self, items: Sequence[Any]) -> bool:
        """Whether the items are samples, and not the columns of a batch that has as many samples as columns."""
        first = items[0]
        is_column = isinstance(first, list | tuple) and len(first) == len(items)
        if is_column or not isinstance(first, Tensor | Mapping | list | tuple):
            return False
        kinds = {(type(item), getattr(item, "dtype", None), getattr(item, "ndim", None)) for item in items}
        tensors = (leaf for leaf in leaves_in(items) if isinstance(leaf, Tensor))
        return len(kinds) == 1 and any(self.real_fractions.keys().isdisjoint(each.shape[:2]) for each in tensors)
