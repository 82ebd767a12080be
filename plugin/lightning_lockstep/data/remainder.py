"""What is left of a pass after so many samples, when the batches are no longer the ones in which those were taken."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from lightning_lockstep.data.counting import Counted
from lightning_lockstep.data.rows import has_rows, take_rows


def as_json(value: Any) -> str:
    """Indices may be arrays or tensors. One of the user's own type raises AttributeError."""
    return json.dumps(value, default=lambda array: array.tolist())


def split_off(units: Iterator[Any], count: int, are_batches: bool) -> tuple[list[Any], Iterator[Any]]:
    """The first `count` indices, and the units that follow them, which may begin with a part of a batch."""
    if not are_batches:
        return list(islice(units, count)), units
    indices: list[Any] = []
    while len(indices) < count and (batch := next(units, None)) is not None:
        indices.extend(batch)
    if len(indices) > count:
        return indices[:count], chain([indices[count:]], units)
    return indices, units


def without(units: Iterator[Any], seen: list[Any], are_batches: bool) -> Iterator[Any]:
    """The units, less each index as often as it is in `seen`."""
    unmatched = Counter(map(as_json, seen))

    def is_new(index: Any) -> bool:
        unmatched[text := as_json(index)] -= 1
        return unmatched[text] < 0

    if not are_batches:
        return filter(is_new, units)
    return filter(None, (list(filter(is_new, batch)) for batch in units))


def skip_rows(batches: Iterator[Counted], count: int) -> tuple[int, Iterator[Counted]]:
    """The number of a stream's whole batches that hold `count` samples at most, and what comes after those samples.

    A batch that cannot be taken apart is kept whole.
    """
    skipped = 0
    while count > 0 and (counted := next(batches, None)) is not None:
        batch, rows = counted
        if rows > count:
            rest = range(count, rows)
            first = Counted(take_rows(batch, rows, rest), len(rest)) if has_rows(batch, rows) else counted
            return skipped, chain([first], batches)
        count -= rows
        skipped += 1
    return skipped, batches
