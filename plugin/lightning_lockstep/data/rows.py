"""Counting and picking the samples in a batch that is already collated."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from lightning_lockstep.data import structures
from lightning_lockstep.data.columns import ARRAYS
from lightning_lockstep.data.structures import leaves
from lightning_lockstep.errors import LockstepError


def count_rows(batch: Any) -> int:
    """A guess, for when no sampler tells: the most common leading dimension, or the length of a list of values."""
    if batch is None:
        return 0
    lengths = Counter(len(leaf) for leaf in leaves(batch) if isinstance(leaf, ARRAYS) and leaf.ndim)
    if lengths:
        return lengths.most_common(1)[0][0]
    return len(batch) if isinstance(batch, list) else 1


def take_rows(batch: Any, rows: int, picks: Sequence[int], keep: Callable[[Any], Any] = lambda part: part) -> Any:
    """Those of a batch's `rows` samples that `picks` lists.

    An array's rows are copied. A list's items, and an array without a row for each sample, pass through `keep`.
    """
    arrays = [leaf for leaf in leaves(batch) if isinstance(leaf, ARRAYS)]
    time_major = not any(array.shape[:1] == (rows,) for array in arrays)

    def take(part: Any) -> Any:
        if isinstance(part, ARRAYS):
            if part.shape[:1] == (rows,):
                return part[list(picks)]
            return part[:, list(picks)] if time_major and part.shape[1:2] == (rows,) else keep(part)
        if type(part) in (list, tuple) and len(part) == rows and not _holds_columns(part, rows):
            return type(part)(keep(part[pick]) for pick in picks)
        return _rebuilt(part, take)

    return take(batch)


def copied(batch: Any) -> Any:
    """A copy that shares no container, tensor or array with `batch`."""
    if isinstance(batch, ARRAYS):
        return batch.clone() if isinstance(batch, torch.Tensor) else batch.copy()
    return _rebuilt(batch, copied)


def has_rows(batch: Any, rows: int) -> bool:
    """Whether `take_rows` finds any part with one entry for each of `rows` samples."""
    # Taking no rows replaces or empties exactly those parts, and leaves all others the same objects.
    return list(map(id, leaves(take_rows(batch, rows, [])))) != list(map(id, leaves(batch)))


def padded(batch: Any, rows: int, wanted: int) -> Any:
    """The batch with its own samples repeated until there are `wanted`."""
    return take_rows(batch, rows, [row % rows for row in range(wanted)]) if rows < wanted else batch


def regroup_rows(batches: Sequence[Any], rows: Sequence[int], groups: Sequence[np.ndarray]) -> list[Any]:
    """A new batch for each of `groups`, which list positions among all the samples of `batches`.

    The batches have one structure, and `rows` samples each. Raises TypeError if a part has no entry for each sample.
    """
    first = batches[0]
    if isinstance(first, ARRAYS) and all(np.shape(b)[:1] == (n,) for b, n in zip(batches, rows, strict=True)):
        return _regroup_arrays(batches, groups)
    if _children(first) is None:
        raise TypeError(f"{type(first).__name__} does not have one entry a sample")
    is_as_long = type(first) in (list, tuple) and list(map(len, batches)) == list(rows)
    if is_as_long and not all(map(_holds_columns, batches, rows)):
        items = list(chain.from_iterable(batches))
        return [type(first)(map(items.__getitem__, group.tolist())) for group in groups]
    columns = zip(*(_children(batch) or () for batch in batches), strict=True)
    regrouped = [regroup_rows(column, rows, groups) for column in columns]
    keys = structures.parts(first) or ()
    return [
        structures.rebuild(first, {key: column[number] for key, column in zip(keys, regrouped, strict=True)})
        for number in range(len(groups))
    ]


def join_rows(outputs: Sequence[Any], rows: Sequence[int]) -> Any:
    """A step's output for a whole batch, from those for its parts of `rows` samples. Single numbers are means."""
    first = outputs[0]
    children = [structures.parts(output) for output in outputs]
    if isinstance(first, ARRAYS) and first.ndim:
        outputs = [output[None] if output.ndim < first.ndim else output for output in outputs]  # one sample, squeezed
        if len({output.shape[1:] for output in outputs}) > 1:
            shapes = [tuple(output.shape) for output in outputs]
            raise LockstepError(
                f"A batch was split for lack of memory, and its parts' outputs of shapes {shapes} cannot be joined. "
                "Give them one width, or return a list with an entry for each sample."
            )
        return torch.cat(list(outputs)) if isinstance(first, torch.Tensor) else np.concatenate(outputs)
    # Any other tuple holds fields, as `loss, scores` does, even if each part has as many samples.
    is_list = type(first) is list or (type(first) is tuple and all(isinstance(item, str) for item in first))
    is_as_long = is_list and list(map(len, outputs)) == list(rows)
    if is_as_long and not all(map(_holds_columns, outputs, rows)):
        return type(first)(chain.from_iterable(outputs))
    if children[0] is not None:
        joined = {key: join_rows([(child or {})[key] for child in children], rows) for key in children[0]}
        return structures.rebuild(first, joined)
    if isinstance(first, float) or (isinstance(first, torch.Tensor) and first.is_floating_point()):
        return sum(output * count for output, count in zip(outputs, rows, strict=True)) / sum(rows)
    if isinstance(first, torch.Tensor) or (type(first) is int and len(set(outputs)) > 1) or list(outputs) == list(rows):
        return sum(outputs)  # a count
    return first


def _regroup_arrays(arrays: Sequence[Any], groups: Sequence[np.ndarray]) -> list[Any]:
    join: Any = torch.cat if isinstance(arrays[0], torch.Tensor) else np.concatenate
    if len({(array.shape[1:], array.dtype) for array in arrays}) == 1:
        whole = join(list(arrays))
        return [whole[group] for group in groups]
    # Batches that were padded to different lengths can still be joined where each group's samples are alike.
    samples = [array[row : row + 1] for array in arrays for row in range(len(array))]
    return [join([samples[position] for position in group]) for group in groups]


def _holds_columns(parts: Sequence[Any], rows: int) -> bool:
    """Tells `[inputs, labels]` from a list with one item a sample, when there happen to be two samples."""

    def is_column(part: Any) -> bool:
        if isinstance(part, ARRAYS):
            return part.shape[:1] == (rows,)
        if type(part) in (list, tuple) and len(part) == rows:
            return True
        return any(is_column(child) for child in _children(part) or ())

    return all(is_column(part) for part in parts)


def _children(part: Any) -> list[Any] | None:
    items = structures.parts(part)
    return None if items is None else list(items.values())


def _rebuilt(part: Any, change: Callable[[Any], Any]) -> Any:
    items = structures.parts(part)
    return part if items is None else structures.rebuild(part, {key: change(item) for key, item in items.items()})
