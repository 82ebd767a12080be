"""The reader of an IterableDataset, or of any other iterable without a sampler."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import Any, cast

from torch.utils.data import DataLoader

from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data import randomness
from lightning_lockstep.data.counting import Counted, collate_and_count
from lightning_lockstep.data.loaders import Stream
from lightning_lockstep.data.partition import BatchPlan, Rule, split
from lightning_lockstep.data.randomness import RandomState
from lightning_lockstep.data.readers import ENDED, Item, LoaderState, Padding, Ranks, Reader
from lightning_lockstep.data.remainder import skip_rows
from lightning_lockstep.data.rows import count_rows, has_rows, take_rows
from lightning_lockstep.data.same_data import UNKNOWN, BatchComparison, batch_checksums
from lightning_lockstep.data.shard import length_of
from lightning_lockstep.data.stateful_source import Place, StatefulSource, has_whole_state
from lightning_lockstep.errors import ConfigurationError

_BATCHES_COMPARED = 2


class StreamReader(Reader):
    """By the rule "own" each rank reads its own stream. By the other rules rank 0 alone reads, and sends out batches.

    The ranks cannot each pick from a copy, since copies of a stream that shuffles would not be in the same order.

    A stream that rank 0 reads for all takes a sampler's place, and so draws from the common random stream.
    """

    def __init__(self, loader: Any, rule: Rule, ranks: Ranks, padding: Padding, expect_shards: bool) -> None:
        super().__init__(loader, rule, ranks, padding)
        self.counts_ahead = rule.kind != "own"
        self._reads = rule.kind == "own" or rule.rank == 0
        self._source = loader.source if isinstance(loader, Stream) else loader
        self._stateful = StatefulSource(self._source) if self._reads and has_whole_state(self._source) else None
        self._can_split = False
        self._has_started = False
        may_be_duplicate = expect_shards and rule.kind == "own" and rule.size > 1
        self._comparison = BatchComparison(self.agreement) if may_be_duplicate else None

    @property
    def place(self) -> Place | None:
        """Where a stateful loader is now, if this rank reads one."""
        return self._stateful.place if self._stateful else None

    def go_to(self, place: Place) -> None:
        """Bring a stateful loader to where an earlier epoch left it, for the next pass to begin from there."""
        if self._stateful is not None:
            random_state = self.capture()
            self._replay(place, random_state)
            self.restore(random_state)

    def load(self, state: Any, batches: int) -> None:
        """Give a stateful loader a state that Lightning saved, and not Lockstep, after so many batches."""
        if self._stateful is not None:
            self._stateful.load(state, batches)

    def close(self) -> None:
        super().close()
        if self._stateful is not None:
            self._stateful.close()

    def _start(self, state: LoaderState | None) -> Iterator[Item]:
        if self.rule.kind == "own" and self.streams.is_split:
            self._draw_seed_as_one_process()
        with self._random_stream():
            return self._begin_reading(state)

    def _random_stream(self) -> AbstractContextManager[None]:
        return self.streams.own() if self.rule.kind == "own" else self.streams.common()

    def _load(self, loaded: Iterator[Item]) -> Item | None:
        with self._random_stream():
            return next(loaded, None)

    def _draw_seed_as_one_process(self) -> None:
        """The loader takes its workers' seed from the own stream, but later shuffles must follow that draw too."""
        source = self._source
        has_run = self._has_started or self.ran_before_resume
        self._has_started = True
        if isinstance(source, DataLoader) and source.generator is None and not (source.persistent_workers and has_run):
            with self.streams.common():
                randomness.draw_loader_seed()

    def _begin_reading(self, state: LoaderState | None) -> Iterator[Item]:
        """Begin a pass, or go on with it from `state`.

        A stream's LoaderState has three more entries: a stateful loader's place as `loader`, its place before the pass
        as `start`, and the `checksum` of the pass's first batch.
        """
        self.restore(state["random"] if state else None)
        origin: LoaderState = {"lap": self.cycle, "random": self.capture(), "checksum": None}
        if state is None:
            self.leave_restored_pass()
            origin["start"] = self.place
            batches = self._new_pass()
        else:
            origin.update(start=state.get("start"), checksum=state.get("checksum"))
            batches = self._rest_of_pass(state)
        groups = iter(lambda: list(islice(batches, self.rule.batches_per_step)), [])
        return self._items(groups, {**origin, "position": self.position, "loader": self.place})

    def _new_pass(self) -> Iterator[Counted]:
        rewind = self._take_state_to_rewind()
        batches = self._counted_batches() if self._reads else iter(())
        self.restore(rewind)
        return batches

    def _rest_of_pass(self, state: LoaderState) -> Iterator[Counted]:
        """From the loader's own state if there is one, and otherwise by reading the pass again up to its place."""
        uses_state = self._stateful is not None and state.get("loader") is not None
        if self.is_regrouped:  # Then all must go the same way, to renumber their steps together.
            uses_state = any(self.agreement.exchange(Phase.LOAD, uses_state))
        if uses_state:
            if self._stateful is None:
                return iter(())
            self._replay(state["loader"], state["random"])
            return _counted(self._stateful)
        if self._stateful is not None and state.get("start") is not None:
            self.go_to(state["start"])
        self.leave_restored_pass()
        batches = self._new_pass()
        if self.is_regrouped:
            skipped, batches = skip_rows(batches, self.samples_done)
            if self.steps is not None:
                self.renumber(self.rule.steps(max(0, (length_of(self._source) or 0) - skipped)))
            return batches
        for number, (batch, _) in enumerate(islice(batches, self.position * self.rule.batches_per_step)):
            if number == 0 and _has_changed(state.get("checksum"), batch):
                self.notices.once(
                    "another stream",
                    "The stream began this epoch with another batch than before the checkpoint. It is read again up to "
                    "its place, so if its order has changed, this epoch repeats some samples and misses others. Seed "
                    "its shuffle from `trainer.current_epoch`, or use a loader that has a `state_dict`.",
                )
        return batches

    def _replay(self, place: Place, random_state: RandomState) -> None:
        assert self._stateful is not None
        for _ in self._stateful.go_to(place):
            self.leave_restored_pass()
            self.restore(random_state)

    def leave_restored_pass(self) -> None:
        """Have a resumed loader drop its saved state. Call this before any reader reads it or its data set again."""
        if self._stateful is None or not self._stateful.is_in_restored_pass:
            return
        random_state = self.capture()
        if not self._stateful.leave_restored_pass():
            self.notices.once(
                "cut short",
                f"The epoch in which {type(self._source).__name__} was resumed ended before its last batch, as with "
                "`limit_train_batches`. If it rewinds only at its end, as litdata's loader does, later epochs start "
                "from the checkpoint's place. Limit the data set instead.",
            )
        self.restore(random_state)
        self.ran_before_resume = True  # its persistent workers may have to start again

    def _counted_batches(self) -> Iterator[Counted]:
        source = self._source
        if type(source) is DataLoader and source.batch_size is not None:
            return self._open(source, partial(collate_and_count, source.collate_fn))
        return _counted(self._stateful.begin_pass(is_new=not self.follows_training) if self._stateful else iter(source))

    def _items(self, groups: Iterator[list[Counted]], before: LoaderState) -> Iterator[Item]:
        while True:
            group = next(groups, None)
            after = {**before, "position": before["position"] + 1, "loader": self.place}
            if group and before["position"] == 0 and not self.is_regrouped:
                after["checksum"] = batch_checksums(group[0].batch)
            if self.counts_ahead:
                own = None if self.rule.rank else (group, self.streams.common_state())
                group, random_state = cast(tuple[Any, Any], self.agreement.broadcast_object(Phase.LOAD, own))
                self.streams.take_common(random_state)
                if group is None:
                    return
                batch, plan = self._my_part(group)
                yield Item(batch, plan.count, plan, None, before, after)
            else:
                batch, count = group[0] if group else (None, ENDED)
                if self._comparison is not None:
                    self._compare(self._comparison, batch if group else ())
                yield Item(batch, count, None, None, before, after)
            before = after

    def _my_part(self, group: list[Counted]) -> tuple[Any, BatchPlan]:
        """This rank's batch, or if it has none the fullest rank's."""
        rule = self.rule
        batch, rows = group[0]
        runs = split(rows, rule.size, rule.size)
        sizes = [len(run) for run in runs] if rule.kind == "split" else [counted.rows for counted in group]
        counts = sizes + [0] * (rule.size - len(sizes))
        plan = BatchPlan.of(counts, rule.rank)
        owner = rule.rank if counts[rule.rank] else counts.index(max(counts))
        if not any(counts):
            return None, plan
        if rule.kind != "split":
            return group[owner].batch, plan
        if rows > 1 and not self._can_split:
            if not has_rows(batch, rows):
                raise ConfigurationError(
                    f"split_batches=True cannot split a stream's batch of type {type(batch).__name__}, since no part "
                    f"of it has an entry for each of its {rows} samples. Pass split_batches=False to hand out whole "
                    "batches, or collate into tensors, lists, dicts or dataclasses."
                )
            self._can_split = True
        return take_rows(batch, rows, runs[owner]), plan

    def _compare(self, comparison: BatchComparison, batch: Any) -> None:
        """Warn if the first batches hold the same samples on all ranks."""
        comparison.add(batch)
        if comparison.batches < _BATCHES_COMPARED:
            return
        self._comparison = None
        if comparison.have_equal_samples:
            self.notices.once(
                "duplicated stream",
                f"All {self.rule.size} ranks receive the same data from an iterable, so each sample counts "
                f"{self.rule.size} times. Pass LockstepStrategy(shard_iterables=True) to have its batches dealt out, "
                "or shard it by rank yourself.",
            )


def _counted(batches: Iterator[Any]) -> Iterator[Counted]:
    return (Counted(batch, count_rows(batch)) for batch in batches)


def _has_changed(saved: list[int] | None, batch: Any) -> bool:
    """Whether a batch differs from the one that had these checksums."""
    if saved is None:
        return False
    now = batch_checksums(batch)
    return len(now) != len(saved) or any(then not in (UNKNOWN, its) for then, its in zip(saved, now, strict=True))
