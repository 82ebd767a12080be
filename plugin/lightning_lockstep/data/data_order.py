"""Putting what the ranks have made of balanced batches back into the data's order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_lockstep.data import structures
from lightning_lockstep.data.columns import ARRAYS, concatenate, pick_rows
from lightning_lockstep.data.division import Division
from lightning_lockstep.data.row_readings import OrderError, Per, Reading, choose, fitting_readings, rows_in_data_order

_ROOT = "the output"
_RETURN_INDICES = "To sort the outputs yourself, put each sample's index in them"
# For each path in the outputs, the readings that fit all batches.
_Evidence = dict[str, set[Reading]]


class BatchOutputs(NamedTuple):
    """One global batch. Each rank that has samples gives one of the `outputs`, and their number in `counts`.

    `division` is None unless the batch was balanced.
    """

    outputs: list[Any]
    counts: list[int]
    division: Division | None


def outputs_in_data_order(batches: Sequence[BatchOutputs], mention: Callable[[OrderError], None]) -> list[list[Any]]:
    """For each batch, its outputs regrouped so that their rows follow each other in the data's order.

    All batches together decide which parts of the outputs have rows. A batch that cannot be regrouped keeps its outputs
    as they are, and `mention` is told why.
    """
    regrouped = [batch.outputs for batch in batches]
    if all(batch.division is None for batch in batches):
        return regrouped
    evidence: _Evidence = {}
    for batch in batches:
        _narrow_readings(evidence, batch.outputs, _ROOT, batch.counts, batch.division if _is_complete(batch) else None)
    for number, batch in enumerate(batches):
        try:
            regrouped[number] = _regroup(batch, evidence)
        except OrderError as error:
            mention(error)
    return regrouped


def _is_complete(batch: BatchOutputs) -> bool:
    """Whether the batch was balanced, and each rank has an output of all the samples that it was given."""
    return batch.division is not None and batch.counts == [count for count in batch.division.counts(0) if count]


def _narrow_readings(
    evidence: _Evidence, values: list[Any], path: str, counts: list[int], division: Division | None
) -> None:
    """Walk the ranks' outputs of one batch together, and strike out the readings that their lengths refute."""
    if (rows := _lengths(values)) is not None:
        fitting = fitting_readings(rows, counts, division)
        evidence[path] = evidence.get(path, fitting) & fitting
        if all(reading.per is not Per.BATCH for reading in evidence[path]):
            return  # Its items are rows, so there are no fields to look into.
    for key, column in (_fields(values) or {}).items():
        _narrow_readings(evidence, column, f"{path}[{key!r}]", counts, division)


def _lengths(values: list[Any]) -> list[int] | None:
    """None unless all are arrays, lists or plain tuples."""
    if all(isinstance(value, ARRAYS) for value in values):
        return list(map(len, _unsqueezed(values))) if any(value.ndim for value in values) else None
    return list(map(len, values)) if all(type(value) in (list, tuple) for value in values) else None


def _unsqueezed(arrays: list[Any]) -> list[Any]:
    """`squeeze` takes the first dimension from a rank that has one sample, and this puts it back."""
    most_dims = max(array.ndim for array in arrays)
    return [array[None] if array.ndim < most_dims else array for array in arrays]


def _fields(values: list[Any]) -> dict[Any, list[Any]] | None:
    """The ranks' values of each field, or None unless all have the same fields."""
    by_rank = [parts for value in values if (parts := structures.parts(value)) is not None]
    if len(by_rank) < len(values) or any(parts.keys() != by_rank[0].keys() for parts in by_rank):
        return None
    return {key: [parts[key] for parts in by_rank] for key in by_rank[0]}


