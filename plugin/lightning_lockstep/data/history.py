"""What each rank held in the latest batches, from which the place of its outputs follows by arithmetic."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lightning_lockstep.data.division import Division
from lightning_lockstep.data.partition import BatchPlan
from lightning_lockstep.data.row_readings import OrderError, Per, Reading, rows_in_data_order

_PASSES_KEPT = 8


class Pass(NamedTuple):
    """`table` has three numbers for each batch: its loader, its rows, and how many of those are the rank's own samples.

    `divisions` are those of balanced batches, by their place in the table. All ranks know them, so they take turns in
    keeping one.
    """

    table: array
    divisions: dict[int, bytes]


# A list of passes for each stage. The latest stage comes first, and so does its latest pass.
Passes = dict[str, list[Pass]]


class History:
    """One rank's batches. A *pass* is a training epoch, or one run of an evaluation loop over all its loaders."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank = rank
        self._size = size
        self._passes: dict[str, deque[Pass]] = {}

    def begin_pass(self, stage: str) -> None:
        self.return_to(stage)
        self._passes[stage].appendleft(Pass(array("i"), {}))

    def return_to(self, stage: str) -> None:
        """Make this the latest stage, which `gather` prefers when outputs fit several."""
        self._passes[stage] = self._passes.pop(stage, deque([Pass(array("i"), {})], _PASSES_KEPT))

    def note(self, stage: str, loader: int, plan: BatchPlan, is_standing_in: bool) -> None:
        """Add a batch that has ended to the stage's latest pass."""
        if stage not in self._passes:
            self.return_to(stage)
        count = 0 if is_standing_in else plan.count
        rows = sum(part.rows for part in plan.parts or (plan,)) if count or is_standing_in else 0
        latest = self._passes[stage][0]
        number = len(latest.table) // 3
        latest.table.extend((loader, rows, count))
        if plan.is_balanced and number % self._size == self._rank:
            # Outputs of a step with several loaders could be of any of them, so their order is not known.
            latest.divisions[number] = b"" if plan.division is None else plan.division.to_bytes()

    def passes(self) -> Passes:
        return {stage: [each for each in passes if each.table] for stage, passes in reversed(self._passes.items())}


class Span(NamedTuple):
    """Batches that a list of outputs may cover. `rows` and `counts` are by batch and rank, as in a `BatchPlan`.

    `stage` is 0 for the stage that ran last, 1 for the one before it, and so on. `passes` says how many of its latest
    passes these are. `divisions` has for each batch None, or what `Pass.divisions` has.
    """

    stage: int
    passes: int
    rows: np.ndarray
    counts: np.ndarray
    divisions: np.ndarray

    @property
    def is_balanced(self) -> bool:
        return any(packed is not None for packed in self.divisions)

    def holdings(self) -> Iterator[np.ndarray]:
        """The rows that a rank may have kept of each batch: all, all but a stand-in's, or only its own samples."""
        yield from (self.rows, self.rows * (self.counts > 0), self.counts)

    def division(self, batch: int) -> Division | None:
        """Raises OrderError if the batch was balanced in a way that is not known."""
        packed = self.divisions[batch]
        if packed is None:
            return None
        division = Division.from_bytes(packed)
        if division.counts(self.counts.shape[1]) != self.counts[batch].tolist():
            raise OrderError("the step had several loaders, or samples were dropped")
        return division

    def in_data_order(self, order: np.ndarray, rows_a_sample: int) -> np.ndarray:
        """Rearrange `order`, which goes batch by batch and then rank by rank, within each balanced batch."""
        if not self.is_balanced:
            return order
        rows = self.counts.astype(np.int64) * rows_a_sample
        starts = np.append(0, rows.sum(axis=1).cumsum())
        order = order.copy()
        for batch in range(len(rows)):
            if (division := self.division(batch)) is not None:
                own = order[starts[batch] : starts[batch + 1]]
                own[:] = own[rows_in_data_order(division, Reading(rows_a_sample, Per.SAMPLE))]
        return order


def spans(everyone: Sequence[Passes], loader: int | None) -> Iterator[Span]:
    """Each stage's latest pass, whole and by loader, and then with earlier ones, for a list that was not cleared."""
    for stage, name in enumerate(everyone[0]):
        tables: list[np.ndarray] = []
        divisions = np.empty(0, object)
        for one_pass in zip(*(passes.get(name, ()) for passes in everyone), strict=False):
            if len({len(own.table) for own in one_pass}) > 1:  # Under Fabric, one rank may make a pass alone.
                break
            tables.insert(0, np.stack([np.asarray(own.table, np.int64).reshape(-1, 3) for own in one_pass], axis=-1))
            divisions = np.concatenate([np.full(len(tables[0]), None), divisions])
            for own in one_pass:
                for number, packed in own.divisions.items():
                    divisions[number] = packed
            table = np.concatenate(tables)
            loaders = table[:, 0, 0]
            choices = [loaders == index for index in np.unique(loaders) if loader in (None, index)]
            for chosen in [slice(None), *choices] if len(choices) > 1 else choices:
                yield Span(stage, len(tables), table[chosen, 1], table[chosen, 2], divisions[chosen])


def multiple(held: np.ndarray, lengths: Sequence[int]) -> int:
    """The whole number by which each rank's total of `held` must be multiplied to give its length, or else 0.

    `held` is by batch and rank, and `lengths` is by rank.
    """
    totals = held.sum(axis=0)
    factor = sum(lengths) // max(1, int(totals.sum()))
    return factor if (totals * factor).tolist() == list(lengths) else 0


def positions(held: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Where to find the entries that count, in the data's order, once the ranks' lists are joined end to end.

    Both tables are by batch and rank. A rank `held` so many entries of a batch, and the first `kept` of them count.
    """
    by_rank = held.T.ravel().astype(np.int64)
    starts = (by_rank.cumsum() - by_rank).reshape(held.T.shape).T.ravel()
    sizes = kept.ravel().astype(np.int64)
    return np.repeat(starts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum())
