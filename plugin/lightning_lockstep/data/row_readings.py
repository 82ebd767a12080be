"""Telling from an output's length which samples of a balanced batch its rows belong to.

A *reading* is one way to explain that length, such as "two rows for each sample".

One batch may not tell. On ranks with 4 samples each, 8 rows can be 2 for each sample, or the batch's 8 class counts.
So each batch gives the set of readings that fit it, and only those that fit all batches remain.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from lightning_lockstep.data.division import Division


class OrderError(Exception):
    """The outputs do not say which sample each of their rows belongs to. Its text follows the word "since"."""


class Per(Enum):
    SAMPLE = auto()
    LENGTH = auto()  # a unit of a sample's length, such as a token or a graph's node
    BATCH = auto()


class Reading(NamedTuple):
    """An output has so many `rows` for each sample, for each unit of length, or for a rank's whole batch."""

    rows: int
    per: Per

    def widths(self, division: Division) -> np.ndarray:
        """Each sample's number of rows, in the data's order."""
        if self.per is Per.LENGTH:
            return division.lengths.astype(np.int64)
        return np.full(len(division.owners), self.rows)


_ROW_A_SAMPLE = Reading(1, Per.SAMPLE)
_ROW_A_LENGTH = Reading(1, Per.LENGTH)


def fitting_readings(rows: Sequence[int], counts: Sequence[int], division: Division | None) -> set[Reading]:
    """The readings that explain the `rows` of the ranks that have samples, of which they have `counts`.

    Without a `division` the samples' lengths are not known, so any rows may go with them.
    """
    fitting = set()
    if len(set(rows)) == 1:
        fitting.add(Reading(rows[0], Per.BATCH))
    factor = sum(rows) // max(1, sum(counts))
    if factor > 0 and [count * factor for count in counts] == list(rows):
        fitting.add(Reading(factor, Per.SAMPLE))
    if division is None or _total_lengths(division) == list(rows):
        fitting.add(_ROW_A_LENGTH)
    return fitting


def choose(fitting: set[Reading], name: str, is_column: bool = True) -> Reading | None:
    """The reading to go by, or None if none fits. Raises OrderError if the batches do not decide between several.

    A column that is exactly as long as the rank's samples, or as the sum of their lengths, needs no further evidence.
    Anything else does, such as a list, whose items may as well be fields.
    """
    for exact in (_ROW_A_SAMPLE, _ROW_A_LENGTH):
        if exact in fitting and (is_column or all(reading.per is not Per.BATCH for reading in fitting)):
            return exact
    if len(fitting) > 1:
        raise OrderError(
            f"{name} has {max(reading.rows for reading in fitting)} entries on ranks whose batches are alike in size, "
            "so they may belong to the samples or to the whole batch. A tensor with one row for each sample, and one "
            "with a single row for the whole batch, leave no such doubt"
        )
    return next(iter(fitting), None)


def rows_in_data_order(division: Division, reading: Reading, samples: np.ndarray | None = None) -> np.ndarray:
    """Where the rows of these samples, by default all, are found once the ranks' rows are joined end to end."""
    widths = reading.widths(division)
    by_rank = np.argsort(division.owners, kind="stable")
    starts = np.empty_like(widths)
    starts[by_rank] = widths[by_rank].cumsum() - widths[by_rank]
    if samples is not None:
        starts = starts[samples]
        widths = widths[samples]
    return np.repeat(starts - (widths.cumsum() - widths), widths) + np.arange(widths.sum())


def _total_lengths(division: Division) -> list[int]:
    """Of each rank that has samples."""
    totals = np.bincount(division.owners, _ROW_A_LENGTH.widths(division))
    return totals[np.bincount(division.owners) > 0].tolist()