def _regroup(batch: BatchOutputs, evidence: _Evidence) -> list[Any]:
    """One batch's outputs, with their rows in the data's order.

    The new outputs have as many samples as the ranks would have had without balancing, where that is known.

    If they hold values of a rank's whole batch, such as its loss, each keeps those and its number of samples. Rows that
    the ranks have padded to different widths cannot be joined, so there each run of samples from one rank becomes an
    output.
    """
    if batch.division is None:
        return batch.outputs
    leaves: list[_Rows | _BatchValue] = []
    layout = _layout_of(evidence, batch.outputs, _ROOT, batch.counts, leaves)
    if not any(isinstance(leaf, _Rows) for leaf in leaves):
        return batch.outputs
    if not _is_complete(batch):
        raise OrderError(f"the collate function dropped samples, and it is not known which. {_RETURN_INDICES}")
    # Only ranks with samples have an output.
    division = batch.division._replace(owners=np.unique(batch.division.owners, return_inverse=True)[1])
    has_own_values = any(isinstance(leaf, _BatchValue) and not leaf.is_shared for leaf in leaves)
    if all(leaf.is_joinable for leaf in leaves if isinstance(leaf, _Rows)):
        sizes = batch.counts if has_own_values else division.plain_counts or batch.counts
        edges = np.cumsum([size for size in sizes if size])[:-1]
    elif has_own_values:
        raise OrderError("they are padded to different widths, and also hold values of a rank's whole batch")
    else:
        edges = np.flatnonzero(np.diff(division.owners)) + 1
    groups = np.split(np.arange(len(division.owners)), edges)
    return [_build(layout, division, samples, number) for number, samples in enumerate(groups)]


class _Rows(NamedTuple):
    """The ranks' values of a part that has rows."""

    values: list[Any]
    reading: Reading

    @property
    def is_joinable(self) -> bool:
        return len({getattr(value, "shape", ())[1:] for value in self.values}) == 1


class _BatchValue(NamedTuple):
    """The ranks' values of a part that has no rows."""

    values: list[Any]

    @property
    def is_shared(self) -> bool:
        first = self.values[0]
        return all(isinstance(value, str | int | float | None) and value == first for value in self.values)


class _Nest(NamedTuple):
    """A container in the outputs: one rank's, to make new ones `like`, and the layout of each of its parts."""

    like: Any
    parts: dict[Any, Any]


def _layout_of(
    evidence: _Evidence, values: list[Any], path: str, counts: list[int], leaves: list[_Rows | _BatchValue]
) -> Any:
    """The ranks' outputs of one batch as a tree of _Nest, _Rows and _BatchValue. Its leaves are added to `leaves`."""
    if (rows := _lengths(values)) is not None:
        is_array = isinstance(values[0], ARRAYS)
        reading = choose(evidence[path], path, is_column=is_array)
        if reading is not None and reading.per is not Per.BATCH:
            leaves.append(_Rows(_unsqueezed(values) if is_array else values, reading))
            return leaves[-1]
        if reading is None or (is_array and len({value.shape for value in values}) > 1):
            sizes = [tuple(value.shape) for value in values] if is_array else rows
            raise OrderError(
                f"the sizes of {path}, such as {sizes} for {counts} samples, do not go with the samples in "
                "every batch. That happens if the collate function or the step leaves some out, or if their numbers of "
                f"rows vary. {_RETURN_INDICES}"
            )
    if (fields := _fields(values)) is not None:
        parts = {
            key: _layout_of(evidence, column, f"{path}[{key!r}]", counts, leaves) for key, column in fields.items()
        }
        return _Nest(values[0], parts)
    if rows is None and any(structures.parts(value) is not None or getattr(value, "ndim", 0) for value in values):
        raise OrderError(f"{path} has other parts on one rank than on another")
    leaves.append(_BatchValue(values))
    return leaves[-1]


def _build(layout: Any, division: Division, samples: np.ndarray, number: int) -> Any:
    """The batch's new output of this `number`, which has the rows of these `samples`."""
    if isinstance(layout, _Nest):
        parts = {key: _build(part, division, samples, number) for key, part in layout.parts.items()}
        return structures.rebuild(layout.like, parts)
    if isinstance(layout, _BatchValue):
        return layout.values[0 if layout.is_shared else number]
    rows = rows_in_data_order(division, layout.reading, samples)
    if layout.is_joinable:
        whole = concatenate(layout.values)
    else:
        owner = division.owners[samples[0]]
        whole = layout.values[owner]
        rows = rows - sum(map(len, layout.values[:owner]))
    return pick_rows(whole, rows)
