"""The feed of an IterableDataset, or of any other iterable without a sampler."""

import copy
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_lockstep.comm import objects
from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.data.loaders import Stream
from lightning_lockstep.data.partition import Rule, split
from lightning_lockstep.data.readers import FETCH, Item, LoaderState, Reader
from lightning_lockstep.data.rows import count_rows, has_rows, leaves, take_rows
from lightning_lockstep.errors import ConfigurationError
from lightning_lockstep.health.notices import Notices

_BATCHES_COMPARED = 2


class _Counted(NamedTuple):
    batch: Any
    rows: int


def _collate_and_count(collate: Callable[[list[Any]], Any], samples: list[Any]) -> _Counted:
    batch = collate(samples)
    return _Counted(batch, 0 if batch is None else len(samples))


class StreamReader(Reader):
    """By the rule "own" each rank reads its own stream. By the others rank 0 alone reads, and sends out the batches:
    two ranks' copies of a stream that shuffles would not be in the same order.
    """

    def __init__(self, loader: Any, rule: Rule, agreement: Agreement, notices: Notices, expect_shards: bool) -> None:
        super().__init__(loader, rule, agreement, notices)
        self._reads = rule.kind == "own" or rule.rank == 0
        self._source = loader.source if isinstance(loader, Stream) else loader
        self._is_stateful = hasattr(self._source, "state_dict") and hasattr(self._source, "load_state_dict")
        self._counting = type(self._source) is DataLoader and self._source.batch_size is not None
        if self._counting:
            self._source = copy.copy(self._source)
            self._source.collate_fn = partial(_collate_and_count, self._source.collate_fn)
            self._source._iterator = None
        self._can_split = False
        self._prints: list[list[int]] | None = [] if expect_shards and rule.kind == "own" and rule.size > 1 else None

    def close(self) -> None:
        if self._counting and self._source._iterator is not None:
            self._source._iterator._shutdown_workers()
            self._source._iterator = None

    def _start(self, bookmark: LoaderState | None) -> Iterator[Item]:
        self.restore(bookmark["random"] if bookmark else None)
        origin = {"lap": self.lap, "random": self.capture()}
        position = skipped = bookmark["position"] if bookmark else 0
        if bookmark and self._is_stateful and bookmark.get("loader") is not None:
            self._source.load_state_dict(bookmark["loader"])
            skipped = 0
        rewind = self._unseen_start()
        batches = map(self._counted, iter(self._source)) if self._reads else iter(())
        self.restore(rewind)
        groups = iter(lambda: list(islice(batches, self.rule.size if self.rule.kind == "whole" else 1)), [])
        for _ in islice(groups, skipped):
            pass
        return self._items(groups, {**(bookmark or {}), **origin, "position": position})

    def _items(self, groups: Iterator[list[_Counted]], before: LoaderState) -> Iterator[Item]:
        while True:
            group = next(groups, None)
            mine = self._my_part(group)
            agreed = self._agree(*(mine or (None, None)))
            if self._prints is not None:
                self._compare(mine)
            if agreed is None:
                return
            after = {**before, "position": before["position"] + 1}
            if self._is_stateful and self._reads:
                after["loader"] = copy.deepcopy(self._source.state_dict())  # now, since Lightning reads a batch ahead
            yield Item(*agreed, None, before, after)
            before = after

    def _counted(self, batch: Any) -> _Counted:
        return batch if self._counting else _Counted(batch, count_rows(batch))

    def _my_part(self, group: list[_Counted] | None) -> _Counted | None:
        rule = self.rule
        if rule.kind != "own":
            group = self.agreement.broadcast_object(FETCH, group)
        if group is None:
            return None
        if rule.kind != "split":
            return next(iter(rule.mine(group)), _Counted(None, 0))
        batch, rows = group[0]
        if rows > 1 and not self._can_split:
            if not has_rows(batch, rows):
                raise ConfigurationError(
                    f"split_batches=True cannot split a stream's batch of type {type(batch).__name__}, since no part "
                    f"of it has an entry for each of its {rows} samples. Pass split_batches=False to deal out whole "
                    "batches, or collate into tensors, lists, dicts or dataclasses."
                )
            self._can_split = True
        run = split(rows, rule.size, rule.size)[rule.rank]
        return _Counted(take_rows(batch, rows, run) if run else None, len(run))

    def _compare(self, mine: _Counted | None) -> None:
        """Warn if the first batches are the same on all ranks, wholly or in a part such as the labels."""
        assert self._prints is not None
        everyone = self.agreement.exchange(FETCH, None if mine is None else _fingerprints(mine.batch))
        if None not in everyone:
            parts = zip(*(prints or () for prints in everyone), strict=False)
            self._prints.append([found[0] if len(set(found)) == 1 else -1 for found in parts])
            if len(self._prints) < _BATCHES_COMPARED:
                return
        elif any(prints is not None for prints in everyone):
            self._prints.clear()
        shared = [found for found in zip(*self._prints, strict=False) if -1 not in found]
        wholly = shared and all(-1 not in prints for prints in self._prints)
        self._prints = None
        if wholly or any(len(set(found)) > 1 for found in shared):
            self.notices.once(
                "duplicated stream",
                f"All {self.rule.size} ranks receive the same data from an iterable, so each sample counts "
                f"{self.rule.size} times. Pass LockstepStrategy(shard_iterables=True) to have its batches dealt out, "
                "or shard it by rank yourself.",
            )


def _fingerprints(batch: Any) -> list[int]:
    """One for each leaf, or -1 for a leaf whose content cannot be read."""
    prints = []
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor | np.ndarray):
            prints.append(zlib.crc32(objects.pack(leaf)))
        else:
            prints.append(zlib.crc32(repr(leaf).encode()) if isinstance(leaf, str | bytes | int | float | None) else -1)
    return prints
