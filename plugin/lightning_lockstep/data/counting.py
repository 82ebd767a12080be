"""Counting a batch's samples where they are collated, which may be in a worker."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_lockstep.data.rows import count_rows


class Counted(NamedTuple):
    """`rows` is -1 if the data set made the batch itself, so that its samples could not be counted."""

    batch: Any
    rows: int


def collate_and_count(collate: Callable[[Any], Any], samples: Any) -> Counted:
    """A sample that is None does not count, unless the collate function has put another in its place."""
    is_list = isinstance(samples, list)  # a data set's `__getitems__` may return anything
    given = len(samples) if is_list else -1
    missing = sum(sample is None for sample in samples) if is_list else 0
    batch = collate(samples)
    if batch is None:
        return Counted(None, 0)
    return Counted(batch, given - missing if missing and count_rows(batch) != given else given)
