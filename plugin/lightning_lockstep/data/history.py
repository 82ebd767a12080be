"""What each rank held in the latest batches, from which the place of its outputs follows by arithmetic."""

from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lightning_lockstep.data.partition import BatchPlan

_PASSES_KEPT = 8

# A list of passes for each stage. The latest stage comes first, and so does its latest pass.
# A pass holds three numbers for each batch: its loader, its rows, and how many of those are the rank's own samples.
Passes = list[list[array]]


class History:
    """One rank's batches. A *pass* is a training epoch, or one run of an evaluation loop over all its loaders."""

    def __init__(self) -> None:
        self._passes: dict[str, deque[array]] = {}

    def begin_pass(self, stage: str) -> None:
        self.return_to(stage)
        self._passes[stage].appendleft(array("i"))

    def return_to(self, stage: str) -> None:
        """Make this the latest stage, which `gather` prefers when outputs fit several."""
        self._passes[stage] = self._passes.pop(stage, deque([array("i")], _PASSES_KEPT))

    def note(self, stage: str, loader: int, plan: BatchPlan, is_standing_in: bool) -> None:
        if stage not in self._passes:
            self.return_to(stage)
        count = 0 if is_standing_in else plan.count
        rows = sum(part.rows for part in plan.parts or (plan,)) if count or is_standing_in else 0
        self._passes[stage][0].extend((loader, rows, count))

    def passes(self) -> Passes:
        return [[each for each in passes if each] for passes in reversed(self._passes.values())]


class Span(NamedTuple):
    """Batches that a list of outputs may cover. `rows` and `counts` are by batch and rank, as in a `BatchPlan`.

    `stage` is a place in `Passes`, and `passes` says how many of its latest passes these are.
    """

    stage: int
    passes: int
    rows: np.ndarray
    counts: np.ndarray

    def holdings(self) -> Iterator[np.ndarray]:
        """The rows that a rank may have kept of each batch: all, all but a stand-in's, or only its own samples."""
        yield from (self.rows, self.rows * (self.counts > 0), self.counts)


def spans(everyone: Sequence[Passes], loader: int | None) -> Iterator[Span]:
    """Each stage's latest pass, whole and by loader, and then with earlier ones, for a list that was not cleared."""
    for stage, by_rank in enumerate(zip(*everyone, strict=True)):
        tables: list[np.ndarray] = []
        for one_pass in zip(*by_rank, strict=True):
            tables.insert(0, np.stack([np.asarray(own, np.int64).reshape(-1, 3) for own in one_pass], axis=-1))
            table = np.concatenate(tables)
            loaders = table[:, 0, 0]
            choices = [table[loaders == index] for index in np.unique(loaders) if loader in (None, index)]
            for chosen in [table, *choices] if len(choices) > 1 else choices:
                yield Span(stage, len(tables), chosen[:, 1], chosen[:, 2])


def multiple(held: np.ndarray, lengths: Sequence[int]) -> int:
    """How many times the ranks' `lengths` are their totals of `held`, or 0 if there is no such number."""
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
