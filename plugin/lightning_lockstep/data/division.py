"""Dividing a global batch among the ranks by work: pure arithmetic on the samples' lengths."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A token costs more in a longer sequence, since it attends to the others. At this length it costs half as much again.
# It never costs more than twice as much, so that lengths in other units, such as a recording's frames, do no harm.
_ATTENTION_LENGTH = 1000
_ROUNDING = 1e-9
_UNITS = 1 << 30  # Sorting and adding go by whole units, of which the longest sample has this many.


class Division(NamedTuple):
    """A balanced global batch. For each sample, in the data's order, it has the rank that holds it and its length.

    `plain_counts` are the samples that each rank would have had without balancing.
    """

    owners: np.ndarray
    lengths: np.ndarray
    plain_counts: Sequence[int] = ()

    @classmethod
    def plain(cls, counts: Sequence[int]) -> "Division":
        """That of a batch which is not balanced, and whose lengths are not known."""
        return cls(np.repeat(np.arange(len(counts)), counts), np.ones(sum(counts)), counts)

    def places(self, rank: int) -> np.ndarray:
        """The positions in the global batch of this rank's samples, which keep their order."""
        return np.flatnonzero(self.owners == rank)

    def counts(self, size: int) -> list[int]:
        return np.bincount(self.owners, minlength=size).tolist()

    def to_bytes(self) -> bytes:
        return np.concatenate([self.owners, self.lengths]).astype(np.float32).tobytes()

    @classmethod
    def from_bytes(cls, packed: bytes) -> "Division":
        owners, lengths = np.frombuffer(packed, np.float32).reshape(2, -1)
        return cls(owners.astype(np.int64), lengths)


def divide(lengths: np.ndarray, plain_counts: list[int], cost: str, least: int = 1) -> np.ndarray | None:
    """The rank for each sample, or None if the plain division into consecutive runs of `plain_counts` is as good.

    `lengths` has a row for each loader whose samples go together, which is usually one. Where there are enough samples,
    each rank gets at least `least`.
    """
    plain = np.repeat(np.arange(len(plain_counts)), plain_counts)
    plain_ranks = len(plain_counts) - plain_counts.count(0)
    ranks = max(plain_ranks, min(len(plain_counts), len(plain) // least))
    least = min(least, len(plain) // max(ranks, 1))
    if not lengths.any():
        return None

    # A sample of length 0 is given a little, so that no rank can take any number of them for nothing.
    joint = lengths.sum(axis=0)
    joint = np.maximum(joint, joint.max() / _UNITS)
    units = np.round(joint * (_UNITS / joint.max())).astype(np.int64)
    # No two keys are equal, so every machine's sort gives the same order. A stable sort would take ten times as long.
    longest_first = np.sort(np.arange(len(units)) - units * len(units)) % len(units)
    owners = np.empty_like(plain)
    if cost == "sum":
        owners[longest_first] = _dealt_greedily(units[longest_first], ranks, least)
    else:
        most_padded = float((_longest_by_rank(joint, plain) * np.bincount(plain)).max())
        owners[longest_first] = _cut_into_runs(joint[longest_first], ranks, least, most_padded)

    saving = 1 - largest_cost(lengths, owners, cost) / largest_cost(lengths, plain, cost)
    spares_a_rank = min(plain_counts) < least <= np.bincount(owners, minlength=len(plain_counts)).min()
    is_better = saving > _ROUNDING or (saving > -_ROUNDING and (ranks > plain_ranks or spares_a_rank))
    return owners if is_better else None


def largest_cost(lengths: np.ndarray, owners: np.ndarray, cost: str) -> float:
    """The work of the busiest rank."""
    if cost == "sum":
        return float(np.bincount(owners, lengths.sum(axis=0)).max())
    per_sample = sum(_work(_longest_by_rank(row, owners)) for row in lengths)
    return float((np.bincount(owners) * per_sample).max())


def _work(lengths: np.ndarray) -> np.ndarray:
    """That of one sample which is padded to each of these lengths."""
    return lengths * (1 + lengths / (lengths + _ATTENTION_LENGTH))


def _longest_by_rank(lengths: np.ndarray, owners: np.ndarray) -> np.ndarray:
    longest = np.zeros(owners.max() + 1)
    np.maximum.at(longest, owners, lengths)
    return longest


def _cut_into_runs(lengths: np.ndarray, ranks: int, least: int, most_padded: float) -> np.ndarray:
    """Give each rank a run of the descending `lengths`, so that the dearest padded run is as cheap as can be.

    No run is padded to more than `most_padded`, since memory goes by that and not by work. This is a bisection on the
    limit of a run's cost. Each trial moves a bound to a cost that some run really has, so a few trials are enough.
    """
    count = len(lengths)
    low = max(least * _work(lengths[0]), _work(lengths).sum() / ranks)
    lengths = np.append(lengths, lengths[-1])  # for the place after the last sample, where a run is empty
    work, places = _work(lengths), np.arange(count + 1)
    fitting = np.minimum(np.floor(np.maximum(most_padded / lengths + _ROUNDING, least)), count - places)
    last_edges = count - least * np.arange(ranks, -1, -1)  # These leave enough samples for the later ranks.
    high, best = np.inf, np.empty(0, np.int64)
    while low < high * (1 - _ROUNDING):
        limit = 1.1 * low if high == np.inf else (low + high) / 2
        capacities = np.minimum(limit / work + _ROUNDING, fitting).astype(np.int64)
        edges = np.minimum(_follow(places + capacities, ranks), last_edges)
        starts = edges[:-1]
        counts = edges[1:] - starts
        if edges[-1] == count:
            best = counts
            high = (counts * work[starts]).max()
        else:  # Nothing changes until the limit lets some run take one more sample.
            can_grow = counts < fitting[starts]
            low = max(((counts + 1) * work[starts])[can_grow].min(), limit * (1 + _ROUNDING))
    return np.repeat(np.arange(ranks), best)


def _follow(ends: np.ndarray, runs: int) -> np.ndarray:
    """The edges of so many runs from 0 on, where a run that starts at a place goes up to its entry in `ends`."""
    next_edge = ends.data  # A memoryview is quicker to index than an array.
    edge = 0
    return np.fromiter([0, *[edge := next_edge[edge] for _ in range(runs)]], np.int64, runs + 1)


def _dealt_greedily(units: np.ndarray, ranks: int, least: int) -> np.ndarray:
    """Give each of the descending `units` to the rank that has least so far.

    Each rank begins with one of the longest samples, and with enough of the shortest to have `least`.
    """
    first = np.arange(ranks)
    last = np.tile(first[::-1], least - 1)
    stop = len(units) - len(last)
    loads = units[:ranks] + np.bincount(last, units[stop:], ranks).astype(np.int64)
    # A rank's load and its number are packed into one integer, which a heap compares much faster than a pair.
    heap = np.sort(loads * ranks + first).tolist()
    taken = [heapq.heapreplace(heap, heap[0] + step) for step in (units[ranks:stop] * ranks).tolist()]
    return np.concatenate([first, np.array(taken, np.int64) % ranks, last])
