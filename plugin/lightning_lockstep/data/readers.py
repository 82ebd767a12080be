"""Feeds: loaders that yield the same number of steps on every rank, whatever each rank has to give."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.data import randomness
from lightning_lockstep.data.loaders import length_of
from lightning_lockstep.data.partition import Rule
from lightning_lockstep.health.notices import Notices

FETCH = "fetching a batch"
LoaderState = dict[str, Any]


@dataclass
class Item:
    """One loader's part of one step.

    `counts` has every rank's number of samples. A rank with none gets a copy of another rank's batch, in case it has
    to go through the motions of a step, and `rows` is the size of the batch that it holds.
    """

    batch: Any
    counts: list[int]
    rows: int
    indices: Any
    before: LoaderState
    after: LoaderState


class Reader(ABC):
    """All ranks iterate over a feed together. Each iteration is a *lap*; a cycled loader makes several in an epoch."""

    def __init__(self, loader: Any, rule: Rule, agreement: Agreement, notices: Notices) -> None:
        self.loader, self.rule, self.agreement, self.notices = loader, rule, agreement, notices
        self.generators = randomness.generators_of(loader)
        self.epoch = 0
        self.lap = -1
        self.most_steps: int | None = None
        # Persistent workers draw their seed only when they first start, which a resumed run must not do again.
        self.ran_before_resume = False
        self.has_run = False
        self._resumed: Iterator[Item] | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Item]:
        resumed, self._resumed = self._resumed, None
        if resumed is not None:
            return resumed
        self.lap += 1
        self.has_run = True
        return self._start(None)

    @property
    def steps(self) -> int | None:
        return length_of(self.loader)

    def resume(self, bookmark: LoaderState) -> None:
        """Have the next lap go on from `bookmark`. All ranks call this. It leaves the random state changed."""
        self.lap, self.has_run, self.ran_before_resume = bookmark["lap"], True, False
        self._resumed = self._start(bookmark)

    @abstractmethod
    def _start(self, bookmark: LoaderState | None) -> Iterator[Item]: ...

    @abstractmethod
    def close(self) -> None:
        """End any worker processes that are not the loader's own."""

    def capture(self) -> randomness.RandomState:
        return randomness.capture(self.agreement.world.device, self.generators)

    def restore(self, state: randomness.RandomState | None) -> None:
        if state is not None:
            randomness.restore(state, self.agreement.world.device, self.generators)

    def _unseen_start(self) -> randomness.RandomState | None:
        """The state to go back to once the loader has started, if an unbroken run would not be starting it now."""
        again, self.ran_before_resume = self.ran_before_resume, False
        return self.capture() if again and getattr(self.loader, "persistent_workers", False) else None

    def _agree(self, batch: Any, count: int | None) -> tuple[Any, list[int], int] | None:
        """The batch, all counts and the batch's rows; or None once every rank has passed None, for having ended."""
        replies = self.agreement.exchange(FETCH, count)
        if replies.count(None) == len(replies):
            return None
        counts = [reply or 0 for reply in replies]
        if not any(counts):
            return None, counts, 0
        if 0 in counts:
            lender = counts.index(max(counts))
            lent = self.agreement.broadcast_object(FETCH, batch, lender)
            if not count:
                return lent, counts, counts[lender]
        return batch, counts, count or 0
