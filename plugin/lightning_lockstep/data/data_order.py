"""Putting what the ranks have made of a balanced batch back into the data's order."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from lightning_lockstep.data import structures
from lightning_lockstep.data.columns import ARRAYS, concatenate, pick_rows
from lightning_lockstep.data.division import Division


class OrderError(Exception):
    """The outputs do not say which sample each of their rows belongs to."""


def rows_in_data_order(division: Division, rows: Sequence[int]) -> np.ndarray | None:
    """Where each row is found once the ranks' `rows` are joined end to end, or None if that cannot be told."""
    widths = _rows_of_each_sample(division, rows)
    return None if widths is None else _expand(division, widths, np.arange(len(widths)))


def outputs_in_data_order(division: Division, outputs: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
    """Regroup one output for each rank that has samples, so that their rows follow each other in the data's order.

    The new outputs have so many samples as `sizes` says. If they hold values of a rank's whole batch, such as its loss,
    each keeps those and its number of samples. Rows that the ranks have padded to different widths cannot be joined,
    so there each run of samples from one rank becomes an output.
    """
    # Only ranks with samples have an output.
    division = Division(np.unique(division.owners, return_inverse=True)[1], division.lengths)
    counts = division.counts(0)
    if len(outputs) != len(counts):
        raise OrderError("some rank has none")
    leaves: list[_Rows | _Whole] = []
    plan = _read(division, counts, list(outputs), leaves)
    has_own_values = any(isinstance(leaf, _Whole) and not leaf.is_shared for leaf in leaves)
    is_joinable = all(leaf.is_joinable for leaf in leaves if isinstance(leaf, _Rows))
    if not any(isinstance(leaf, _Rows) for leaf in leaves):
        return list(outputs)
    if is_joinable:
        edges = np.cumsum([size for size in (counts if has_own_values else sizes) if size])[:-1]
    elif has_own_values:
        raise OrderError("they are padded to different widths, and also hold values of a rank's whole batch")
    else:
        edges = np.flatnonzero(np.diff(division.owners)) + 1
    groups = np.split(np.arange(len(division.owners)), edges)
    return [_build(plan, division, samples, number) for number, samples in enumerate(groups)]


class _Rows(NamedTuple):
    """The ranks' values of a part that has rows. `widths` is each sample's number of rows, in the data's order."""

    values: list[Any]
    widths: np.ndarray

    @property
    def is_joinable(self) -> bool:
        return len({getattr(value, "shape", ())[1:] for value in self.values}) == 1


class _Whole(NamedTuple):
    """The ranks' values of a part that has no rows."""

    values: list[Any]

    @property
    def is_shared(self) -> bool:
        first = self.values[0]
        return isinstance(first, str | int | float | None) and all(value == first for value in self.values)


class _Nest(NamedTuple):
    like: Any
    parts: dict[Any, Any]


def _read(division: Division, counts: list[int], values: list[Any], leaves: list[_Rows | _Whole]) -> Any:
    """Walk the ranks' outputs together. Whether a part has rows shows in how its length goes with their counts."""
    first = values[0]
    if isinstance(first, ARRAYS) and any(value.ndim for value in values):
        most_dims = max(value.ndim for value in values)
        values = [value[None] if value.ndim < most_dims else value for value in values]  # one sample, squeezed
        widths = _rows_of_each_sample(division, list(map(len, values)))
        if widths is None and len({value.shape for value in values}) > 1:
            raise OrderError(f"the shapes {[tuple(value.shape) for value in values]} do not go with {counts} samples")
        leaves.append(_Whole(values) if widths is None else _Rows(values, widths))
        return leaves[-1]

    by_rank = [structures.parts(value) for value in values]
    if by_rank[0] is None:
        leaves.append(_Whole(values))
        return leaves[-1]
    if type(first) in (list, tuple) and list(map(len, values)) == counts and not _are_fields(values, counts):
        leaves.append(_Rows(values, np.ones(len(division.owners), np.int64)))
        return leaves[-1]
    if any(parts is None or parts.keys() != by_rank[0].keys() for parts in by_rank):
        raise OrderError(f"the ranks' outputs have different parts, which do not go with their {counts} samples")
    columns = {key: [(parts or {})[key] for parts in by_rank] for key in by_rank[0]}
    return _Nest(first, {key: _read(division, counts, column, leaves) for key, column in columns.items()})


def _are_fields(values: list[Any], counts: list[int]) -> bool:
    """Tells `(ids, scores)` from an item for each sample, when every rank happens to have as many samples."""
    if len(set(counts)) > 1:
        return False
    items = list(chain.from_iterable(values))
    lengths = [(len(item),) if isinstance(item, list | tuple) else getattr(item, "shape", ())[:1] for item in items]
    is_column = [length == (counts[0],) for length in lengths]
    return all(is_column) or len({type(item) for item in items}) > 1 or (type(values[0]) is tuple and any(is_column))


def _build(plan: Any, division: Division, samples: np.ndarray, number: int) -> Any:
    if isinstance(plan, _Nest):
        parts = {key: _build(part, division, samples, number) for key, part in plan.parts.items()}
        return structures.rebuild(plan.like, parts)
    if isinstance(plan, _Whole):
        return plan.values[0 if plan.is_shared else number]
    rows = _expand(division, plan.widths, samples)
    if plan.is_joinable:
        whole = concatenate(plan.values)
    else:
        owner = division.owners[samples[0]]
        whole = plan.values[owner]
        rows = rows - sum(map(len, plan.values[:owner]))
    return pick_rows(whole, rows)


def _rows_of_each_sample(division: Division, rows: Sequence[int]) -> np.ndarray | None:
    """A sample has one row, or as many as its length, as a graph's nodes, or the same number as every other."""
    counts = np.bincount(division.owners, minlength=len(rows))
    factor = sum(rows) // max(1, len(division.owners))
    is_multiple = factor > 0 and np.array_equal(counts * factor, rows)
    lengths = division.lengths.astype(np.int64)
    if np.array_equal(np.bincount(division.owners, lengths, len(rows)), rows) and not (is_multiple and factor == 1):
        return lengths
    return np.full(len(division.owners), factor) if is_multiple else None


def _expand(division: Division, widths: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """The rows of these samples, among those of all ranks joined end to end."""
    by_rank = np.argsort(division.owners, kind="stable")
    starts = np.empty_like(widths)
    starts[by_rank] = widths[by_rank].cumsum() - widths[by_rank]
    sizes = widths[samples]
    return np.repeat(starts[samples] - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())
