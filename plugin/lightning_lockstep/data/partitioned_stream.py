"""The reader of a stream that rank 0 reads and partitions, which makes sure that rank 0's stream is the whole of it.

A stream that shards itself by rank would lose the other ranks' samples. So those ranks read one step's batches from
their own copies, with rank 0's random state, and rank 0 looks for these samples. They are in its first step unless the
stream has randomness of its own, and then only the end of a pass can tell.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader

from lightning_lockstep.comm.phases import Phase
from lightning_lockstep.data.counting import Counted, collate_and_count
from lightning_lockstep.data.partition import Rule
from lightning_lockstep.data.readers import Item, LoaderState, Padding, Ranks
from lightning_lockstep.data.rows import count_rows, take_rows
from lightning_lockstep.data.same_data import batch_checksums
from lightning_lockstep.data.stream_reader import StreamReader
from lightning_lockstep.data.structures import leaves
from lightning_lockstep.errors import ConfigurationError

T = TypeVar("T")

_STEPS_BEFORE_NOTICE = 100
_ADVICE = (
    "If the stream shards itself by rank, leave shard_iterables out: the ranks' streams may have any lengths. If it "
    "only shuffles or augments by a seed of its own, give it the same seed on all ranks."
)


class LeafChecksum(NamedTuple):
    """The checksum of one value in a sample. It `may_be_id` if it is a string or one whole number."""

    place: int
    checksum: int
    may_be_id: bool


Sample = tuple[LeafChecksum, ...]


class Presence(Enum):
    FOUND = auto()
    ALTERED = auto()  # Only one value of each sample was found, which looks like its id.
    MISSING = auto()


class SampleSearch:
    """Looks for the samples that each of the other ranks has read."""

    def __init__(self, by_rank: list[list[Sample]]) -> None:
        self._by_rank = by_rank
        self._missing = {sample for samples in by_rank for sample in samples}
        self._hits = Counter({leaf: 0 for sample in self._missing for leaf in sample if leaf.may_be_id})

    def look_in(self, batches: Iterable[Counted]) -> None:
        if self.presence()[0] is not Presence.FOUND:
            for sample in samples_of(batches):
                self._missing.discard(sample)
                self._hits.update(leaf for leaf in sample if leaf in self._hits)

    def presence(self) -> tuple[Presence, int]:
        """The worst result for any rank, and that rank. Most samples are enough, since `drop_last` drops some."""
        presences = list(map(self._judge, self._by_rank))
        worst = max(presences, key=lambda presence: presence.value)
        return worst, presences.index(worst)

    def _judge(self, samples: list[Sample]) -> Presence:
        """Whether rank 0's stream has had the samples that one other rank has read."""
        if not samples or 2 * sum(sample in self._missing for sample in samples) < len(samples):
            return Presence.FOUND
        # Augmentation may have changed the samples. A value that differs in each of them, and that rank 0 has had
        # exactly once for each, is taken for their id.
        for column in zip(*samples, strict=False):
            if len(set(column)) == len(column) and all(self._hits[leaf] == 1 for leaf in column):
                return Presence.ALTERED
        return Presence.MISSING


def samples_of(batches: Iterable[Counted]) -> list[Sample]:
    """Checksums for each sample. If a batch cannot be taken apart, each of its samples gets that of the whole."""
    rows = (take_rows(batch, size, [row]) for batch, size in batches for row in range(size))
    return [tuple(map(LeafChecksum, count(), batch_checksums(row), map(_may_be_id, leaves(row)))) for row in rows]


def _may_be_id(leaf: Any) -> bool:
    is_scalar = isinstance(leaf, torch.Tensor | np.ndarray) and math.prod(leaf.shape) == 1
    return isinstance(leaf.item() if is_scalar else leaf, int | str)


class PartitionedStreamReader(StreamReader):
    """`first_ranks_init` is the `worker_init_fn` with which rank 0's DataLoader starts its workers."""

    def __init__(self, loader: Any, rule: Rule, ranks: Ranks, padding: Padding, first_ranks_init: Any) -> None:
        super().__init__(loader, rule, ranks, padding, expect_shards=False)
        self._first_ranks_init = first_ranks_init
        self._search: SampleSearch | None = None
        self._is_searching = True
        self._unsearched: list[Counted] = []

    def _begin_reading(self, state: LoaderState | None) -> Iterator[Item]:
        if state is not None or self.ran_before_resume:  # Rank 0's stream may be past the samples for good.
            self._is_searching = False
        if not self._is_searching:
            return super()._begin_reading(state)
        own = self._as_first_rank(self._open_own_copy) if self._search is None else None
        return self._searched(super()._begin_reading(state), iter(()) if own is None else own)

    def _counted_batches(self) -> Iterator[Counted]:
        return map(self._keep, super()._counted_batches())

    def _keep(self, batch: Counted) -> Counted:
        if self._is_searching:
            self._unsearched.append(batch)
        return batch

    def _searched(self, items: Iterator[Item], own: Iterator[Counted]) -> Iterator[Item]:
        """Yield `items`, and search rank 0's batches as they go by. `own` is this rank's copy of the stream."""
        mine = None
        if self._search is None:
            mine = self._as_first_rank(partial(samples_of, islice(own, self.rule.batches_per_step)))
        del own  # This ends its workers.
        steps = self.steps
        notice_step = min(_STEPS_BEFORE_NOTICE, self.most_steps or _STEPS_BEFORE_NOTICE)
        for step in count(1):
            item = next(items, None)
            if self._search is None:
                self._search = SampleSearch(self.agreement.exchange(Phase.LOAD, mine or []))
            self._search.look_in(self._unsearched)
            self._unsearched.clear()
            has_ended = item is None or step == steps
            if self._is_searching and (has_ended or step in (1, notice_step)):
                self._conclude(self._search, has_ended, may_warn=has_ended or step == notice_step)
            if item is None:
                return
            yield item

    def _conclude(self, search: SampleSearch, has_ended: bool, may_warn: bool) -> None:
        """All ranks call this to learn what rank 0 has found. Samples that are missing are an error only at the end."""
        presence, rank = self.agreement.exchange(Phase.LOAD, search.presence())[0]
        if presence is Presence.MISSING and has_ended:
            raise ConfigurationError(
                f"With shard_iterables=True only rank 0's stream is read, and it ended without the samples with which "
                f"rank {rank}'s begins, so those would be lost. {_ADVICE}"
            )
        if presence is not Presence.FOUND and may_warn:
            self.notices.once(
                "sharded twice",
                f"With shard_iterables=True only rank 0's stream is read, and so far it has not had the samples with "
                f"which rank {rank}'s begins, so those may be lost. {_ADVICE}",
            )
        if presence is Presence.FOUND or has_ended:
            self._is_searching = False

    def _as_first_rank(self, read: Callable[[], T]) -> T | None:
        """All ranks call this, and all but rank 0 call `read`."""
        own = self.capture()
        first = self.agreement.broadcast_object(Phase.LOAD, own)
        if self.rule.rank == 0:
            return None
        self.restore(first)
        try:
            return read()
        except Exception:  # The option asks only that rank 0 can read the stream, whose files may be on its machine.
            return None
        finally:
            self.restore(own)

    def _open_own_copy(self) -> Iterator[Counted]:
        source = self._source
        if isinstance(source, DataLoader):
            source = copy.copy(source)
            vars(source).update(worker_init_fn=self._first_ranks_init, persistent_workers=False)
        if type(source) is DataLoader and source.batch_size is not None:
            source.collate_fn = partial(collate_and_count, source.collate_fn)
            return iter(source)
        return (Counted(batch, count_rows(batch)) for batch in source)
