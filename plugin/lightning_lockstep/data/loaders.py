"""Turning the user's loader into one that yields this rank's shard."""

import copy
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.data.partition import Rule, split
from lightning_lockstep.data.splits import check_same_data


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


class _Delegate:
    """Has the attributes of the user's object that it wraps, and a length that is the same on all ranks."""

    def __init__(self, source: Any, length: int | None) -> None:
        self.source, self.length = source, length

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError(f"{type(self.source).__name__} has no length")
        return self.length


class Shard(_Delegate):
    """Takes the place of a loader's batch sampler.

    The Trainer's loop sets `plan` before it starts the loader. Anyone else who iterates over the loader, perhaps on
    one rank alone, gets this rank's part of the local sampler's order, with no communication.
    """

    def __init__(self, source: Any, batches: Iterable[Any], rule: Rule, length: int | None) -> None:
        super().__init__(source, length)
        self.batches, self.rule = batches, rule
        self.plan: Iterator[Any] | None = None

    @property
    def has_distributed_sampler(self) -> bool:
        return _is_distributed(self.source)

    def __iter__(self) -> Iterator[Any]:
        plan, self.plan = self.plan, None
        if plan is None:
            plan = chain.from_iterable(map(self.rule.mine, self.rule.groups(self.batches)))
        yield from plan

    def __len__(self) -> int:
        if self.rule.kind != "own" and self.length is not None:  # a data set may grow between epochs
            self.length = self.rule.steps(len(self.batches))  # type: ignore[arg-type]
        return super().__len__()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "plan": None}


class _Indices(_Delegate):
    """The shard's indices one by one, for a DataLoader subclass that reads `sampler` and batches by itself."""

    def __init__(self, source: Any, shard: Shard) -> None:
        samples = length_of(source)
        super().__init__(source, samples and -(-samples // shard.rule.size))
        self.shard = shard

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.shard)


class Stream(_Delegate):
    """An iterable whose length on this rank is not the number of steps that the ranks will make."""

    def __init__(self, source: Any, length: int | None) -> None:
        super().__init__(source, length)
        self._unsharded = source

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source)


def shard_of(loader: Any) -> Shard | None:
    sampler = loader._index_sampler if isinstance(loader, DataLoader) else None
    return sampler if isinstance(sampler, Shard) else None


def has_sampler(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def shard_loader(
    loader: DataLoader[Any], agreement: Agreement, *, partition: bool, split_batches: bool, stage: str
) -> DataLoader[Any]:
    """A copy of `loader`, of the same class, that loads this rank's samples. All ranks call this.

    Without `partition`, or with the user's own DistributedSampler, each rank keeps what its own sampler yields.
    """
    loader = vars(loader).get("_unsharded", loader)
    source: Any = loader._index_sampler
    is_distributed = _is_distributed(source)
    if partition or is_distributed:
        check_same_data(agreement, loader.dataset, stage)

    rank, size, batches = agreement.rank, agreement.size, source
    if is_distributed or not partition:
        rule = Rule("own", rank, size)
    elif loader.batch_size is not None and type(source) is BatchSampler:
        global_size = source.batch_size * (1 if split_batches else size)
        batches = BatchSampler(source.sampler, global_size, source.drop_last)
        # With a single step, a rank that sat it out would reach its epoch-end hooks with nothing at all.
        rule = Rule("split", rank, size, None if length_of(batches) == 1 else -(-global_size // size))
    else:
        rule = Rule("split" if split_batches and loader._auto_collation else "whole", rank, size)
    steps = _longest(agreement, length_of(batches))
    shard = Shard(source, batches, rule, steps and rule.steps(steps))

    # A copy, and not a new instance, since a subclass's constructor may take any arguments.
    sharded = copy.copy(loader)
    vars(sharded).update({"batch_sampler" if loader._auto_collation else "sampler": shard})
    vars(sharded).update(_iterator=None, _unsharded=loader)
    if type(loader).__iter__ is not DataLoader.__iter__ and batches is not source:
        own_size = len(split(batches.batch_size, size, size)[rank])
        vars(sharded).update(sampler=_Indices(loader.sampler, shard), batch_size=max(1, own_size))
    return sharded


def stream_loader(loader: Any, agreement: Agreement, batches_per_step: int) -> Any:
    """`loader`, or a wrapper if its length is not the number of steps. All ranks call this."""
    loader = loader.source if isinstance(loader, Stream) else loader
    longest = _longest(agreement, length_of(loader))
    steps = longest and -(-longest // batches_per_step)
    return loader if steps == length_of(loader) else Stream(loader, steps)


def _is_distributed(sampler: Any) -> bool:
    return any(isinstance(each, DistributedSampler) for each in (sampler, getattr(sampler, "sampler", None)))


def _longest(agreement: Agreement, length: int | None) -> int | None:
    lengths = agreement.exchange("measuring a loader", length)
    return None if None in lengths else max(length or 0 for length in lengths)
