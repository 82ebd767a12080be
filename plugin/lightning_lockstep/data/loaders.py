"""Turning the user's loader into one that yields this rank's shard."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_lockstep.comm.agreement import Agreement
from lightning_lockstep.data.balancing import LoaderLengths
from lightning_lockstep.data.batching import check_samplers, difference
from lightning_lockstep.data.partition import Rule
from lightning_lockstep.data.repeats import distributed_samplers_in, has_hidden_repeats, pads
from lightning_lockstep.data.same_data import check_same_data
from lightning_lockstep.data.shard import RankSampler, Shard, ShardView, length_of, longest
from lightning_lockstep.data.walks import Walks
from lightning_lockstep.errors import ConfigurationError, ReplicaMismatchError
from lightning_lockstep.job.notices import Notices
from lightning_lockstep.job.stacks import other_library_of


class Stream:
    """Wraps a stream whose own length is not the number of steps on some rank, and gives that number as its length."""

    def __init__(self, source: Any, length: int | None) -> None:
        vars(self).update(source=source, length=length, _unsharded=source)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.source, name, value)  # Lightning sets `worker_init_fn`.

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError(f"{type(self.source).__name__} has no length")
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source)


def shard_of(loader: Any) -> Shard | None:
    sampler = loader._index_sampler if isinstance(loader, DataLoader) else None
    return sampler._shard if isinstance(sampler, ShardView) else None


def has_sampler(loader: Any) -> bool:
    """Whether the loader will take its indices from a sampler that we give it. Any other is read as a stream."""
    return _is_indexed(loader) and not keeps_iterator(loader)


def keeps_iterator(loader: Any) -> bool:
    """A subclass may start one iterator in its constructor and keep it for ever, so that its workers live on."""
    loader = loader.source if isinstance(loader, Stream) else loader
    if not _is_indexed(loader):
        return False
    set_by_torch = ("_iterator", "dataset", "sampler", "batch_sampler")
    return any(isinstance(value, Iterator) for name, value in vars(loader).items() if name not in set_by_torch)


def _is_indexed(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def check_same_kinds(agreement: Agreement, loaders: list[Any], stage: str) -> None:
    """All ranks call this, and all raise unless their loaders pair up."""
    kinds = ["sampled" if has_sampler(loader) else "stream" for loader in loaders]
    if found := difference(agreement.exchange("comparing loaders", kinds)):
        raise ReplicaMismatchError(
            f"The loaders for {stage} are {found}. Every rank needs as many loaders, of the same kinds: a DataLoader "
            "with a sampler, or a stream. For a rank that is to have no data, make an empty one of that kind."
        )


def shard_loader(
    loader: DataLoader[Any],
    agreement: Agreement,
    notices: Notices,
    lengths: LoaderLengths | None,
    walks: Walks,
    *,
    partition: bool,
    split_batches: bool,
    stage: str,
) -> DataLoader[Any]:
    """A copy of `loader`, of the same class, that loads this rank's samples. All ranks call this.

    Without `partition`, or with the user's own DistributedSampler, each rank keeps what its own sampler yields.
    """
    loader = vars(loader).get("_unsharded", loader)
    # A copy, and not a new instance, since a subclass's constructor may take any arguments.
    sharded = copy.copy(loader)
    if stage == "predict" and getattr(loader.batch_sampler, "drop_last", False) is True:  # Lightning turns it off too.
        batch_sampler: Any = copy.copy(loader.batch_sampler)
        batch_sampler.drop_last = False
        vars(sharded).update(batch_sampler=batch_sampler, drop_last=False)
    shard = Shard(sharded, lengths, walks, partition=partition, split_batches=split_batches, stage=stage)
    shard.measure(agreement)
    rule = shard.rule
    if partition or shard.has_distributed_sampler:
        check_same_data(agreement, loader.dataset, stage)
    if rule.kind != "own":
        check_samplers(shard.everyone, stage, notices)
    elif rule.size > 1:
        _mention_a_librarys_sampler(shard, notices)
        if stage != "predict" and has_hidden_repeats(shard.source):
            _mention_repeats(notices)

    # A DataLoader refuses new samplers once it is made, so they go straight into its attributes.
    own = {} if rule.kind == "own" or shard.sampler is None else {"sampler": RankSampler(shard, loader.dataset)}
    vars(sharded).update(own, _iterator=None, _unsharded=loader)
    if shard.is_batched:
        vars(sharded).update(batch_sampler=ShardView(shard.source, shard, **own))
    elif not own:
        vars(sharded).update(sampler=ShardView(shard.source, shard))
    if type(loader).__iter__ is not DataLoader.__iter__ and shard.batches is not shard.source and split_batches:
        # A subclass may read `sampler`, and batch by itself.
        vars(sharded).update(batch_size=max(1, len(rule.runs(shard.source.batch_size, rule.size)[rule.rank])))
    return sharded


def _mention_repeats(notices: Notices) -> None:
    notices.once(
        "repeats kept",
        "Your DistributedSampler repeats samples to give all ranks as many. A subclass, a batch sampler or a wrapper "
        "hides where they go, so they count twice. Leave the sampler out to avoid that, and for a wrapper that is no "
        "DataLoader pass shard_iterables=True.",
    )


def _mention_a_librarys_sampler(shard: Shard, notices: Notices) -> None:
    """A library may add a DistributedSampler by itself, on seeing a strategy that it takes for ddp."""
    for sampler in (shard.source, shard.sampler):
        if isinstance(sampler, DistributedSampler) and (library := other_library_of(sampler)):
            notices.once(
                "a library's sampler",
                f"{library}'s {type(sampler).__name__} shards the data by itself, so the order is not one process's, "
                "and samples may be repeated. If you did not ask for it, give the library the strategy as a string. "
                "For options, first make one with StrategyRegistry.register('name', LockstepStrategy, **options).",
            )


def stream_loader(loader: Any, agreement: Agreement, notices: Notices, rule: Rule) -> Any:
    """`loader`, or a wrapper if its length is not the number of steps. All ranks call this."""
    loader = loader.source if isinstance(loader, Stream) else loader
    if any(map(pads, distributed_samplers_in(loader))):
        _mention_repeats(notices)
    batch_size = loader.batch_size if isinstance(loader, DataLoader) else None
    own = (length_of(loader), batch_size, rule.kind != "own" and _is_known_to_shard(loader))
    lengths, batch_sizes, sharded = zip(*agreement.exchange("measuring a loader", own), strict=True)
    if any(sharded):
        raise ConfigurationError(
            "With shard_iterables=True only rank 0's stream is read, but this one shards itself by rank, so the other "
            "ranks' samples would be lost. Leave shard_iterables out: the ranks' streams may have any lengths."
        )
    if rule.kind != "own" and (found := difference([size or batch_sizes[0] for size in batch_sizes])):
        raise ReplicaMismatchError(
            f"A stream's batch size is {found}, but with shard_iterables=True rank 0 makes all the batches. Give all "
            "ranks the same, or shard the stream by rank yourself and leave shard_iterables out."
        )
    batches = longest(list(lengths))
    steps = batches and rule.steps(batches)
    # All ranks wrap their loader or none does, since a bare loader's `__len__` is called again and may communicate.
    return loader if set(lengths) == {steps} else Stream(loader, steps)


def _is_known_to_shard(stream: Any, depth: int = 0) -> bool:
    """Recognises webdataset, litdata and Hugging Face's datasets. PartitionedStreamReader finds out about others."""
    if inspect.isfunction(stream):
        return stream.__name__ == "split_by_node"
    attributes = getattr(stream, "__dict__", {})
    worlds = (attributes.get(name) for name in ("distributed_env", "_distributed"))
    if any(getattr(world, "world_size", 1) > 1 for world in worlds):
        return True
    stages = attributes.get("pipeline")
    inner = [attributes.get("dataset"), *(stages if isinstance(stages, list) else ())]
    return depth < 8 and any(_is_known_to_shard(each, depth + 1) for each in inner if each is not None)
