"""Readers: loaders that yield the same number of steps on every rank, whatever each rank has to give."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from operator import add
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.comm.records import Field, Fields, Parts, summed
from lightning_lockstep.data import randomness, rows
from lightning_lockstep.data.balancing import Balancing
from lightning_lockstep.data.partition import BatchPlan, Rule
from lightning_lockstep.data.random_streams import RandomStreams
from lightning_lockstep.data.shard import length_of
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.timing.clock import Part

# Where a pass is. All readers give its `lap`, its `position` in steps, the `samples` so far (by rank if each has a
# source of its own), the `random` state from which it began, and whether it `is_regrouped`, which is to say that it
# was resumed in other batches.
LoaderState = dict[str, Any]
ENDED = -1  # the count of a rank whose source has no more batches


@dataclass
class Item:
    """One loader's part of one step. `before` and `after` are where a resumed run would go on.

    A rank with no samples holds another rank's batch. Where the counts are known only from loading, the ranks have yet
    to exchange them while `plan` is None. `count` is what this rank gives to that exchange.
    """

    batch: Any
    count: int
    plan: BatchPlan | None
    indices: Any
    before: LoaderState
    after: LoaderState
    reload_plainly: Callable[["Item"], None] | None = None  # It puts the plain batch in the place of a balanced one.
    order_checksum: int | None = None
    taken: list[int] | None = None  # how many samples each rank took from the order, whatever collating dropped


class Padding(NamedTuple):
    """Whether ragged batches are padded: always, or once `is_wanted` says so."""

    always: bool
    is_wanted: Callable[[], bool]
    # Around the loading of a batch whose plan is known ahead, since a collate function may make collectives.
    loading: Callable[[BatchPlan], AbstractContextManager[None]]


class Ranks(NamedTuple):
    """What all readers of one run share."""

    agreement: Agreement
    streams: RandomStreams
    notices: Notices


class Reader(ABC):
    """All ranks iterate over a reader together. A loader that is cycled makes several passes in an epoch."""

    # Whether all ranks know each step's counts without an exchange of counts.
    counts_ahead: bool

    def __init__(self, loader: Any, rule: Rule, ranks: Ranks, padding: Padding) -> None:
        self.loader = loader
        self.rule = rule
        self.agreement = ranks.agreement
        self.streams = ranks.streams
        self.notices = ranks.notices
        self.padding = padding
        self.balancing: Balancing | None = None
        self.generators = randomness.generators_of(loader)
        self.epoch = 0
        self.follows_training = False  # whether the fit has had batches before this pass, perhaps of this very loader
        self.cycle = -1  # the number of this pass within the epoch, which a state calls its "lap"
        self.most_steps: int | None = None
        # Persistent workers draw their seed only when they first start, which a resumed run must not do again.
        self.ran_before_resume = False
        self.has_run = False
        self._resumed: Iterator[Item] | None = None  # the pass that `resume` has begun, until `iter` hands it out
        self._loaded: Iterator[Item] | None = None  # this rank's items in the open pass, before any exchange of counts
        self.position = 0
        self.is_regrouped = False
        self._samples = [0]  # as "samples" in a LoaderState, or empty if the checkpoint did not have them
        # The item that `outgoing` has read ahead, the RNG state before that, and the ranks' counts for it.
        self._ahead: Item | None = None
        self._state_before_ahead: randomness.RandomState | None = None
        self._counts_of_ahead: list[int] | None = None
        self._counts_have_differed = False
        self._workers: Any = None  # the DataLoader iterator that holds the persistent workers which `_open` started

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Item]:
        resumed = self._resumed
        self._resumed = None
        if resumed is not None:
            return resumed
        self.cycle += 1
        self.has_run = True
        return self._begin(None)

    @property
    def steps(self) -> int | None:
        return length_of(self.loader)

    @property
    def may_be_whole(self) -> bool:
        """Whether every rank may get all batches, since nobody is known to have sharded the loader."""
        return self.rule.kind == "own" and self.rule.size > 1

    @property
    def random_state_before_read_ahead(self) -> randomness.RandomState | None:
        """The state of the own stream before the batch that was read ahead, which a resumed run would load again."""
        return None if self._ahead is None else self._state_before_ahead

    @property
    def can_read_ahead(self) -> bool:
        """Whether the next step will be asked for, and would need an exchange. All ranks answer alike."""
        return self._has_steps_left and not self.counts_ahead and self._ahead is None

    @property
    def _has_steps_left(self) -> bool:
        limits = (limit for limit in (self.most_steps, self.steps) if limit is not None)
        return self._loaded is not None and all(self.position < limit for limit in limits)

    @property
    def samples_done(self) -> int:
        """Of the source that this rank reads."""
        return self._samples[self.rule.rank] if self.rule.kind == "own" else sum(self._samples)

    def renumber(self, own_steps_left: int) -> int:
        """All ranks call this in a regrouped pass. Returns the position from which it ends with its last step."""
        assert self.steps is not None
        steps_left = self.agreement.exchange(Phase.LOAD, own_steps_left)
        self.position = max(0, self.steps - (max(steps_left) if self.rule.kind == "own" else steps_left[0]))
        return self.position

    def prepare(self, epoch: int, follows_training: bool, most_steps: int | None) -> None:
        """Before an epoch's first pass. `most_steps` is the number after which the loop will stop asking, if any."""
        self.epoch = epoch
        self.follows_training = follows_training
        self.most_steps = most_steps

    def outgoing(self, name: Hashable) -> Fields:
        """Read ahead, so that what the next step would exchange rides in this record. Pass that to `incoming`.

        The sums of the counts and of their squares show whether all are equal. Only once they have differed does each
        rank take a place of its own, which makes the record grow with the ranks.
        """
        assert self._loaded is not None
        with self.streams.own(), self.agreement.clock.during(Part.DATA):
            self._state_before_ahead = self.capture()
            self._ahead = next(self._loaded)
        count = self._ahead.count
        if self._counts_have_differed:
            return {Field(name, 1, per_rank=True): (count,)}
        return {Field(name, 2): (count, count**2)}

    def incoming(self, name: Hashable, parts: Parts) -> None:
        if self._counts_have_differed:
            self._counts_of_ahead = [int(part.value[0]) for part in parts[name]]
            return
        total, squares = map(int, summed(parts, name))
        if total**2 == squares * self.rule.size:
            self._counts_of_ahead = [total // self.rule.size] * self.rule.size
        else:  # This batch's counts take an exchange of their own.
            self._counts_have_differed = True

    def resume(self, state: LoaderState) -> None:
        """Have the next pass go on from `state`. All ranks call this. It leaves the random state changed."""
        self.cycle = state["lap"]
        self.has_run = True
        self.ran_before_resume = False
        self._resumed = self._begin(state)

    def end_pass(self) -> None:
        self._loaded = self._ahead = None

    def close(self) -> None:
        """End any worker processes that are not the loader's own."""
        self.end_pass()
        workers = self._workers
        self._workers = None
        if workers is not None:
            workers._shutdown_workers()

    def capture(self) -> randomness.RandomState:
        return randomness.capture(self.agreement.world.device, self.generators)

    def restore(self, state: randomness.RandomState | None) -> None:
        if state is not None:
            randomness.restore(state, self.agreement.world.device, self.generators)

    @abstractmethod
    def _start(self, state: LoaderState | None) -> Iterator[Item]:
        """This rank's items. Without `counts_ahead` they never end: past the source's end their count is ENDED."""

    def _open(self, loader: DataLoader[Any], collate: Callable[[Any], Any]) -> Iterator[Any]:
        """Iterate over `loader` with another collate function, which whoever else iterates over it does not get."""
        private = copy.copy(loader)
        private.collate_fn = collate
        private._iterator = self._workers
        batches = iter(private)
        self._workers = private._iterator
        return batches

    def _take_state_to_rewind(self) -> randomness.RandomState | None:
        """The random state to restore after starting persistent workers that an unbroken run would have running.

        Only the first call after a resume can return one.
        """
        again = self.ran_before_resume
        self.ran_before_resume = False
        return self.capture() if again and getattr(self.loader, "persistent_workers", False) else None

    def _begin(self, state: LoaderState | None) -> Iterator[Item]:
        self._ahead = self._counts_of_ahead = None
        self.position = state["position"] if state else 0
        self.is_regrouped = bool(state and state["is_regrouped"])
        self._samples = state["samples"] if state else [0]
        if self.rule.kind == "own" and len(self._samples) not in (0, self.rule.size):
            # The shards were made for another number of ranks, so each new one is taken to have had its share.
            self._samples = [sum(self._samples) // self.rule.size] * self.rule.size
        self._loaded = self._start(state)
        return self._with_plans(self._loaded)

    def _with_plans(self, loaded: Iterator[Item]) -> Iterator[Item]:
        """Yield the items until all ranks have ended, and exchange the counts for each one that has no plan yet."""
        while (item := self._ahead or self._load(loaded)) is not None:
            counts = self._counts_of_ahead
            self._ahead = None
            self._counts_of_ahead = None
            if item.plan is None:
                counts = counts or self.agreement.exchange(Phase.LOAD, item.count)
                if max(counts) == ENDED:
                    break
                self._share_out(item, [max(0, count) for count in counts])
            self._advance_past(item)
            yield item
        self.end_pass()

    def _advance_past(self, item: Item) -> None:
        """Move the position on by this step, and note in the item how many samples come before and after it."""
        assert item.plan is not None
        counts = item.taken or item.plan.counts
        before = self._samples
        if before:  # An older checkpoint may not have said how many came before it.
            self._samples = list(map(add, before, counts)) if self.rule.kind == "own" else [sum(before) + sum(counts)]
        self.position += 1
        item.before.update(samples=before, is_regrouped=self.is_regrouped)
        item.after.update(samples=self._samples, is_regrouped=self.is_regrouped)

    def _load(self, loaded: Iterator[Item]) -> Item | None:
        before = self.agreement.clock.switch(Part.DATA)
        with self.streams.own():
            item = next(loaded, None)
        self.agreement.clock.switch(before)
        return item

    def _share_out(self, item: Item, counts: list[int]) -> None:
        """Give the item its plan, and send the fullest rank's batch to those that have none."""
        item.plan = replace(BatchPlan.of(counts, self.rule.rank), indices=item.indices)
        if not any(counts):
            item.batch = None
        elif 0 in counts:
            lent = self.agreement.broadcast_object(Phase.LOAD, item.batch, counts.index(max(counts)))
            item.batch = item.batch if item.plan.count else lent

    def must_stay_unbalanced(self) -> bool:
        """Whether batches must be left unbalanced, which the user is then told."""
        obstacle = self.balancing.obstacle() if self.balancing else None
        if obstacle is not None:
            self.notices.once(obstacle, obstacle)
        return obstacle is not None

    def make_ready(self, item: Item) -> BatchPlan:
        """Give the item's batch the size that the step needs by now, and return its plan."""
        if item.reload_plainly is not None and self.must_stay_unbalanced():
            item.reload_plainly(item)
        plan = item.plan
        assert plan is not None
        wanted = max(plan.counts)
        if (plan.is_ragged or plan.rows < wanted) and self.padding.is_wanted():
            if 0 < plan.rows < wanted and self.padding.always and not rows.has_rows(item.batch, plan.rows):
                raise ConfigurationError(
                    f"last_batch='pad' cannot pad a batch of type {type(item.batch).__name__}, since no part of it has "
                    f"an entry for each of its {plan.rows} samples. Collate into tensors, lists, dicts or dataclasses."
                )
            item.batch = rows.padded(item.batch, plan.rows, wanted) if plan.rows else item.batch
            plan = item.plan = replace(plan, rows=plan.rows and wanted, is_padded=True)
        return plan
