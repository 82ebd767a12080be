"""The reader of an IterableDataset, or of any other iterable without a sampler."""

import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_lockstep.comm import objects
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data.counting import Counted, collate_and_count
from lightning_lockstep.data.loaders import Stream
from lightning_lockstep.data.partition import BatchPlan, Rule, split
from lightning_lockstep.data.randomness import RandomState
from lightning_lockstep.data.readers import ENDED, Item, LoaderState, Padding, Reader
from lightning_lockstep.data.rows import count_rows, has_rows, leaves, take_rows
from lightning_lockstep.data.stateful_source import Place, StatefulSource, is_stateful
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.health.notices import Notices

_BATCHES_COMPARED = 2


class StreamReader(Reader):
    """By the rule "own" each rank reads its own stream. By the other rules rank 0 alone reads, and sends out batches.

    The ranks cannot each pick from a copy, since copies of a stream that shuffles would not be in the same order.
    """

    def __init__(
        self, loader: Any, rule: Rule, agreement: Agreement, notices: Notices, padding: Padding, expect_shards: bool
    ) -> None:
        super().__init__(loader, rule, agreement, notices, padding)
        self.counts_ahead = rule.kind != "own"
        self._reads = rule.kind == "own" or rule.rank == 0
        self._source = loader.source if isinstance(loader, Stream) else loader
        self._stateful = StatefulSource(self._source) if self._reads and is_stateful(self._source) else None
        self._can_split = False
        self._common_checksums: list[list[int]] | None = (
            [] if expect_shards and rule.kind == "own" and rule.size > 1 else None
        )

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
        self.restore(state["random"] if state else None)
        origin: LoaderState = {"lap": self.cycle, "random": self.capture()}
        position = skipped = state["position"] if state else 0
        if state and self._stateful and state.get("loader"):
            self._replay(state["loader"], origin["random"])
            batches, skipped = _counted(self._stateful), 0
        else:
            self.leave_restored_pass()
            rewind = self._state_before_restart()
            batches = self._counted_batches() if self._reads else iter(())
            self.restore(rewind)
        groups = iter(lambda: list(islice(batches, self.rule.size if self.rule.kind == "whole" else 1)), [])
        checksum = state.get("checksum") if state else None
        for number, group in enumerate(islice(groups, skipped)):
            if number == 0 and checksum not in (None, _checksums(group[0].batch)):
                self.notices.once(
                    "another stream",
                    "The stream began this epoch with another batch than before the checkpoint. It is read again up to "
                    "its place, so if its order has changed, this epoch repeats some samples and misses others. Seed "
                    "its shuffle from `trainer.current_epoch`, or use a loader that has a `state_dict`.",
                )
        return self._items(groups, {**origin, "position": position, "loader": self.place, "checksum": checksum})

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
            if group and before["position"] == 0:
                after["checksum"] = _checksums(group[0].batch)
            if self.counts_ahead:
                if (group := self.agreement.broadcast_object(Phase.LOAD, group)) is None:
                    return
                batch, plan = self._my_part(group)
                yield Item(batch, plan.count, plan, None, before, after)
            else:
                if self._common_checksums is not None:
                    self._compare(group[0] if group else None)
                batch, count = group[0] if group else (None, ENDED)
                yield Item(batch, count, None, None, before, after)
            before = after

    def _my_part(self, group: list[Counted]) -> tuple[Any, BatchPlan]:
        """This rank's batch, or if it has none the fullest rank's."""
        rule, (batch, rows) = self.rule, group[0]
        runs = split(rows, rule.size, rule.size)
        sizes = [len(run) for run in runs] if rule.kind == "split" else [counted.rows for counted in group]
        counts = sizes + [0] * (rule.size - len(sizes))
        plan, owner = BatchPlan.of(counts, rule.rank), rule.rank if counts[rule.rank] else counts.index(max(counts))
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

    def _compare(self, mine: Counted | None) -> None:
        """Warn if the first batches are the same on all ranks, wholly or in a part such as the labels."""
        assert self._common_checksums is not None
        everyone = self.agreement.exchange(Phase.LOAD, None if mine is None else _checksums(mine.batch))
        if None not in everyone:
            parts = zip(*(checksums or () for checksums in everyone), strict=False)
            self._common_checksums.append([found[0] if len(set(found)) == 1 else -1 for found in parts])
            if len(self._common_checksums) < _BATCHES_COMPARED:
                return
        elif any(checksums is not None for checksums in everyone):
            self._common_checksums.clear()
        shared = [found for found in zip(*self._common_checksums, strict=False) if -1 not in found]
        wholly = shared and all(-1 not in checksums for checksums in self._common_checksums)
        self._common_checksums = None
        if wholly or any(len(set(found)) > 1 for found in shared):
            self.notices.once(
                "duplicated stream",
                f"All {self.rule.size} ranks receive the same data from an iterable, so each sample counts "
                f"{self.rule.size} times. Pass LockstepStrategy(shard_iterables=True) to have its batches dealt out, "
                "or shard it by rank yourself.",
            )


def _counted(batches: Iterator[Any]) -> Iterator[Counted]:
    return (Counted(batch, count_rows(batch)) for batch in batches)


def _checksums(batch: Any) -> list[int]:
    """A checksum for each leaf of the batch, or -1 for one whose content cannot be read."""
    checksums = []
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            checksums.append(zlib.crc32(objects.pack(leaf)))
        else:
            checksums.append(
                zlib.crc32(repr(leaf).encode()) if isinstance(leaf, str | bytes | int | float | None) else -1
            )
    return checksums
